"""Load a recipe for a command: read it, and complete it with what only its agents know."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shellcamp.agents.defaults import with_agent_defaults
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import for_evaluation, read_recipe, set_named_by

_EVALUATED = ("agent", "sampling")


def load_recipe(source: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a TOML file, or a shipped recipe by its name. `overrides` maps dotted keys to values."""
    return with_agent_defaults(read_recipe(source, overrides))


def load_for_evaluation(source: str | Path | None, overrides: Mapping[str, Any], tasks: str = "") -> Recipe:
    """An override of an agent or sampling key also wins over the recipe's value for evaluation.

    If `tasks` is the path of one of `[eval.sets]`, that set's agent, sampling and attempts apply.
    """
    mirrored = {f"eval.{key}": value for key, value in overrides.items() if key.split(".")[0] in _EVALUATED}
    given = mirrored | dict(overrides)
    recipe = load_recipe(source, given)
    if name := set_named_by(recipe, tasks) if tasks else "":
        own = {
            f"eval.sets.{name}.{key.removeprefix('eval.')}": value
            for key, value in given.items()
            if key.startswith(("eval.agent", "eval.sampling", "eval.attempts"))
        }
        recipe = load_recipe(source, own | given)
    return for_evaluation(recipe, name)
