"""`shellcamp examples`: check the options, and then run one round over a folder.

The checks come first, or a slip in an option would be remembered as the failure of every recipe.
"""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.examples.commands import Order
from shellcamp.examples.records import Round
from shellcamp.examples.round import run_examples
from shellcamp.models.writer import uses_model
from shellcamp.recipe import Recipe
from shellcamp.runs.recipes import load_variant


def check_and_run(
    folder: Path,
    memory: Path | None,
    order: Order,
    *,
    overrides: Mapping[str, Any],
    improve: bool,
    model_overrides: Mapping[str, Any],
    budget: int | None,
    tell: Callable[[str], None],
) -> Round:
    """Run the examples that are due. With `improve`, also have a model propose patches for them.

    `overrides` holds the recipe keys that `order.flags` set, and `model_overrides` those that `--model`
    and `--base-url` set.
    """
    if order.timeout is not None and not 0 < order.timeout < math.inf:
        raise InputError(f"--timeout {order.timeout:g}: give a number of seconds above 0")
    if not improve and (any(model_overrides.values()) or budget):
        raise InputError(
            "--model, --base-url and --budget are for --improve; add that, or point the examples at a model "
            "with --workload model=NAME --workload base_url=URL"
        )
    _check_overrides(overrides)
    improver = _load_improver(overrides, model_overrides) if improve else None
    return run_examples(folder, memory, order, improver=improver, tokens=budget, tell=tell)


def with_absolute_path(image: str) -> str:
    """Make a local path in `--image NAME=REF` absolute, since each recipe starts in another folder."""
    name, _, reference = (part.strip() for part in image.partition("="))
    if reference != "host" and os.path.exists(reference):
        return f"{name}={os.path.abspath(reference)}"
    return image


def _check_overrides(overrides: Mapping[str, Any]) -> None:
    try:
        load_variant(None, overrides)
    except InputError as error:
        if " is required" in str(error):  # An example's recipe may have the rest of that table.
            load_variant(None, _sandbox_keys(overrides))
        else:
            raise


def _load_improver(overrides: Mapping[str, Any], model_overrides: Mapping[str, Any]) -> Recipe:
    """Return a recipe that names the model that proposes patches, and the sandbox that tries them."""
    improver = load_variant(None, {**_sandbox_keys(overrides), **model_overrides})
    if not uses_model(improver, named=bool(model_overrides)):
        raise InputError("--improve needs a model; give --model NAME and --base-url http://HOST:PORT/v1")
    return improver


def _sandbox_keys(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if key.startswith("sandbox.")}
