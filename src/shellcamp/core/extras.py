"""Packages that only some features need."""

import importlib.util

from shellcamp.core.errors import ShellcampError


def require_extra(extra: str, feature: str, *packages: str) -> None:
    """A missing package is a fault of the host, and not of the input."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ShellcampError(f"{feature} needs {package}; install shellcamp with its `{extra}` extra")
