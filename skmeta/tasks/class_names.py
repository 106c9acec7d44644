"""Which groups have which classes, to tell whether those called unseen are."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .hashing import hash_name
from .labels import label_key
from .task import PoolPart

_SEVERAL = -1


class ClassNames:
    """Notes the labels that name a class: a pool's, and text. A task's own 0, 1, 2 name none."""

    def __init__(self) -> None:
        self._owners: dict[Any, int] = {}
        self._of_blocks: dict[int, set[Any]] = {}

    def add(self, labels: np.ndarray, group: int, origin: PoolPart | None, is_block: bool) -> None:
        if origin is None and labels.dtype.kind not in "UO":
            return
        names = labels.tolist()
        for name in names:
            if self._owners.setdefault(name, group) != group:
                self._owners[name] = _SEVERAL
        if is_block and origin is not None and origin.novel == "classes":
            self._of_blocks.setdefault(group, set()).update(names)

    def fingerprints(self) -> np.ndarray:
        return np.unique(_fingerprints(self._owners))

    def not_new(self, groups: np.ndarray, seen: np.ndarray | None = None) -> list[Any]:
        """The classes of these groups' blocks that fit has ``seen``, or else another group has."""
        names = [name for group in groups.tolist() for name in self._of_blocks.get(group, ())]
        if not names:
            return []
        if seen is None:
            copies = [name for name, owner in self._owners.items() if owner == _SEVERAL]
            keys, counts = np.unique(_fingerprints([*self._owners, *copies]), return_counts=True)
            seen = keys[counts > 1]
        is_seen = np.isin(_fingerprints(names), seen)
        return sorted({name for name, found in zip(names, is_seen, strict=True) if found}, key=str)


def _fingerprints(labels: Iterable[Any]) -> np.ndarray:
    return np.array([hash_name(label_key(label)) for label in labels], np.uint64)
