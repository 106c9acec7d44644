"""What a model of one task knows of a stock pipeline's steps in front of it.

It sees rows only after those steps, which may change a row beyond recognition, or learn its label.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from hashlib import blake2b
from inspect import signature
from typing import Any

import numpy as np
from scipy.sparse import find, issparse

from ..data.containers import to_numpy
from ..data.raw_rows import hash_raw_rows
from ..evidence.evidence import Refusal
from ..tasks.steps import learning_fits_around, learns
from .held_out_rows import are_reused
from .wrappers import unwrap

_CHANGE_NO_RESULT = {"batch_size", "copy", "device", "memory", "n_jobs", "verbose"}


@dataclass(frozen=True, eq=False)
class FrontSteps:
    """FrontSteps describes steps that learned from the rows to which a model was adapted."""

    name: str  # Of one that learned.
    digest: str
    row_hashes: np.ndarray  # Of the rows before the steps. Empty if they are not known.
    columns: tuple[str, ...]  # Those that the hashes are of, if the rows were a table.

    @classmethod
    def around(cls) -> "FrontSteps | None":
        """Return the steps of the pipeline whose `fit` calls this, if any of them learned."""
        fits = list(learning_fits_around())
        if not fits:
            return None
        name, outermost, X = fits[-1]
        return cls(name, digest_of(unwrap(outermost).steps), *hash_raw_rows(X))

    @property
    def refusal(self) -> Refusal:
        """Why neither the labelled rows nor earlier tasks prove anything about the model."""
        return Refusal(f"The step {self.name} has learned from this model's labelled rows.")


def check_new_to_steps(front: FrontSteps | None, steps: list[Any], X: Any) -> bool:
    """Refuse rows that the steps in front have learned from. Return False if that is unknown."""
    if front is None:
        return not any(map(learns, steps))
    hashes, _ = hash_raw_rows(X, front.columns)
    if are_reused(front.row_hashes, hashes):
        raise ValueError(
            f"The step {front.name} learned from {np.isin(hashes, front.row_hashes).sum()} of "
            "these rows, so they cannot calibrate the model. Split the labelled rows, fit on one "
            "part, and calibrate on the other."
        )
    return len(hashes) > 0 and len(front.row_hashes) > 0 and front.digest == digest_of(steps)


def digest_of(steps: list[Any]) -> str:
    """Return a fingerprint of the steps' kinds, settings and learned values.

    It outlasts a file or pickle. Saved models hold it, so its result may not change.
    """
    return blake2b(_contents(steps).encode(), digest_size=8).hexdigest() if steps else ""


def _contents(value: Any) -> str:
    """Spell out plain data and estimators. Other objects, such as networks, give no text."""
    if isinstance(value, str | int | float | bytes | np.generic):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_contents, value))}]"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    if hasattr(value, "get_params"):
        return f"{type(value).__name__}({','.join(_state_of(value))})"
    if issparse(value):
        return _contents(find(value))
    if isinstance(value, Mapping):
        return _contents([list(value), list(value.values())])
    if isinstance(value, Set):
        return _contents(sorted(map(_contents, value)))
    if hasattr(value, "__array__"):
        array = to_numpy(value)
        if array.ndim and array.dtype.kind in "biuf":
            return blake2b(array.tobytes()).hexdigest()
        return _contents(array.tolist())
    return ""


def _state_of(estimator: Any) -> Iterator[str]:
    """Yield what may decide an estimator's results. Private counters and caches do not."""
    settings = signature(type(estimator)).parameters.keys() - _CHANGE_NO_RESULT
    for name, part in sorted(vars(estimator).items()):
        is_learned = name.endswith("_") or isinstance(part, np.ndarray)
        if (is_learned or name in settings or hasattr(part, "get_params")) and (
            contents := _contents(part)
        ):
            yield f"{name}={contents}"
