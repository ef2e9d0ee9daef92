"""Load a recipe for a command: read it, refuse the keys that nothing uses, and add its agents' defaults."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from shellcamp.agents.defaults import with_agent_defaults
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import for_evaluation, read_recipe, set_named_by
from shellcamp.runs.unused_keys import Purpose, find_unused_keys, refuse_unused_keys
from shellcamp.store.lineage import checkpoint_named_by
from shellcamp.store.runs import MANIFEST, read_manifest
from shellcamp.train.losses import require_known_loss

_OVERRIDDEN_IN_EVALUATION = ("agent", "sampling")


def load_recipe(
    source: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    resuming: str | Path | None = None,
) -> Recipe:
    """Load a TOML file, or a shipped recipe by its name. `overrides` maps dotted keys to values.

    A key that nothing in the recipe uses is refused, unless the folder `resuming` was begun with it.
    """
    return load_for("any", source, overrides or {}, resuming)


def load_for(
    purpose: Purpose, source: str | Path | None, overrides: Mapping[str, Any], resuming: str | Path | None
) -> Recipe:
    """Load a recipe as `load_recipe` does, for a command with this `purpose`.

    The purpose decides which keys count as unused: `any` refuses the fewest, and `agents` and `run` more.
    """
    written = read_recipe(source, overrides)
    recipe = _completed(written, resuming)
    unused = find_unused_keys(written, source, overrides, purpose)
    refuse_unused_keys(unused, partial(_was_begun_with, resuming, recipe))
    return recipe


def load_variant(source: str | Path | None, overrides: Mapping[str, Any]) -> Recipe:
    """Load a recipe without refusing its unused keys.

    This is for one of several recipes that share their overrides, where a key may be meant for the others.
    """
    return _completed(read_recipe(source, overrides))


def load_for_evaluation(
    source: str | Path | None,
    overrides: Mapping[str, Any],
    tasks: str = "",
    *,
    purpose: Purpose = "any",
    resuming: Path | None = None,
) -> Recipe:
    """Load a recipe, with `[eval.agent]` and `[eval.sampling]` applied on top of `[agent]` and `[sampling]`.

    An override such as `agent.max_turns` wins over both tables. If `tasks` is the path of one of
    `[eval.sets]`, that set's agent, sampling and attempts apply. `purpose` and `resuming` go to `load_for`.
    """
    mirrored = {
        f"eval.{key}": value
        for key, value in overrides.items()
        if key.split(".")[0] in _OVERRIDDEN_IN_EVALUATION
    }
    given = mirrored | dict(overrides)
    name = set_named_by(read_recipe(source, given), tasks) if tasks else ""
    if name:
        for_the_set = {
            f"eval.sets.{name}.{key.removeprefix('eval.')}": value
            for key, value in given.items()
            if key.startswith(("eval.agent", "eval.sampling", "eval.attempts"))
        }
        given = for_the_set | given
    return for_evaluation(load_for(purpose, source, given, resuming), name)


def _completed(written: Recipe, resuming: str | Path | None = None) -> Recipe:
    """Refuse an unknown loss or agent, and return the recipe with its agents' defaults added."""
    if written.rl:
        require_known_loss(written.rl.loss)
    return with_agent_defaults(_with_checkpoints(written, resuming))


def _with_checkpoints(recipe: Recipe, resuming: str | Path | None) -> Recipe:
    """Where the local model or the teacher is a run or a stage, name its checkpoint instead.

    A run in the folder `resuming` keeps the checkpoint that it began with, although there may be a newer one.
    """
    stored = read_manifest(Path(resuming)) if resuming and Path(resuming, MANIFEST).is_file() else None

    def checkpoint(key: str, name: str) -> str:
        newest = checkpoint_named_by(name)
        is_run_or_stage = newest != name
        if is_run_or_stage and stored and stored.kind == "run":
            began_with = str(stored.settings.get(key, ""))
            if began_with and Path(began_with).is_relative_to(Path(name).expanduser()):
                return began_with
        return newest

    model, teacher = recipe.model, recipe.teacher
    if not model.base_url:
        model = model.model_copy(update={"name": checkpoint("model.name", model.name)})
    if teacher and teacher.model and not teacher.model.get("base_url"):
        name = checkpoint("teacher.model.name", teacher.model["name"])
        teacher = teacher.model_copy(update={"model": teacher.model | {"name": name}})
    return recipe.model_copy(update={"model": model, "teacher": teacher})


def _was_begun_with(folder: str | Path | None, recipe: Recipe, key: str) -> bool:
    """Tell whether `folder` has been begun, and does not hold another value for the key."""
    if folder is None or not Path(folder, MANIFEST).is_file():
        return False
    from shellcamp.evals.identity import stored_settings

    value = stored_settings(recipe).get(key)
    return bool(read_manifest(Path(folder)).settings.get(key, value) == value)
