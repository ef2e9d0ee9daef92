"""Find the keys that a recipe sets and nothing in it uses, so that none is accepted and then ignored.

For example, `rl.divergence` has no effect with the loss `grpo`. Three places say what a key needs: the
`OnlyWith` annotations (marks) on its field, the table of agents, and the parameters of the loss.

Two kinds of unused key are accepted. One is a key at its default value, which changes nothing. The other is a
key that has an effect in the recipe's file, and loses it only through an override. Otherwise an option such
as `--agent` or `--set sft=false` would get a sound recipe refused.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shellcamp.agents.keys import need_among_agents
from shellcamp.core.errors import InputError
from shellcamp.core.validation import InvalidValue
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import find_setting, flatten
from shellcamp.recipe.loading import for_teacher, is_overridden, read_recipe
from shellcamp.recipe.section import Flag
from shellcamp.train.losses import is_own_loss, loss_reads

logger = logging.getLogger(__name__)

Purpose = Literal["run", "agents", "any"]
"""What a recipe is loaded for: a run, other work of its own agents such as an evaluation, or anything."""


@dataclass(frozen=True)
class UnusedKey:
    """A key that has no effect."""

    key: str
    message: str
    """The message for the user, which names the file, the key and what the key needs."""


def need_of(recipe: Recipe, key: str, purpose: Purpose, *, in_file: bool = False) -> str:
    """Say what the recipe lacks for a dotted key to have an effect. It is "" if the key has one.

    `in_file` says that the key comes from the recipe's file, and not from an override. Some needs are checked
    only for overrides, and some only if the `purpose` is `run`.
    """
    setting = find_setting(key)
    is_checked = {"always": True, "for_run": purpose == "run", "in_overrides": not in_file}
    is_teachers = key.startswith(("teacher.model.", "teacher.vllm."))
    for mark in (find_setting("teacher") if is_teachers else setting).unmet_needs(recipe):
        if is_checked[mark.checked]:
            return mark.need.replace("`", "")
    if is_teachers:  # Such a key needs of the teacher's tables what its namesake needs of the recipe's.
        unmet = find_setting(key.removeprefix("teacher.")).unmet_needs(for_teacher(recipe))
        return "the teacher to have " + unmet[0].need.replace("`", "") if unmet and recipe.teacher else ""
    if setting.has(Flag.FOR_LOSSES) and recipe.rl:
        # Importing the user's own loss runs their code, which only a run may do.
        may_look = purpose == "run" or not is_own_loss(recipe.rl.loss)
        if may_look and not loss_reads(recipe.rl.loss, key.removeprefix("rl.")):
            return f"a loss that reads it, not {recipe.rl.loss!r}"
    return need_among_agents(recipe, key, for_clients=purpose == "any")


def find_unused_keys(
    recipe: Recipe, source: str | Path | None, overrides: Mapping[str, Any], purpose: Purpose
) -> Iterator[UnusedKey]:
    """Yield the keys without effect. `recipe` is what `read_recipe` made of `source` and `overrides`."""
    for key, value in _given_values(recipe).items():
        setting = find_setting(key)
        if value == setting.default:
            continue
        in_file = bool(source) and not is_overridden(key, overrides)
        need = need_of(recipe, key, purpose, in_file=in_file)
        if not need or (in_file and overrides and _is_used_by_the_file(source, key, purpose)):
            continue
        problem = f"has no effect, since it needs {need}"
        if setting.has(Flag.SECRET) or setting.has(Flag.URL):  # The value may hold a password.
            message = f"{key}: {problem}"
        else:
            message = InvalidValue(key, value, problem, "unused").message()
        yield UnusedKey(key, f"{source}: {message}" if in_file else message)


def refuse_unused_keys(unused: Iterable[UnusedKey], was_begun_with: Callable[[str], bool]) -> None:
    """Refuse the first of these keys, unless the folder that is being resumed was begun with it."""
    for found in unused:
        if not was_begun_with(found.key):
            raise InputError(f"{found.message}; remove the key")
        logger.warning("%s; the folder also resumes without the key", found.message)


def _given_values(recipe: Recipe) -> dict[str, Any]:
    """Return the values that the recipe sets itself, by dotted key."""
    given = flatten(recipe.model_dump(mode="json", exclude_unset=True))
    if recipe.sandbox.options:  # `model_dump` leaves them out, since they may be secrets.
        given["sandbox.options"] = recipe.sandbox.options
    return given


def _is_used_by_the_file(source: str | Path | None, key: str, purpose: Purpose) -> bool:
    """Tell whether the key has an effect in the recipe's file alone, before any override."""
    try:
        return not need_of(read_recipe(source, None), key, purpose, in_file=True)
    except InputError:  # The file is complete only with the overrides, so nothing can be told from it.
        return True
