"""What one trial's result.json says, in any version of Harbor."""

import json
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat, ValidationError

from shellcamp.core.task import Record
from shellcamp.core.validation import explain

_STOPS = {
    "agenttimeouterror": "timeout",
    "contextlengthexceedederror": "context",
    "contextwindowexceedederror": "context",
    "outputlengthexceedederror": "max_tokens",
    "outputtokenexceedederror": "max_tokens",
}


class Trial(Record):
    folder: Path
    task: str = ""
    """Empty where the result is lost."""
    checksum: str = ""
    dataset: str = ""
    agent: str = ""
    started: str = ""
    reward: float | None = None
    stop: str = "error"
    error: str | None = None
    error_kind: str | None = None


class _Exception(Record):
    exception_type: str
    exception_message: str | None = None


class _Verdict(Record):
    rewards: dict[str, FiniteFloat | None] | None = None
    reward: FiniteFloat | None = None


class _Step(Record):
    exception_info: _Exception | None = None


class _Model(Record):
    name: str = ""


class _Agent(Record):
    name: str = ""
    model_info: _Model | None = None
    model_config = {"protected_namespaces": ()}


class _Result(_Step):
    task_name: str
    task_checksum: str | None = None
    source: str | None = None
    started_at: str | None = None
    agent_info: _Agent | None = None
    verifier_result: _Verdict | None = None
    step_results: list[_Step] | None = None
    reward_valid: bool = True
    """Newer versions also grade after a fault of the model's server, and then say so here."""


def read_object(path: Path) -> dict[str, Any]:
    """With its keys in lower case. Empty if the file is missing or damaged."""
    try:
        # A pipe would block the reader.
        data = path.read_bytes() if path.is_file() else b""
        content = json.loads(data, object_pairs_hook=lambda pairs: {k.lower(): v for k, v in pairs})
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def parse_trial(folder: Path, content: dict[str, Any]) -> Trial:
    """Never raises: a result that cannot be read is a trial with no verdict."""
    file = folder / "result.json"
    if not content:
        state = "damaged" if file.exists() else "missing"
        return Trial(folder=folder, error=f"{file}: {state}", error_kind=f"{state} result")
    try:
        result = _Result.model_validate(content)
    except ValidationError as error:
        return Trial(folder=folder, error=f"{file}: damaged ({explain(error)})", error_kind="damaged result")
    agent = result.agent_info or _Agent()
    return Trial(
        folder=folder,
        task=result.task_name,
        checksum=result.task_checksum or "",
        dataset=result.source or "",
        agent=f"{agent.name} {agent.model_info.name}" if agent.model_info else agent.name,
        started=result.started_at or "",
        **_outcome(result),
    )


def _outcome(result: _Result) -> dict[str, Any]:
    raised = [step.exception_info for step in (result, *(result.step_results or ())) if step.exception_info]
    # A limit that the agent reached is a stop. Anything else explains a missing verdict better.
    fault = min(raised, key=lambda each: each.exception_type.lower() in _STOPS, default=None)
    limit = next(filter(None, (_STOPS.get(each.exception_type.lower()) for each in raised)), None)
    verdict = result.verifier_result or _Verdict()
    rewards = verdict.rewards or {"reward": verdict.reward}
    reward = rewards.get("reward", next(iter(rewards.values())) if len(rewards) == 1 else None)
    if reward is not None and result.reward_valid:
        return {"reward": reward, "stop": limit or (fault.exception_type if fault else "finished")}
    if "reward" not in rewards and len(rewards) > 1:
        kind, text = "several rewards", f"none of {', '.join(rewards)} is named `reward`"
    elif fault:
        kind, text = fault.exception_type, (fault.exception_message or "").strip() or "no verdict"
    else:
        kind, text = "not graded", "Harbor recorded neither a valid reward nor an exception"
    return {"stop": limit or "error", "error": f"{kind}: {text}", "error_kind": kind}
