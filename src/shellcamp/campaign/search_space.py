"""The trials that a campaign allows, and the recipe of each.

A trial is a stage and some changes, each of which sets a key of `[vary]` to one of its listed values. Its
recipe is the campaign's, with `[set]` and then those changes applied, and with the other stages turned off.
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
"""The values that a trial gives to keys of the recipe, by dotted key."""


class SearchSpace:
    """The trials that a campaign allows. Making one checks the campaign against its recipe."""

    def __init__(self, campaign: Campaign) -> None:
        self.campaign = campaign
        self._fixed = dict(campaign.set)
        """The overrides that all trials share."""
        self.base = load_variant(campaign.recipe, self._fixed)
        """The campaign's recipe with `[set]` applied."""
        self.stages = campaign.stages or tuple(stage for stage in STAGES if getattr(self.base, stage))
        if not self.stages:
            raise InputError(f"{campaign.recipe}: trains nothing; give the campaign `stages`, such as ['rl']")
        for key in ("limit", "select"):
            if getattr(self.base.tasks, key):
                raise InputError(f"tasks.{key} would cut the gates' tasks too; give [gates] smaller sets")
        if self.base.eval.sets:
            raise InputError(
                "eval.sets would show every trial the held-out tasks; name them in [gates], "
                "and put `eval.sets = {}` in the campaign's [set]"
            )
        if plan := self.base.tasks.generate:
            # Unseen families are held out, so a trial neither trains on them nor is shown their scores.
            unseen = choose_families(plan.unseen)
            trained = [name for name in wanted_families(plan.families, plan.kinds) if name not in unseen]
            self._fixed |= {"tasks.generate.families": trained, "tasks.generate.unseen": []}
        self._fixed |= {stage: {} for stage in self.stages if not getattr(self.base, stage)}
        self._defaults = stored_settings(load_variant(campaign.recipe, self._fixed))
        for stage in self.stages:
            check_recipe(self.recipe(stage, {}))
        self._check_vary()

    def _check_vary(self) -> None:
        """Refuse a key of `[vary]` that no trial may change, and a value that the recipe would refuse."""
        for key, values in self.campaign.vary.items():
            if not _may_vary(key):
                raise InputError(f"[vary] {key}: no trial may change this; docs/campaigns.md lists what may")
            if find_setting(key).has(Flag.URL) or key.endswith("_url"):
                # Values are stored and shown, and an address may hold a password.
                raise InputError(f"[vary] {key}: no trial may change an address; give it in [set]")
            if key == "tasks.train" and self.base.tasks.held_out_share:
                raise InputError(f"[vary] {key}: would change tasks.held_out_share's tasks; vary tasks.mix")
            stages = [stage for stage in self.stages if _concerns(key, stage)]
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
            overrides = self._fixed | changes
            for unused in find_unused_keys(read_recipe(source, overrides), source, overrides, "agents"):
                found[unused.key] = unused
        return (unused for key, unused in found.items() if not self.may_read(key))

    def may_read(self, key: str) -> bool:
        """Tell whether the key has an effect in some trial. Up to two values of `[vary]` may enable it."""
        for changes in self._combinations(2):
            with suppress(InputError):  # Values that are each allowed may clash.
                if not need_of(read_recipe(self.campaign.recipe, self._fixed | changes), key, "agents"):
                    return True
        return False

    def _combinations(self, most: int) -> Iterator[Changes]:
        """Yield every way to choose up to `most` values of `[vary]`, starting with none."""
        choices = [(key, value) for key, values in self.campaign.vary.items() for value in values]
        for size in range(most + 1):
            yield from map(dict, combinations(choices, size))

    def recipe(self, stage: Stage | None, changes: Mapping[str, Any], **overrides: Any) -> Recipe:
        """Return a trial's recipe, which trains this stage alone. With None for it, nothing is trained."""
        fixed = {key: value for key, value in self._fixed.items() if _concerns(key, stage)}
        off: dict[str, Any] = {other: False for other in STAGES if other != stage}
        # The gates choose among checkpoints, so RL does not.
        off["tasks.dev"] = ""
        if stage == "rl":
            off["rl.eval_every"] = 0
        return load_variant(self.campaign.recipe, fixed | dict(changes) | off | overrides)

    def options(self, stage: Stage) -> dict[str, list[JsonValue]]:
        """Return the keys of `[vary]` that bear on a stage, each with its values."""
        return {key: values for key, values in self.campaign.vary.items() if _concerns(key, stage)}

    def value(self, key: str, changes: Mapping[str, JsonValue]) -> Any:
        """Return the value that a key has in a trial with these changes."""
        return changes.get(key, self._defaults.get(key))

    def effective_changes(self, stage: Stage, changes: Mapping[str, JsonValue]) -> Changes:
        """Keep the changes that bear on this stage and differ from the recipe, sorted by key."""
        return {
            key: value
            for key, value in sorted(changes.items())
            if _concerns(key, stage) and value != self._defaults.get(key)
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
        except InputError as error:  # Values that are each allowed may clash.
            return str(error)
        return ""

    def fingerprint(self, start: int, stage: Stage, changes: Mapping[str, JsonValue]) -> str:
        """Digest a trial. Trials that differ only in their seed, or in where and how fast they run, match."""
        settings = {
            key: value
            for key, value in stored_settings(self.recipe(stage, changes)).items()
            if key in changes or _makes_another_trial(key)
        }
        # A key that a later version adds must not make an old trial look new.
        unset = stored_settings(Recipe.model_validate({stage: {}}))
        differing = {key: value for key, value in settings.items() if unset.get(key) != value}
        return hashlib.sha256(json.dumps([start, stage, differing], sort_keys=True).encode()).hexdigest()[:16]


def _may_vary(key: str) -> bool:
    """Tell whether `[vary]` may list the key. A marked table offers its keys, and not itself as a whole."""
    setting = find_setting(key)
    is_marked_table = setting.is_table and Flag.MAY_VARY in setting.fields[-1].metadata
    # The gates choose among checkpoints, so the campaign turns RL's own choice off.
    return setting.has(Flag.MAY_VARY) and not is_marked_table and key != "rl.eval_every"


def _makes_another_trial(key: str) -> bool:
    """Tell whether the key decides what is learnt, and not only where or how fast."""
    setting = find_setting(key)
    if key == "seed" or key.startswith("sandbox."):
        return False
    return setting.is_fixed() or setting.has(Flag.SHAPES_TRAINING)


def _concerns(key: str, stage: Stage | None) -> bool:
    """Tell whether a key bears on a stage. Every key does, except those that belong to another stage."""
    table = key.partition(".")[0]
    if table == "reward":
        return stage == "rl"
    return table == stage or table not in STAGES
