"""The hook through which `storage` decides what our objects put into a pickle.

A pickle holds plain, versioned data instead of our inner classes, which are then free to change.
`storage/pickles.py` registers both directions for each class, so no lower layer knows a format.
"""

from functools import singledispatch
from typing import Any

State = dict[str, Any]


@singledispatch
def pack_state(owner: object, attributes: State) -> State:
    """Return what a pickle is to hold in place of these attributes."""
    raise NotImplementedError(type(owner))


@singledispatch
def unpack_state(owner: object, stored: State) -> State:
    """Return today's attributes from what any release put into a pickle."""
    raise NotImplementedError(type(owner))


class Versioned:
    """A mixin for the classes that users pickle."""

    def __getstate__(self) -> State:
        return pack_state(self, dict(vars(self)))

    def __setstate__(self, state: State) -> None:
        vars(self).update(unpack_state(self, dict(state)))
