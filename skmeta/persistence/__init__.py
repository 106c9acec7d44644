"""Saving and loading models, in a format that runs no code."""

from .loading import load
from .saving import save

__all__ = ["load", "save"]
