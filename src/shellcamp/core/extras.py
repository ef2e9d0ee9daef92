"""Check for the packages that only some features need."""

import importlib.util

from shellcamp.core.errors import ShellcampError


def require_extra(extra: str, feature: str, *packages: str) -> None:
    """Raise an error that names the extra to install, unless all of `packages` can be imported.

    `extra` is the group of optional dependencies, such as "ray". `feature` says in the message what needs
    them. A missing package is a fault of the host and not of the input, so the error is not an InputError.
    """
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ShellcampError(f"{feature} needs {package}; install shellcamp with its `{extra}` extra")
