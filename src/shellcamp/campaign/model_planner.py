"""A model as the planner. It sees what the rules see, and may change what they may."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, JsonValue

from shellcamp.campaign.history import Past, Proposal, describe
from shellcamp.campaign.rule_planner import diagnose
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.core.trials import Stage
from shellcamp.models.answers import Answer
from shellcamp.models.budget import Budget
from shellcamp.models.structured_chat import StructuredChat, quoted
from shellcamp.recipe import ModelSettings, SamplingSettings
from shellcamp.recipe.keys import flatten
from shellcamp.recipe.section import AnyCase

_RULES = (
    "You plan the next trial of a campaign that trains a small model to be a better agent. A trial takes the "
    "checkpoint of an earlier trial and trains it for one stage: sft (on demonstrations), distill (on its "
    "own successes) or rl. Change few settings at a time, and only to the values that are listed. Learn from "
    "what did not help. A trial that was run before, from the same start, is refused."
)
_MOST_TRIALS = 100


class _Plan(Answer):
    hypothesis: Annotated[str, Field(pattern=r"\S", max_length=600)]
    """One or two sentences: what you expect to happen, and why."""
    start: int
    """The number of the trial to train further. 0 is the base model."""
    stage: Annotated[Stage, AnyCase]
    changes: dict[str, JsonValue] = {}
    """Recipe keys with their values. A key that is left out has its default."""


async def ask(space: SearchSpace, past: Sequence[Past], ledger: Path) -> Proposal:
    """Raises what `StructuredChat.ask` does."""
    settings, (diagnosis, evidence) = space.campaign.planner, diagnose(past)
    starts = [each.number for each in past if each.findings.score is not None]
    tried = {each.fingerprint: each.number for each in past}

    def read(plan: _Plan) -> Proposal:
        changes = space.tidy(plan.stage, flatten(plan.changes))
        if plan.start not in starts:
            raise ValueError(f"start must be a trial that has a score: one of {starts}")
        if objection := space.objection(plan.stage, changes):
            raise ValueError(objection)
        if twin := tried.get(space.fingerprint(plan.start, plan.stage, changes)):
            raise ValueError(f"trial {twin} did just that; change something")
        return Proposal(plan.start, plan.stage, changes, diagnosis, plan.hypothesis.strip(), settings.model)

    choices = {key: {"default": space.value(key, {}), "allowed": v} for key, v in space.campaign.vary.items()}
    question = (
        f"The goal is {space.campaign.goal}.\nStages: {', '.join(space.stages)}.\n"
        f"Settings: {json.dumps(choices)}\nA diagnosis by rules: {diagnosis}. {evidence}.\n\n"
    ) + quoted({f"trial {each.number}": _tell(each) for each in past[-_MOST_TRIALS:]})
    model = ModelSettings(name=settings.model, base_url=settings.base_url, api_key_env=settings.api_key_env)
    async with StructuredChat(model, SamplingSettings(), budget=Budget(settings.tokens, ledger)) as writer:
        return read(await writer.ask(_Plan, _RULES, question, check=read))


def _tell(each: Past) -> str:
    what = f"{each.stage} from trial {each.start}, with {json.dumps(each.changes)}. " if each.stage else ""
    return f"{what}{each.hypothesis} {describe(each.findings)}"
