"""Packages that only the loaders need."""

from importlib import import_module
from types import ModuleType


def require(module: str, package: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This loader needs {package}. In the skmeta folder, run: pip install ".[datasets]"'
        ) from error
