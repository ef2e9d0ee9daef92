"""The trials that a campaign allows, and the recipe of each.

A campaign file names a recipe, which holds the settings of a training run, and has two tables of recipe keys.
`[set]` changes the recipe for all trials. `[vary]` lists the values that a single trial may give to a key, as
in `rl.learning_rate = [1e-4, 5e-4]`.

A trial trains for one stage (`sft`, `distill` or `rl`), with some changes that are picked from `[vary]`. Its
recipe is the campaign's recipe with `[set]` and then those changes applied, and with the other stages turned
off. The campaign then judges the trial's checkpoint at its gates, which are evaluations on development tasks,
held-out tasks and a benchmark.
"""

import hashlib
import json
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from typing import Any

from pydantic import JsonValue

from shellcamp.campaign.settings import Campaign
from shellcamp.core.errors import InputError
from shellcamp.core.trials import Stage
from shellcamp.evals.identity import stored_settings
from shellcamp.factory.curriculum.generate import choose_families, wanted_families
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.loading import read_recipe
from shellcamp.recipe.section import Flag
from shellcamp.runs.checks import check_recipe
from shellcamp.runs.recipes import load_variant
from shellcamp.runs.unused_keys import UnusedKey, find_unused_keys, need_of

STAGES: tuple[Stage, ...] = typing.get_args(Stage)
Changes = dict[str, JsonValue]
"""The values that a trial gives to recipe keys, by dotted key, such as `{"rl.learning_rate": 1e-4}`."""


class SearchSpace:
    """The trials that a campaign allows. Making one checks the campaign against its recipe."""

    def __init__(self, campaign: Campaign) -> None:
        self.campaign = campaign
        self._shared_overrides = dict(campaign.set)
        """The overrides of recipe keys that all trials share: `[set]`, and those that are added below."""
        self.base = load_variant(campaign.recipe, self._shared_overrides)
        """The campaign's recipe with `[set]` applied."""
        self.stages = campaign.stages or tuple(stage for stage in STAGES if getattr(self.base, stage))
        """The stages that a trial may train."""
        if not self.stages:
            raise InputError(f"{campaign.recipe}: trains nothing; give the campaign `stages`, such as ['rl']")
        for key in ("limit", "select"):
            if getattr(self.base.tasks, key):
                raise InputError(f"tasks.{key} would cut the gates' tasks too; give [gates] smaller sets")
        if plan := self.base.tasks.generate:
            # `unseen` names families of generated tasks that are kept for testing. They are taken out of the
            # trials' recipes, so that a trial neither trains on them nor is shown their scores.
            unseen = choose_families(plan.unseen)
            trained = [name for name in wanted_families(plan.families, plan.kinds) if name not in unseen]
            self._shared_overrides |= {"tasks.generate.families": trained, "tasks.generate.unseen": []}
            if plan.composed_held_out:
                # Trials drop `[eval.sets]`, which would bring back the default of 8 tasks of each family.
                self._shared_overrides["tasks.generate.held_out"] = plan.held_out
        # An empty table turns on, with its default settings, a stage that the recipe itself lacks.
        self._shared_overrides |= {stage: {} for stage in self.stages if not getattr(self.base, stage)}
        self._defaults = stored_settings(load_variant(campaign.recipe, self._shared_overrides))
        """The value of each dotted key in a trial that does not change it."""
        for stage in self.stages:
            check_recipe(self.recipe(stage, {}))
        self._check_vary()

    def _check_vary(self) -> None:
        """Refuse a key of `[vary]` that no trial may change, and a value that the recipe would refuse."""
        for key, values in self.campaign.vary.items():
            if not _may_vary(key):
                raise InputError(f"[vary] {key}: no trial may change this; docs/campaigns.md lists what may")
            if find_setting(key).has(Flag.URL) or key.endswith("_url"):
                # A trial's changes are stored and shown as they are, and a URL may hold a password.
                raise InputError(f"[vary] {key}: no trial may change an address; give it in [set]")
            if key == "tasks.train" and self.base.tasks.held_out_share:
                raise InputError(f"[vary] {key}: would change tasks.held_out_share's tasks; vary tasks.mix")
            stages = [stage for stage in self.stages if _applies_to(key, stage)]
            if not stages:
                raise InputError(f"[vary] {key}: no trial has its stage; add that to `stages`, or drop it")
            for value in values:
                try:
                    check_recipe(self.recipe(stages[0], {key: value}))
                except InputError as error:
                    raise InputError(f"[vary] {error}") from error

    def unused_keys(self) -> Iterator[UnusedKey]:
        """Yield the keys of the recipe, of `[set]` and of `[vary]` that no trial would read."""
        source = self.campaign.recipe
        found = {}
        for changes in self._combinations(1):
            overrides = self._shared_overrides | changes
            # "agents" says what the recipe is checked for: work by shellcamp's own agents.
            for unused in find_unused_keys(read_recipe(source, overrides), source, overrides, "agents"):
                found[unused.key] = unused
        return (unused for key, unused in found.items() if not self.may_read(key))

    def may_read(self, key: str) -> bool:
        """Tell whether a recipe key has an effect in some trial.

        A key may act only together with other settings, as `rl.divergence` does only with some losses. So the
        recipe is tried as it is, with each value of `[vary]`, and with each pair of such values.
        """
        for changes in self._combinations(2):
            with suppress(InputError):  # Two values that are valid alone may make an invalid recipe.
                # `need_of` returns what the recipe lacks for the key to act, or "" if it lacks nothing.
                if not need_of(
                    read_recipe(self.campaign.recipe, self._shared_overrides | changes), key, "agents"
                ):
                    return True
        return False

    def _combinations(self, most: int) -> Iterator[Changes]:
        """Yield every way to choose up to `most` values of `[vary]`, starting with none."""
        choices = [(key, value) for key, values in self.campaign.vary.items() for value in values]
        for size in range(most + 1):
            yield from map(dict, combinations(choices, size))

    def recipe(self, stage: Stage | None, changes: Mapping[str, Any], **overrides: Any) -> Recipe:
        """Return the recipe of a trial that trains only `stage`, with these changes.

        If `stage` is None, the recipe trains nothing and serves for evaluation. `overrides` holds further
        dotted keys, such as the trial's seed, and wins over everything else.
        """
        shared = {key: value for key, value in self._shared_overrides.items() if _applies_to(key, stage)}
        off: dict[str, Any] = {other: False for other in STAGES if other != stage}
        # A plain RL run picks its best checkpoint on `tasks.dev`. That is turned off here, because a
        # campaign compares checkpoints itself, at its gates.
        off["tasks.dev"] = ""
        off["eval.sets"] = {}  # Only a gate may evaluate on these, or every trial would use them up.
        if not _applies_to("teacher", stage):
            off["teacher"] = False
        if stage == "rl":
            off["rl.eval_every"] = 0
        return load_variant(self.campaign.recipe, shared | dict(changes) | off | overrides)

    def options(self, stage: Stage) -> dict[str, list[JsonValue]]:
        """Return the keys of `[vary]` that bear on a stage, each with its values."""
        options = {key: values for key, values in self.campaign.vary.items() if _applies_to(key, stage)}
        may_distill = any(key.startswith("rl.distill.") for key in (*self._defaults, *options))
        if stage == "rl" and not may_distill:  # Another teacher would only repeat such a trial.
            return {key: values for key, values in options.items() if not key.startswith("teacher.")}
        return options

    def value(self, key: str, changes: Mapping[str, JsonValue]) -> Any:
        """Return the value that a key has in a trial with these changes."""
        return changes.get(key, self._defaults.get(key))

    def effective_changes(self, stage: Stage, changes: Mapping[str, JsonValue]) -> Changes:
        """Keep the changes that bear on this stage and differ from the recipe, sorted by key."""
        return {
            key: value
            for key, value in sorted(changes.items())
            if _applies_to(key, stage) and value != self._defaults.get(key)
        }

    def why_forbidden(self, stage: Stage, changes: Mapping[str, JsonValue]) -> str:
        """Return the reason why the campaign does not allow such a trial, or "" if it does."""
        if stage not in self.stages:
            return f"the stage must be one of {', '.join(self.stages)}"
        for key, value in changes.items():
            if key not in self.campaign.vary:
                return f"{key} may not vary"
            if value not in self.campaign.vary[key]:
                return f"{key} must be one of {json.dumps(self.campaign.vary[key])}"
        try:
            check_recipe(self.recipe(stage, changes))
        except InputError as error:  # Two values that are valid alone may make an invalid recipe.
            return str(error)
        return ""

    def fingerprint(self, start: int, stage: Stage, changes: Mapping[str, JsonValue]) -> str:
        """Return a hash by which a planner knows that a trial has been run before.

        `start` is the number of the earlier trial whose checkpoint this one trains further, and 0 stands for
        the base model. Two trials get the same hash if they differ only in their seed, or in settings that
        decide where and how fast they run.
        """
        settings = {
            key: value
            for key, value in stored_settings(self.recipe(stage, changes)).items()
            if key in changes or _affects_learning(key)
        }
        # Keys that have shellcamp's default value are left out. Otherwise a key that a later version of
        # shellcamp adds would change the hash of every stored trial.
        unset = stored_settings(Recipe.model_validate({stage: {}}))
        differing = {key: value for key, value in settings.items() if unset.get(key) != value}
        return hashlib.sha256(json.dumps([start, stage, differing], sort_keys=True).encode()).hexdigest()[:16]


