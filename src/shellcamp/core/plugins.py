"""Load the user's own code, named as `module:attribute`."""

import importlib
import inspect
import os
import sys
from typing import Any

from shellcamp.core.errors import InputError


def build_object(key: str, reference: str, settings: object) -> Any:
    """Load the class or function that `reference` names as `module:attribute`, and return what it makes.

    It is called with `settings` if it has any parameters. `key` is the recipe's key, for messages.
    """
    factory = load_object(key, reference)
    try:
        return factory(settings) if _takes_arguments(factory) else factory()
    except Exception as error:
        given = type(settings).__name__
        raise InputError(f"{key} = {reference!r}: calling it with the {given} failed ({error!r})") from error


def _takes_arguments(factory: Any) -> bool:
    """Tell whether a class or a function has any parameters."""
    try:
        return bool(inspect.signature(factory).parameters)
    except ValueError:  # Some callables that are written in C have no signature.
        return True


def load_object(key: str, reference: str) -> Any:
    """Import the object that `module:attribute` names. `key` is the recipe's key, for messages."""
    module, _, attribute = reference.partition(":")
    if not module or not attribute:
        raise InputError(f"{key} = {reference!r}: write it as module:attribute")
    # The current folder comes last, so that a file in it can be named but shadows nothing.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise InputError(
            f"{key} = {reference!r}: cannot be loaded ({type(error).__name__}: {error})"
        ) from error
