"""Load the user's own code, named as `module:attribute`."""

import importlib
import inspect
import os
import sys
from typing import Any

from shellcamp.core.errors import InputError


def build_object(key: str, reference: str, settings: object) -> Any:
    factory = load_object(key, reference)
    try:
        return factory(settings) if _takes_arguments(factory) else factory()
    except Exception as error:
        given = type(settings).__name__
        raise InputError(f"{key} = {reference!r}: calling it with the {given} failed ({error!r})") from error


def _takes_arguments(factory: Any) -> bool:
    try:
        return bool(inspect.signature(factory).parameters)
    except ValueError:  # Some that are written in C do not tell.
        return True


def load_object(key: str, reference: str) -> Any:
    module, _, attribute = reference.partition(":")
    if not module or not attribute:
        raise InputError(f"{key} = {reference!r}: write it as module:attribute")
    # Last, so that a file in the current folder can be named but shadows nothing.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise InputError(
            f"{key} = {reference!r}: cannot be loaded ({type(error).__name__}: {error})"
        ) from error
