"""Have a chat model plan a campaign's next trial.

The model sees the same past trials as the default planner in `rule_planner.py`, and that planner's diagnosis.
It picks the checkpoint to start from, the stage to train, and values from the campaign's `[vary]`.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, JsonValue

from shellcamp.campaign.history import PastTrial, TrialProposal, describe
from shellcamp.campaign.rule_planner import diagnose
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.core.trials import Stage
from shellcamp.models.answers import Answer
from shellcamp.models.budget import Budget
from shellcamp.models.structured_chat import StructuredChat, quoted
from shellcamp.recipe import ModelSettings, SamplingSettings
from shellcamp.recipe.keys import flatten
from shellcamp.recipe.section import AnyCase

_SYSTEM_PROMPT = (
    "You plan the next trial of a campaign that trains a small model to be a better agent. A trial takes the "
    "checkpoint of an earlier trial and trains it for one stage: sft (on demonstrations), distill (on a "
    "teacher's successes, or else its own) or rl. Change few settings at a time, and only to the values that "
    "are listed. Learn from what did not help. A trial that was run before, from the same start, is refused."
)
_MAX_TRIALS_SHOWN = 100


# The model is shown this class's JSON schema, which includes its name and all its docstrings.
class _Plan(Answer):
    hypothesis: Annotated[str, Field(pattern=r"\S", max_length=600)]
    """One or two sentences: what you expect to happen, and why."""
    start: int
    """The number of the trial to train further. 0 is the base model."""
    stage: Annotated[Stage, AnyCase]
    changes: dict[str, JsonValue] = {}
    """Recipe keys with their values. A key that is left out has its default."""


async def ask(space: SearchSpace, past: Sequence[PastTrial], ledger: Path) -> TrialProposal:
    """Ask the planning model for the next trial. `ledger` is the file that counts the tokens it has spent.

    Raise NoAnswer if the model gives no plan that is allowed and new, and BudgetSpent if its tokens run out.
    """
    settings = space.campaign.planner
    diagnosis, evidence = diagnose(past)
    starts = [trial.number for trial in past if trial.findings.score is not None]
    tried = {trial.fingerprint: trial.number for trial in past}

    def to_proposal(plan: _Plan) -> TrialProposal:
        """Check a plan. The message of a ValueError is sent back to the model, which then tries again."""
        changes = space.effective_changes(plan.stage, flatten(plan.changes))
        if plan.start not in starts:
            raise ValueError(f"start must be a trial that has a score: one of {starts}")
        if reason := space.why_forbidden(plan.stage, changes):
            raise ValueError(reason)
        if earlier := tried.get(space.fingerprint(plan.start, plan.stage, changes)):
            raise ValueError(f"trial {earlier} did just that; change something")
        return TrialProposal(
            plan.start, plan.stage, changes, diagnosis, plan.hypothesis.strip(), settings.model
        )

    choices = {
        key: {"default": space.value(key, {}), "allowed": values}
        for key, values in space.campaign.vary.items()
    }
    question = (
        f"The goal is {space.campaign.goal}.\nStages: {', '.join(space.stages)}.\n"
        f"Settings: {json.dumps(choices)}\nA diagnosis by rules: {diagnosis}. {evidence}.\n\n"
    ) + quoted({f"trial {trial.number}": _describe_trial(trial) for trial in past[-_MAX_TRIALS_SHOWN:]})
    model = ModelSettings(name=settings.model, base_url=settings.base_url, api_key_env=settings.api_key_env)
    async with StructuredChat(model, SamplingSettings(), budget=Budget(settings.tokens, ledger)) as chat:
        return to_proposal(await chat.ask(_Plan, _SYSTEM_PROMPT, question, check=to_proposal))


def _describe_trial(trial: PastTrial) -> str:
    text = f"{trial.hypothesis} {describe(trial.findings)}"
    if not trial.stage:
        return text
    return f"{trial.stage} from trial {trial.start}, with {json.dumps(trial.changes)}. {text}"
