"""Task makers and loaders."""

from ._circles import make_circle_tasks
from ._fixed_labels import make_fixed_label_tasks
from ._idx import read_idx
from ._image_folder import load_image_folder
from ._mini_imagenet import load_mini_imagenet
from ._mini_wiki import load_mini_wiki
from ._mnist import fetch_mnist
from ._omniglot import fetch_omniglot, load_omniglot
from ._orders import make_orders
from ._permuted import make_permuted_label_tasks, make_shuffled_pixel_tasks
from ._rotations import add_rotated_classes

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
    "make_shuffled_pixel_tasks",
    "read_idx",
]
