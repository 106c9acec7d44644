"""The codec alone, and the record of the tags and fields that make up the format."""

import json
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skmeta.storage.codec import Codec, field_types
from skmeta.storage.tags import FORMAT, STORED_CLASSES

RELEASED_FIELDS = json.loads((Path(__file__).parent / f"format_{FORMAT}_fields.json").read_text())


@dataclass
class Box:
    content: Any
    size: tuple[int, int] | None = None
    lid: Literal["open", "shut"] = "shut"
    cache: dict = field(default_factory=dict, init=False)


CODEC = Codec({"box": Box})
KEYS = st.sampled_from(["name", "@type", "@pairs", "$array", "", 3, ("shop", 7), None])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["box", "text"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.builds(Box, inner)
    ),
    max_leaves=8,
)


def unchanged(value):
    return value


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_any_nesting_comes_back_also_with_keys_that_look_like_tags(value):
    assert CODEC.decode(CODEC.encode(value, unchanged), unchanged) == value


def test_the_data_names_a_tag_and_leaves_caches_out():
    box = Box(1)
    box.cache["answer"] = 42
    expected = {"@type": "box", "content": 1, "size": None, "lid": "shut"}
    assert CODEC.encode(box, unchanged) == expected


def test_a_field_that_was_added_later_gets_its_default():
    assert CODEC.decode({"@type": "box", "content": 1}, unchanged) == Box(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"@type": "tests.Box"}, "unknown type"),
        ({"colour": "red"}, "no field 'colour'"),
        ({"cache": {}}, "no field 'cache'"),
        ({"size": [1, 2, 3]}, "field 'size'"),
        ({"size": [1, "2"]}, "field 'size'"),
        ({"lid": "ajar"}, "field 'lid'"),
    ],
)
def test_data_that_does_not_fit_is_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CODEC.decode({"@type": "box", "content": 1} | changes, unchanged)


def test_what_could_not_be_read_is_not_written():
    with pytest.raises(TypeError, match="field 'lid'"):
        CODEC.encode(Box(1, lid="ajar"), unchanged)


def required_fields(kind):
    if not is_dataclass(kind):
        return set(kind._fields) - set(kind._field_defaults)
    return {f.name for f in fields(kind) if f.init and f.default is f.default_factory is MISSING}


def test_no_tag_or_field_of_the_format_is_lost_and_new_fields_have_defaults():
    for tag, released in RELEASED_FIELDS.items():
        kind = STORED_CLASSES[tag]
        assert required_fields(kind) <= set(released.split()) <= set(field_types(kind)), tag


def test_every_stored_field_is_on_record():
    present = {tag: " ".join(field_types(kind)) for tag, kind in STORED_CLASSES.items()}
    assert present == RELEASED_FIELDS


def test_a_number_may_be_an_array_without_axes():
    data = CODEC.encode(Box(1, size=(np.array(2.0), 3)), unchanged)
    assert CODEC.decode(data, unchanged).size == (2, 3)