def _may_vary(key: str) -> bool:
    """Tell whether `[vary]` may list the key, which it may if the key or its table has `Flag.MAY_VARY`.

    The flag on a table allows the keys inside it, but not the table's own name. So `rl.learning_rate` may
    vary, and `rl` may not.
    """
    setting = find_setting(key)
    is_marked_table = setting.is_table and Flag.MAY_VARY in setting.fields[-1].metadata
    # `SearchSpace.recipe` always sets `rl.eval_every` to 0, so varying it would have no effect.
    return setting.has(Flag.MAY_VARY) and not is_marked_table and key != "rl.eval_every"


def _affects_learning(key: str) -> bool:
    """Tell whether the key decides what a trial learns, rather than only where or how fast it runs.

    Such a key either may not change when a run resumes (`is_fixed`), or has `Flag.SHAPES_TRAINING`.
    """
    setting = find_setting(key)
    if key == "seed" or key.startswith("sandbox."):
        return False
    return setting.is_fixed() or setting.has(Flag.SHAPES_TRAINING)


def _applies_to(key: str, stage: Stage | None) -> bool:
    """Tell whether a key applies to a stage. Every key does, except those of another stage's table.

    The keys of `[reward]` count as RL's, and those of `[teacher]` as distillation's and RL's. If `stage` is
    None, no key of any stage applies.
    """
    table = key.partition(".")[0]
    if table == "reward":
        return stage == "rl"
    if table == "teacher":
        return stage in ("distill", "rl")
    return table == stage or table not in STAGES
