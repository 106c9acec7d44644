"""What lets threads and forked workers share a model.

A change builds new state and swaps it in with one assignment. So a reader needs no lock, and
neither Ctrl-C nor a fork can find a model half changed. Locks only make changes take turns.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

Value = TypeVar("Value")
_LOCKS: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()


def lock_of(owner: object) -> Any:
    """Return this process's lock on an object. A forked worker never inherits one that is held."""
    return _LOCKS.setdefault(owner, {}).setdefault(os.getpid(), threading.RLock())


def shallow_copy(owner: Value) -> Value:
    """Return an object with the same attributes. `copy.copy` would go through its pickled form."""
    twin = object.__new__(type(owner))
    vars(twin).update(vars(owner))
    return twin


class cached_property(Generic[Value]):
    """This is that of `functools` without its lock, which in Python 3.11 a fork can inherit."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, owner: Any, kind: Any = None) -> Value:
        if owner is None:
            return self  # type: ignore[return-value]
        return vars(owner).setdefault(self._compute.__name__, self._compute(owner))
