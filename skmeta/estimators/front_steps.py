"""What a model of one task knows of a stock pipeline's steps in front of it.

It sees rows only after those steps, which may change a row beyond recognition, or learn its label.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from scipy.sparse import issparse

from ..data.containers import is_table
from ..data.fingerprints import hash_rows
from ..evidence.evidence import Refusal
from ..tasks.steps import contents_of, learning_fits_around, learns
from .held_out_rows import are_reused
from .wrappers import unwrap


@dataclass(frozen=True, eq=False)
class FrontSteps:
    """FrontSteps describes steps that learned from the rows to which a model was adapted."""

    name: str  # Of one that learned.
    digest: str
    row_hashes: np.ndarray  # Of the rows before the steps. Empty if they are not known.

    @classmethod
    def around(cls) -> "FrontSteps | None":
        """Return the steps of the pipeline whose `fit` calls this, if any of them learned."""
        fits = list(learning_fits_around())
        if not fits:
            return None
        name, outermost, X = fits[-1]
        return cls(name, digest_of(unwrap(outermost).steps), _hash_any_rows(X))

    @property
    def refusal(self) -> Refusal:
        """Why neither the labelled rows nor earlier tasks prove anything about the model."""
        return Refusal(f"The step {self.name} has learned from this model's labelled rows.")


def check_new_to_steps(front: FrontSteps | None, steps: list[Any], X: Any) -> bool:
    """Refuse rows that the steps in front have learned from. Return False if that is unknown."""
    if front is None:
        return not any(map(learns, steps))
    hashes = _hash_any_rows(X)
    if are_reused(front.row_hashes, hashes):
        raise ValueError(
            f"The step {front.name} learned from {np.isin(hashes, front.row_hashes).sum()} of "
            "these rows, so they cannot calibrate the model. Split the labelled rows, fit on one "
            "part, and calibrate on the other."
        )
    return len(hashes) > 0 and len(front.row_hashes) > 0 and front.digest == digest_of(steps)


def digest_of(steps: list[Any]) -> str:
    """Return a fingerprint of the steps' kinds and learned arrays. It outlasts a file or pickle."""
    parts = (part for step in steps for part in _learned_parts(step))
    return blake2b(b"".join(parts), digest_size=8).hexdigest() if steps else ""


def _learned_parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _learned_parts(item)
    elif hasattr(value, "get_params") and not isinstance(value, type):
        yield type(value).__name__.encode()
        for name, part in sorted(vars(value).items()):
            if isinstance(part, np.ndarray) and part.dtype.kind in "biuf" and name.endswith("_"):
                yield blake2b(part.tobytes()).digest()
            else:
                yield from _learned_parts(part)


def _hash_any_rows(X: Any) -> np.ndarray:
    """Return a hash of each row, of numbers or not. A stream can be read only once, so has none."""
    if issparse(X):
        return hash_rows(X.tocsr())
    if is_table(X) or hasattr(X, "ndim"):
        (values,) = contents_of(X)
        if values.dtype.kind in "biuf":
            return hash_rows(values)
        X = values.tolist()
    texts = map(str, X if isinstance(X, list | tuple) else [])
    digests = (blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")
