"""The trials that a campaign allows, and the recipe of each."""

import hashlib
import json
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from shellcamp.campaign.settings import Campaign
from shellcamp.core.errors import InputError
from shellcamp.core.trials import Stage
from shellcamp.evals.evaluate import stored_settings
from shellcamp.factory.curriculum.generate import choose_families, wanted_families
from shellcamp.recipe import Recipe
from shellcamp.runs.checks import check_recipe
from shellcamp.runs.recipes import load_recipe
from shellcamp.store.runs import is_free

STAGES: tuple[Stage, ...] = typing.get_args(Stage)
Changes = dict[str, JsonValue]
_MAY_VARY = (
    *(f"{table}." for table in (*STAGES, "learner", "reward", "sampling", "agent", "tasks.mix")),
    *("model.context", "model.thinking", "model.keep_thinking", "tasks.train", "tasks.audit"),
    *("tasks.generate.train", "tasks.generate.families", "tasks.openenv.train"),
)
"""The rest could change what the gates measure, or what model it is."""
_MATERIAL = ("rl.steps", "rl.max_groups", "tasks.train", "tasks.mix", "tasks.audit", "tasks.openenv.train")
"""These may change when a run resumes, and still make another trial."""


class Space:
    def __init__(self, campaign: Campaign) -> None:
        self.campaign, self._fixed = campaign, dict(campaign.set)
        self.base = load_recipe(campaign.recipe, self._fixed)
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
            unseen = choose_families(plan.unseen)
            trained = [name for name in wanted_families(plan.families, plan.kinds) if name not in unseen]
            self._fixed |= {"tasks.generate.families": trained, "tasks.generate.unseen": []}
        self._fixed |= {stage: {} for stage in self.stages if not getattr(self.base, stage)}
        self._defaults = stored_settings(load_recipe(campaign.recipe, self._fixed))
        self._check()

    def _check(self) -> None:
        for stage in self.stages:
            check_recipe(self.recipe(stage, {}))
        for key, values in self.campaign.vary.items():
            if not key.startswith(_MAY_VARY) or key == "rl.eval_every":
                raise InputError(f"[vary] {key}: no trial may change this; docs/campaigns.md lists what may")
            if key.endswith("_url"):  # Values are stored and shown, and an address may hold a password.
                raise InputError(f"[vary] {key}: no trial may change an address; give it in [set]")
            if key == "tasks.train" and self.base.tasks.held_out_share:
                raise InputError(f"[vary] {key}: would change tasks.held_out_share's tasks; vary tasks.mix")
            if not (stages := [stage for stage in self.stages if _concerns(key, stage)]):
                raise InputError(f"[vary] {key}: no trial has its stage; add that to `stages`, or drop it")
            for value in values:
                try:
                    check_recipe(self.recipe(stages[0], {key: value}))
                except InputError as error:
                    raise InputError(f"[vary] {error}") from error

    def recipe(self, stage: Stage | None, changes: Mapping[str, Any], **more: Any) -> Recipe:
        """With that stage alone. The gates choose among checkpoints, so RL does not."""
        fixed = {key: value for key, value in self._fixed.items() if _concerns(key, stage)}
        off: dict[str, Any] = {other: False for other in STAGES if other != stage}
        off |= {"tasks.dev": ""} | ({"rl.eval_every": 0} if stage == "rl" else {})
        return load_recipe(self.campaign.recipe, fixed | dict(changes) | off | more)

    def options(self, stage: Stage) -> dict[str, list[JsonValue]]:
        return {key: values for key, values in self.campaign.vary.items() if _concerns(key, stage)}

    def value(self, key: str, changes: Mapping[str, JsonValue]) -> Any:
        return changes.get(key, self._defaults.get(key))

    def tidy(self, stage: Stage, changes: Mapping[str, JsonValue]) -> Changes:
        """Only those that make a difference to that stage."""
        return {
            key: value
            for key, value in sorted(changes.items())
            if _concerns(key, stage) and value != self._defaults.get(key)
        }

    def objection(self, stage: Stage, changes: Mapping[str, JsonValue]) -> str:
        """Why the campaign does not allow it, or ""."""
        if stage not in self.stages:
            return f"the stage must be one of {', '.join(self.stages)}"
        for key, value in changes.items():
            if value not in self.campaign.vary.get(key, ()):
                allowed = self.campaign.vary.get(key)
                return f"{key} must be one of {json.dumps(allowed)}" if allowed else f"{key} may not vary"
        try:
            check_recipe(self.recipe(stage, changes))
        except InputError as error:  # Values that are each allowed may clash.
            return str(error)
        return ""

    def fingerprint(self, start: int, stage: Stage, changes: Mapping[str, JsonValue]) -> str:
        """Equal for trials that differ only in their seed, or in where and how fast they run."""
        settings = {
            key: value
            for key, value in stored_settings(self.recipe(stage, changes)).items()
            if key in changes
            or key.startswith(_MATERIAL)
            or not (is_free(key) or key.startswith(("seed", "sandbox.")))
        }
        # A key that a later version adds must not make an old trial look new.
        unset = stored_settings(Recipe.model_validate({stage: {}}))
        differing = {key: value for key, value in settings.items() if unset.get(key) != value}
        return hashlib.sha256(json.dumps([start, stage, differing], sort_keys=True).encode()).hexdigest()[:16]


def _concerns(key: str, stage: Stage | None) -> bool:
    table = key.partition(".")[0]
    return {"reward": "rl"}.get(table, table) == stage or table not in (*STAGES, "reward")
