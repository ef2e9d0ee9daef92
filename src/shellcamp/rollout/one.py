"""One try of one agent at one task."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shellcamp.core.clock import limit
from shellcamp.core.errors import (
    InputError,
    LimitReached,
    ModelError,
    SandboxError,
    ServiceError,
    SetupError,
    VerifierError,
)
from shellcamp.core.protocols import Agent, Environment, EnvironmentFactory, Inspected
from shellcamp.core.records import Key, Rollout, Score, Task, latest_step
from shellcamp.environments import optional
from shellcamp.models.recorder import RecordingModel
from shellcamp.rollout.watched import Activity, watched

_KINDS = {
    InputError: "task",
    SandboxError: "sandbox",
    SetupError: "setup",
    ModelError: "model",
    ServiceError: "service",
    VerifierError: "verifier",
}


async def run_one(
    task: Task,
    key: Key,
    agent: Agent,
    model: RecordingModel,
    make: EnvironmentFactory,
    timeout: float | None,
    artifacts: Path | None = None,
) -> Rollout:
    """Never raises for a fault of this rollout: that is an error, with no reward."""
    outcome: dict[str, Any] = {"stop": "error", "submissions": []}
    activity = Activity()
    timings: dict[str, float] = {}
    clock = time.monotonic()

    def lap(phase: str) -> None:
        nonlocal clock
        timings[phase], clock = round(timings.get(phase, 0) + time.monotonic() - clock, 4), time.monotonic()

    def record() -> Rollout:
        calls, last_result = tuple(activity.calls), activity.last_result
        turns = tuple(model.turns)
        outcome["notes"] = (*outcome.get("notes", ()), *model.notes)
        return Rollout(key=key, turns=turns, calls=calls, last_result=last_result, timings=timings, **outcome)

    try:
        if task.refusal:
            raise InputError(task.refusal)
        environment = make(task)
        try:
            await environment.start()
            while True:
                lap("start")
                own = optional.agent_seconds(environment, task)
                seconds = min(filter(None, (timeout, own)), default=None)
                outcome["stop"] = await _act(
                    agent, watched(environment, model.turns, activity), model, seconds
                )
                model.check_not_failed()
                if outcome["stop"] == "submitted" and (turn := latest_step(model.turns)) is not None:
                    outcome["submissions"].append(turn)
                lap("agent")
                outcome["scores"] = scores = tuple(await environment.grade())
                lap("grade")
                if not await optional.next_step(environment):
                    break
            if isinstance(environment, Inspected):
                outcome |= {"tampering": tuple(environment.tampering), "notes": tuple(environment.notes)}
                if artifacts:
                    environment.save_artifacts(artifacts)
            outcome["warnings"] = tuple(environment.warnings)
        finally:
            await environment.close()
            lap("close")
        outcome["reward"] = reward_of(scores)
        return record()
    except Exception as error:
        kind = next((name for cls, name in _KINDS.items() if isinstance(error, cls)), "code")
        reason = f"{type(error).__name__}: {error}" if kind == "code" else str(error)
        outcome |= {"reward": None, "error": reason, "error_kind": kind}
        if kind == "code":  # What the user's code handed back may be the fault.
            outcome |= {"stop": "error", "scores": ()}
        return record()


async def _act(agent: Agent, environment: Environment, model: RecordingModel, seconds: float | None) -> str:
    try:
        async with limit(seconds) as deadline:
            return await agent.run(environment, model) or "submitted"
    except LimitReached as reached:
        return reached.stop
    except TimeoutError:
        if not deadline.expired():
            raise
        model.check_not_stalled()
        return "timeout"


def reward_of(scores: Sequence[Score]) -> float:
    chosen = [score for score in scores if score.name == "reward"] or scores
    if len(chosen) != 1:
        names = ", ".join(score.name for score in scores) or "none"
        raise InputError(
            f"the verifier gave several scores ({names}); set rollout.reward_key to the one to use"
        )
    if chosen[0].value is None:
        raise VerifierError(chosen[0].explanation or "the verifier gave no verdict")
    return chosen[0].value
