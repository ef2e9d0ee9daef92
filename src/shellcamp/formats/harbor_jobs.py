"""Find Harbor's jobs at or below a folder, and account for every trial that they started."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


class HarborTrial(Record):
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


def parse_trial(folder: Path, content: dict[str, Any]) -> HarborTrial:
    """Never raises: a result that cannot be read is a trial with no verdict."""
    file = folder / "result.json"
    if not content:
        state = "damaged" if file.exists() else "missing"
        return HarborTrial(folder=folder, error=f"{file}: {state}", error_kind=f"{state} result")
    try:
        result = _Result.model_validate(content)
    except ValidationError as error:
        return HarborTrial(
            folder=folder, error=f"{file}: damaged ({explain(error)})", error_kind="damaged result"
        )
    agent = result.agent_info or _Agent()
    return HarborTrial(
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


MAX_DEPTH = 4
"""Enough for jobs that are filed by provider, model and benchmark, without searching a whole disk."""
_TRIAL_NAME = re.compile(r"(.+)__[A-Za-z0-9]{7}")
_TRIAL_FILES = ("result.json", "config.json", "trial.log")


@dataclass(frozen=True)
class HarborJob:
    folder: Path
    trials: Sequence[HarborTrial]
    unfinished: int = 0
    benchmark: str | None = None


def find_jobs(folder: Path) -> list[HarborJob]:
    """A single trial's folder counts as a job."""
    if trial := _read_trial(folder, in_job=False):
        return [HarborJob(folder, _name_lost_trials([trial]))]
    return list(_jobs_below(folder, MAX_DEPTH, set()))


def _jobs_below(folder: Path, depth: int, seen: set[Path]) -> Iterator[HarborJob]:
    if folder.resolve() in seen or not os.access(folder, os.R_OK | os.X_OK):
        return
    seen.add(folder.resolve())  # A link such as `latest` must not count a job twice.
    summary = read_object(folder / "result.json")
    is_job = "n_total_trials" in summary
    children = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    children.sort(key=lambda path: (path.is_symlink(), path))
    found = {child: _read_trial(child, in_job=is_job) for child in children}
    trials = [trial for trial in found.values() if trial]
    if trials or is_job:
        trials += _without_folders(folder, summary, {trial.folder.name.lower() for trial in trials})
        planned = summary.get("n_total_trials")
        unfinished = max(0, planned - len(trials)) if isinstance(planned, int) else 0
        yield HarborJob(folder, _name_lost_trials(trials), unfinished, _benchmark(folder))
    for child, trial in found.items():
        if depth and not trial and not is_job:
            yield from _jobs_below(child, depth - 1, seen)


def _read_trial(folder: Path, *, in_job: bool) -> HarborTrial | None:
    result = read_object(folder / "result.json")
    if "n_total_trials" in result:
        return None
    if "trial_name" not in result and "task_name" not in result:
        config = read_object(folder / "config.json")
        traces = in_job or (not config and any(os.path.exists(folder / name) for name in _TRIAL_FILES))
        if "trial_name" not in config and not (traces and _TRIAL_NAME.fullmatch(folder.name)):
            return None
    return parse_trial(folder, result)


def _without_folders(folder: Path, summary: dict[str, Any], present: set[str]) -> list[HarborTrial]:
    """The job's own result lists its trials by name, and in some versions holds them whole."""
    listed: dict[str, dict[str, Any]] = {}
    for stats in _values(_get(summary, "stats", "evals")):
        groups = [names for reward in _values(_get(stats, "reward_stats")) for names in _values(reward)]
        for names in (*groups, *_values(_get(stats, "exception_stats"))):
            listed |= {str(name): {} for name in _values(names)}
    for result in _values(summary.get("trial_results")):
        if name := _get(result, "trial_name"):
            listed[str(name)] = result
    return [parse_trial(folder / name, each) for name, each in listed.items() if name.lower() not in present]


def _name_lost_trials(trials: Sequence[HarborTrial]) -> list[HarborTrial]:
    """A trial without a result still belongs to a task, which its folder's name begins with."""
    by_stem = defaultdict(set)
    for trial in trials:
        if trial.task:
            by_stem[_stem(trial)].add(trial.task)
    named = []
    for trial in trials:
        if not trial.task:
            # Harbor cuts long names short in a folder's name, so several tasks may share a stem.
            tasks, task = by_stem[_stem(trial)], _get(read_object(trial.folder / "config.json"), "task")
            own = str(_get(task, "name") or Path(str(_get(task, "path") or _stem(trial))).name)
            same = [name for name in sorted(tasks) if own in (name, name.rpartition("/")[2])]
            cut = len(own) > 32
            name = same[0] if same else min(tasks) if len(tasks) == 1 and not cut else own
            trial = trial.model_copy(update={"task": name})
        named.append(trial)
    return named


def _stem(trial: HarborTrial) -> str:
    return trial.folder.name.rpartition("__")[0] or trial.folder.name


def _benchmark(folder: Path) -> str | None:
    names = [
        "@".join(str(part) for part in (each["name"], each.get("version") or each.get("ref")) if part)
        for each in _values(read_object(folder / "config.json").get("datasets"))
        if _get(each, "name")
    ]
    return ", ".join(names) or None


def _get(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _values(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
