"""Task makers and loaders."""

from .circles import make_circle_tasks
from .fixed_labels import make_fixed_label_tasks
from .idx import read_idx
from .image_folder import load_image_folder
from .mini_imagenet import load_mini_imagenet
from .mini_wiki import load_mini_wiki
from .mnist import fetch_mnist
from .omniglot import fetch_omniglot, load_omniglot
from .orders import make_orders
from .permuted import make_permuted_label_tasks, make_shuffled_pixel_tasks
from .rotations import add_rotated_classes
from .sales import make_sales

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
