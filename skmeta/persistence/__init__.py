"""Saving and loading models, in a format that runs no code."""

from ._loading import load
from ._saving import save

__all__ = ["load", "save"]
