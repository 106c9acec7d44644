"""Task makers and loaders."""

from ._circles import make_circle_tasks
from ._idx import read_idx
from ._permuted import make_permuted_label_tasks, make_shuffled_pixel_tasks

__all__ = [
    "make_circle_tasks",
    "make_permuted_label_tasks",
    "make_shuffled_pixel_tasks",
    "read_idx",
]
