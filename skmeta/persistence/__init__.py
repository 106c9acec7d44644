"""Saving and loading models, in a format that runs no code."""

from ._models import load, save

__all__ = ["load", "save"]
