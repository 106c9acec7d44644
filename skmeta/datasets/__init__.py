"""Functions that make tasks and tables, and loaders of the papers' data sets."""

from .episodes import (
    add_rotated_classes,
    make_fixed_label_tasks,
    make_permuted_label_tasks,
    make_shuffled_pixel_tasks,
)
from .images import fetch_omniglot, load_image_folder, load_mini_imagenet, load_omniglot
from .mini_wiki import load_mini_wiki
from .mnist import fetch_mnist, read_idx
from .simulated import make_circle_tasks, make_orders, make_sales

__all__ = [
    "add_rotated_classes",
    "fetch_mnist",
    "fetch_omniglot",
    "load_image_folder",
    "load_mini_imagenet",
    "load_mini_wiki",
    "load_omniglot",
    "make_circle_tasks",
    "make_fixed_label_tasks",
    "make_orders",
    "make_permuted_label_tasks",
    "make_sales",
    "make_shuffled_pixel_tasks",
    "read_idx",
]
