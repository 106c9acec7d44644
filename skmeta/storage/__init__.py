"""Saving and loading models, in a format that runs no code."""

from . import pickles as pickles
from .aliases import register_aliases
from .loading import load
from .saving import save

register_aliases()

__all__ = ["load", "save"]
