"""One codec between registered dataclasses and plain data, for files and pickles alike.

An instance becomes ``{"@type": tag, field: value, ...}``. The data names a tag and never a module,
so classes are free to move, and only registered ones can be built. Each field is checked against
its annotation in both directions.
"""

import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

TAG = "@type"
_PAIRS = "@pairs"  # Holds a dict whose keys are not plain names.

Hook = Callable[[Any], Any]


class Codec:
    """Encodes and decodes the classes in one table of tags. Other objects pass through."""

    def __init__(self, classes: Mapping[str, type]) -> None:
        self._classes = classes
        self._tags = {kind: tag for tag, kind in classes.items()}

    def encode(self, value: Any, to_stand_in: Hook) -> Any:
        """Return the value as plain data. Each part is first offered to ``to_stand_in``."""
        value = to_stand_in(value)
        kind: type = type(value)
        if kind in self._tags:
            values = {name: getattr(value, name) for name in field_types(kind)}
            _check_fields(self._tags[kind], kind, values)
            return {TAG: self._tags[kind]} | self.encode(values, to_stand_in)
        if kind in (list, tuple):
            return kind(self.encode(item, to_stand_in) for item in value)
        if kind is dict:
            if all(isinstance(key, str) and key[:1] not in "@$" for key in value):
                return {key: self.encode(item, to_stand_in) for key, item in value.items()}
            return {_PAIRS: self.encode([list(pair) for pair in value.items()], to_stand_in)}
        return value

    def decode(self, data: Any, from_stand_in: Hook) -> Any:
        """Undo `encode`. Each instance is built from its parts, then given to ``from_stand_in``."""
        if type(data) in (list, tuple):
            return type(data)(self.decode(item, from_stand_in) for item in data)
        if type(data) is not dict:
            return data
        if _PAIRS in data:
            return dict(self.decode(data[_PAIRS], from_stand_in))

        values = {key: self.decode(item, from_stand_in) for key, item in data.items()}
        if TAG not in values:
            return values
        tag = values.pop(TAG)
        if tag not in self._classes:
            raise ValueError(f"it names the unknown type {tag!r}")
        _check_fields(tag, self._classes[tag], values)
        return from_stand_in(self._classes[tag](**values))


@cache
def field_types(kind: Any) -> dict[str, Any]:
    """Return the annotation of each field that a dataclass or a named tuple is built from."""
    names = [field.name for field in fields(kind) if field.init] if is_dataclass(kind) else None
    annotations = typing.get_type_hints(kind)
    return {name: annotations[name] for name in (annotations if names is None else names)}


def _check_fields(tag: str, kind: type, values: dict[str, Any]) -> None:
    annotations = field_types(kind)
    for name, value in values.items():
        if name not in annotations:
            raise TypeError(f"The stored type {tag!r} has no field {name!r}.")
        if not _is_instance(value, annotations[name]):
            raise TypeError(
                f"The field {name!r} of {tag!r} holds a {type(value).__name__} that does not fit "
                f"its type, {annotations[name]}."
            )


def _is_instance(value: Any, annotation: Any) -> bool:
    """Check a value against an annotation. All numbers count alike, as do lists and tuples."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return True
    if origin in (typing.Union, types.UnionType):
        return any(_is_instance(value, option) for option in arguments)
    if origin is typing.Literal:
        return isinstance(value, str) and value in arguments
    if origin is dict:
        return isinstance(value, dict) and _are_instances(list(value.values()), arguments[1:])
    if origin in (list, tuple):
        return isinstance(value, list | tuple) and _are_instances(value, arguments)
    if annotation in (bool, int, float):
        is_scalar_array = isinstance(value, np.ndarray) and value.ndim == 0
        return isinstance(value[()] if is_scalar_array else value, Real | np.bool_)
    return isinstance(value, annotation)


def _are_instances(items: Any, annotations: tuple[Any, ...]) -> bool:
    """Check items against one annotation for all of them, or against one for each."""
    if len(annotations) == 1 or annotations[1] is Ellipsis:
        return all(_is_instance(item, annotations[0]) for item in items)
    return len(items) == len(annotations) and all(map(_is_instance, items, annotations))
