"""What the user's own functions and classes read, as far as their code names it."""

import dis
import inspect
import sys
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

_ENTRY_POINTS = ("transform", "forward", "__call__")


@dataclass(frozen=True)
class _Code:
    """A function's instructions, and the names in them."""

    text: str
    variables: tuple[str, ...]  # The global ones that it loads.
    attributes: tuple[str, ...]  # Those that it loads, of any object.
    assigned: frozenset[str]  # Variables and attributes alike.


def read_by_function(function: Any) -> dict[str, Any]:
    """Return a function's code, defaults and variables. An installed function has none."""
    function = inspect.unwrap(function)
    code = _code_of(function)
    if code is None:
        return {}
    read = {name: function.__globals__.get(name) for name in code.variables}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            read[name] = cell.cell_contents
    for name, holder in list(read.items()):
        if isinstance(holder, ModuleType | type) and _is_own(inspect.getmodule(holder)):
            held = [each for each in code.attributes if hasattr(holder, each)]
            read |= {f"{name}.{each}": getattr(holder, each) for each in held}
    counters = _counters(read, code.assigned)
    read = {name: value for name, value in read.items() if name not in counters}
    return {"code": (code.text, function.__defaults__, function.__kwdefaults__), **read}


def read_by_methods(instance: Any) -> tuple[dict[str, Any], set[str]]:
    """Return the members of its class that an object uses to transform, and its counters' names."""
    names, members, assigned = list(_ENTRY_POINTS), {}, set[str]()
    for name in names:
        owners = [kind for kind in type(instance).__mro__ if name in vars(kind)]
        if name in members or not owners:
            continue
        members[name] = _plain(inspect.getattr_static(instance, name))
        inherited = {f"{kind.__name__}.{name}": _plain(vars(kind)[name]) for kind in owners[1:]}
        members |= {path: each for path, each in inherited.items() if _code_of(each)}
        for code in filter(None, map(_code_of, (members[name], *inherited.values()))):
            names += code.attributes
            assigned |= set() if name in ("fit", "partial_fit") else code.assigned
    counters = _counters(members | getattr(instance, "__dict__", {}), assigned)
    return {name: member for name, member in members.items() if name not in counters}, counters


def _counters(values: dict[str, Any], assigned: Set[str]) -> set[str]:
    """Name the numbers that code sets as it runs. A float whose name ends in _ is learned."""
    return {n for n in assigned if isinstance(values.get(n), int if n[-1] == "_" else int | float)}


def _plain(member: Any) -> Any:
    """Return the function inside a property, a static method or a class method."""
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _code_of(function: Any) -> _Code | None:
    if not inspect.isfunction(function):
        return None
    function = inspect.unwrap(function)
    is_own = inspect.isfunction(function) and _is_own(inspect.getmodule(function))
    return _read(function.__code__) if is_own else None


def _is_own(module: ModuleType | None) -> bool:
    """Return whether a module is neither Python's nor installed. A notebook's has no file."""
    package = getattr(module, "__name__", "").partition(".")[0]
    is_installed = "-packages" in str(getattr(module, "__file__", ""))
    return not is_installed and package not in sys.stdlib_module_names


@lru_cache(maxsize=256)
def _read(code: CodeType) -> _Code:
    lines = list(_instructions_of(code))

    def names_in(*kinds: str) -> tuple[str, ...]:
        return tuple(line.argval for line in lines if line.opname in kinds)

    return _Code(
        "\n".join(f"{line.opname} {line.argrepr}" for line in lines),
        names_in("LOAD_GLOBAL"),
        names_in("LOAD_ATTR", "LOAD_METHOD"),
        frozenset(names_in("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")),
    )


def _instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    for line in dis.get_instructions(code):
        yield from _instructions_of(line.argval) if inspect.iscode(line.argval) else [line]
