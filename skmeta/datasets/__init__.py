"""Task makers and loaders."""

from ._circles import make_circle_tasks

__all__ = ["make_circle_tasks"]
