"""Measure a draft's pass rate, and tell its writer what to make of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.concurrency import gather
from shellcamp.core.errors import ModelError
from shellcamp.core.records import Key, Rollout
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.factory.audit.records import Blocked
from shellcamp.factory.audit.terminal.review import ErrorKeepingResponder
from shellcamp.factory.synth.tool_drafts import percent
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.structured_chat import StructuredChat
from shellcamp.rollout.runner import Runner
from shellcamp.store.rollouts import RolloutStore

_SHOWN_CHARACTERS = 4000


@dataclass(frozen=True)
class Solver:
    runner: Runner
    model: StructuredChat
    attempts: int

    async def scored(self, task: Task, folder: Path) -> list[Rollout]:
        """The attempts that got a verdict. Those that `folder` has are not run again."""
        store, models = (
            RolloutStore(folder),
            [ErrorKeepingResponder(self.model) for _ in range(self.attempts)],
        )
        rollouts = await gather(
            self.runner.run(task, Key(task=task.name, attempt=n), model, store)
            for n, model in enumerate(models)
        )
        failed = [model.error for model, each in zip(models, rollouts, strict=True) if each.reward is None]
        scored = [each for each in rollouts if each.reward is not None]
        unmeasured = len(failed) > len(scored)  # As in `tasks calibrate`.
        for error in failed:
            if isinstance(error, BudgetSpent) or (unmeasured and isinstance(error, ModelError)):
                raise error
        if unmeasured:
            why = next(each.error for each in rollouts if each.reward is None)
            raise Blocked(f"{len(failed)} of the solver's {self.attempts} attempts got no verdict: {why}")
        return scored


def out_of_band(scored: Sequence[Rollout], band: tuple[float, float]) -> str:
    """Why the rate will not do, with one attempt that shows it. Empty if it lies in the band."""
    passed = sum(each.passed for each in scored)
    if band[0] <= (rate := passed / len(scored)) <= band[1]:
        return ""
    easy = rate > band[1]
    typical = next(each for each in scored if each.passed == easy)
    lines = []
    for reply in (turn.reply for turn in typical.turns):
        calls = [f"{call.name}({json.dumps(call.arguments)})" for call in reply.tool_calls]
        lines += calls or [reply.content]
    return (
        f"too {'easy' if easy else 'hard'}: the solver passed {passed} of {len(scored)} attempts, "
        f"and should pass {percent(band)}\nOne that {'passed' if easy else 'failed'}:\n"
    ) + head_and_tail("\n".join(lines), _SHOWN_CHARACTERS)
