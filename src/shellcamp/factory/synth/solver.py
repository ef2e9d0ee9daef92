"""Measure how often a model, the solver, passes a draft of a tool task.

The rate must lie within a band, which is the lowest and the highest rate that the task's tier allows. If it
does not, the model that wrote the draft is told why.
"""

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
from shellcamp.factory.synth.methods import Band, format_band
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.structured_chat import StructuredChat
from shellcamp.rollout.runner import Runner
from shellcamp.store.rollouts import RolloutStore

_SHOWN_CHARACTERS = 4000


@dataclass(frozen=True)
class Solver:
    """The model whose pass rate measures how hard a draft is, with the runner of its attempts."""

    runner: Runner
    model: StructuredChat
    attempts: int

    async def scored_rollouts(self, task: Task, folder: Path) -> list[Rollout]:
        """Run the attempts that `folder` does not hold yet, and return all those that got a reward.

        If most ended in errors, no pass rate can be measured. This then raises the model server's error if
        there was one, and otherwise Blocked. It raises BudgetSpent whenever an attempt ran out of the budget
        of tokens.
        """
        store = RolloutStore(folder)
        responders = [ErrorKeepingResponder(self.model) for _ in range(self.attempts)]
        rollouts = await gather(
            self.runner.run(task, Key(task=task.name, attempt=attempt), responder, store)
            for attempt, responder in enumerate(responders)
        )
        scored = [rollout for rollout in rollouts if rollout.reward is not None]
        unscored = [rollout for rollout in rollouts if rollout.reward is None]
        unmeasured = len(unscored) > len(scored)
        for responder, rollout in zip(responders, rollouts, strict=True):
            error = responder.error if rollout.reward is None else None
            if isinstance(error, BudgetSpent) or (unmeasured and isinstance(error, ModelError)):
                raise error
        if unmeasured:
            why = unscored[0].error
            raise Blocked(f"{len(unscored)} of the solver's {self.attempts} attempts got no verdict: {why}")
        return scored


def out_of_band(scored: Sequence[Rollout], band: Band) -> str:
    """Tell the task's writer why the pass rate will not do, with one attempt that shows it.

    The text is empty if the rate lies within the band.
    """
    passed = [rollout for rollout in scored if rollout.passed]
    failed = [rollout for rollout in scored if not rollout.passed]
    rate = len(passed) / len(scored)
    low, high = band
    if low <= rate <= high:
        return ""
    counts = f"the solver passed {len(passed)} of {len(scored)} attempts, and should pass {format_band(band)}"
    if rate > high:
        return f"too easy: {counts}\nOne that passed:\n{_transcript(passed[0])}"
    return f"too hard: {counts}\nOne that failed:\n{_transcript(failed[0])}"


def _transcript(rollout: Rollout) -> str:
    """Return the solver's calls, one to a line, and the text of each reply that made none."""
    lines = []
    for turn in rollout.turns:
        calls = [f"{call.name}({json.dumps(call.arguments)})" for call in turn.reply.tool_calls]
        lines += calls or [turn.reply.content]
    return head_and_tail("\n".join(lines), _SHOWN_CHARACTERS)
