"""Read the results of any version of Harbor, a framework for running agents on tasks.

In Harbor's terms, a job is a folder of trials, and a trial is one attempt at a task, with a result.json.
Every trial that a job started is accounted for: one whose result is missing or damaged has an error and no
reward.
"""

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

MAX_DEPTH = 4
"""How many levels of folders are searched for jobs.

That is enough for jobs filed by provider, model and benchmark, and avoids searching a whole disk.
"""
_TRIAL_NAME = re.compile(r"(.+)__[A-Za-z0-9]{7}")
"""The name of a trial's folder: a stem from the task's name, and a random suffix."""
_MAX_STEM_CHARACTERS = 32
_TRIAL_FILES = ("result.json", "config.json", "trial.log")
_STOPS = {
    "agenttimeouterror": "timeout",
    "contextlengthexceedederror": "context",
    "contextwindowexceedederror": "context",
    "outputlengthexceedederror": "max_tokens",
    "outputtokenexceedederror": "max_tokens",
}
"""Harbor's exceptions that only mean that the agent reached a limit, each with shellcamp's stop reason."""


class HarborTrial(Record):
    """The outcome of one trial. As with a rollout, it has either a reward or an error."""

    folder: Path
    task: str = ""
    """The task's name. `parse_trial` leaves it empty where the result is lost."""
    checksum: str = ""
    """Harbor's hash of the task, which is not shellcamp's digest."""
    dataset: str = ""
    agent: str = ""
    """The agent's name, followed by that of its model."""
    started: str = ""
    reward: float | None = None
    stop: str = "error"
    error: str | None = None
    error_kind: str | None = None
    prompt_tokens: int | None = None
    reply_tokens: int | None = None


@dataclass(frozen=True)
class HarborJob:
    """The trials that one run of Harbor started."""

    folder: Path
    trials: Sequence[HarborTrial]
    unfinished: int = 0
    """How many more trials the job had planned."""
    benchmark: str | None = None
    """The data sets that the job's config names, as `name@version`."""


# One trial. These classes hold what is read of its result.json.


class _ExceptionInfo(Record):
    exception_type: str
    exception_message: str | None = None


class _VerifierRewards(Record):
    rewards: dict[str, FiniteFloat | None] | None = None
    reward: FiniteFloat | None = None


class _StepResult(Record):
    exception_info: _ExceptionInfo | None = None


class _ModelInfo(Record):
    name: str = ""


class _AgentInfo(Record):
    name: str = ""
    model_info: _ModelInfo | None = None
    model_config = {"protected_namespaces": ()}


class _TrialResult(_StepResult):
    task_name: str
    task_checksum: str | None = None
    source: str | None = None
    started_at: str | None = None
    agent_info: _AgentInfo | None = None
    verifier_result: _VerifierRewards | None = None
    step_results: list[_StepResult] | None = None
    reward_valid: bool = True
    """Newer versions also grade after a fault of the model's server, and then say so here."""


def read_object(path: Path) -> dict[str, Any]:
    """Read a JSON object, with all keys in lower case. A missing or damaged file gives an empty one."""
    try:
        data = path.read_bytes() if path.is_file() else b""  # Reading a pipe would block.
        content = json.loads(
            data, object_pairs_hook=lambda pairs: {key.lower(): value for key, value in pairs}
        )
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def parse_trial(folder: Path, content: dict[str, Any]) -> HarborTrial:
    """Make a trial of the content of its result.json. One that cannot be read has no verdict."""
    file = folder / "result.json"
    if not content:
        state = "damaged" if file.exists() else "missing"
        return HarborTrial(folder=folder, error=f"{file}: {state}", error_kind=f"{state} result")
    try:
        result = _TrialResult.model_validate(content)
    except ValidationError as error:
        return HarborTrial(
            folder=folder, error=f"{file}: damaged ({explain(error)})", error_kind="damaged result"
        )
    agent = result.agent_info or _AgentInfo()
    return HarborTrial(
        folder=folder,
        task=result.task_name,
        checksum=result.task_checksum or "",
        dataset=result.source or "",
        agent=f"{agent.name} {agent.model_info.name}" if agent.model_info else agent.name,
        started=result.started_at or "",
        prompt_tokens=_tokens(content, "n_input_tokens"),
        reply_tokens=_tokens(content, "n_output_tokens"),
        **_outcome(result),
    )


def _tokens(content: dict[str, Any], key: str) -> int | None:
    """Return one of the agent's counts of tokens, for the whole trial or else summed over its steps."""
    whole, *steps = (
        _get(part, "agent_result", key) for part in (content, *_values(content.get("step_results")))
    )
    return sum(count for count in ([whole] if whole else steps) if isinstance(count, int)) or None


def _outcome(result: _TrialResult) -> dict[str, Any]:
    """Return a trial's `stop`, with either its `reward` or its `error` and `error_kind`."""
    raised = [step.exception_info for step in (result, *(result.step_results or ())) if step.exception_info]
    limits = [info for info in raised if info.exception_type.lower() in _STOPS]
    others = [info for info in raised if info not in limits]
    # Reaching a limit gives the stop reason. If the reward is missing, any other exception is the likelier
    # cause, so that one is reported.
    limit = _STOPS[limits[0].exception_type.lower()] if limits else None
    fault = (others or limits)[0] if raised else None

    verdict = result.verifier_result or _VerifierRewards()
    rewards = verdict.rewards or {"reward": verdict.reward}
    if len(rewards) == 1:
        (reward,) = rewards.values()
    else:
        reward = rewards.get("reward")
    if reward is not None and result.reward_valid:
        return {"reward": reward, "stop": limit or (fault.exception_type if fault else "finished")}

    if "reward" not in rewards and len(rewards) > 1:
        kind, text = "several rewards", f"none of {', '.join(rewards)} is named `reward`"
    elif fault:
        kind, text = fault.exception_type, (fault.exception_message or "").strip() or "no verdict"
    else:
        kind, text = "not graded", "Harbor recorded neither a valid reward nor an exception"
    return {"stop": limit or "error", "error": f"{kind}: {text}", "error_kind": kind}


# Whole jobs.


def find_jobs(folder: Path) -> list[HarborJob]:
    """Return the jobs at or below a folder. A single trial's folder counts as a job."""
    if trial := _read_trial(folder, in_job=False):
        return [HarborJob(folder, _name_lost_trials([trial]))]
    return list(_jobs_below(folder, MAX_DEPTH, set()))


def _jobs_below(folder: Path, depth: int, seen: set[Path]) -> Iterator[HarborJob]:
    """Yield the folder as a job if it holds trials or a job's result, and search `depth` levels below it."""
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
        trials += _trials_without_folders(folder, summary, {trial.folder.name.lower() for trial in trials})
        planned = summary.get("n_total_trials")
        unfinished = max(0, planned - len(trials)) if isinstance(planned, int) else 0
        yield HarborJob(folder, _name_lost_trials(trials), unfinished, _benchmark(folder))
    for child, trial in found.items():
        if depth and not trial and not is_job:
            yield from _jobs_below(child, depth - 1, seen)


def _read_trial(folder: Path, *, in_job: bool) -> HarborTrial | None:
    """Read a folder as a trial, or return None if nothing shows that it is one."""
    result = read_object(folder / "result.json")
    if "n_total_trials" in result:
        return None
    if "trial_name" not in result and "task_name" not in result:
        config = read_object(folder / "config.json")
        has_traces = in_job or (not config and any(os.path.exists(folder / name) for name in _TRIAL_FILES))
        if "trial_name" not in config and not (has_traces and _TRIAL_NAME.fullmatch(folder.name)):
            return None
    return parse_trial(folder, result)


def _trials_without_folders(folder: Path, summary: dict[str, Any], present: set[str]) -> list[HarborTrial]:
    """Return the trials that a job's own result lists, and whose names are not among those `present`.

    That result lists them by name, and in some versions also holds them whole.
    """
    listed: dict[str, dict[str, Any]] = {}
    for stats in _values(_get(summary, "stats", "evals")):
        groups = []
        for reward in _values(_get(stats, "reward_stats")):
            groups += _values(reward)
        groups += _values(_get(stats, "exception_stats"))
        for names in groups:
            listed |= {str(name): {} for name in _values(names)}
    for result in _values(summary.get("trial_results")):
        if name := _get(result, "trial_name"):
            listed[str(name)] = result
    return [
        parse_trial(folder / name, result) for name, result in listed.items() if name.lower() not in present
    ]


def _name_lost_trials(trials: Sequence[HarborTrial]) -> list[HarborTrial]:
    """Fill in the task of each trial that has no result, so that its error counts against that task."""
    tasks_by_stem = defaultdict(set)
    for trial in trials:
        if trial.task:
            tasks_by_stem[_stem(trial)].add(trial.task)
    named = []
    for trial in trials:
        if not trial.task:
            trial = trial.model_copy(update={"task": _guess_task(trial, tasks_by_stem[_stem(trial)])})
        named.append(trial)
    return named


def _guess_task(trial: HarborTrial, candidates: set[str]) -> str:
    """Name the task of a trial without a result. `candidates` are the tasks of trials with the same stem.

    Harbor cuts long names short in a folder's name, so several tasks may share a stem.
    """
    task = _get(read_object(trial.folder / "config.json"), "task")
    own_name = str(_get(task, "name") or Path(str(_get(task, "path") or _stem(trial))).name)
    for name in sorted(candidates):
        if own_name in (name, name.rpartition("/")[2]):
            return name
    if len(candidates) == 1 and len(own_name) <= _MAX_STEM_CHARACTERS:
        (name,) = candidates
        return name
    return own_name


def _stem(trial: HarborTrial) -> str:
    """Return the name of a trial's folder without its random suffix."""
    return trial.folder.name.rpartition("__")[0] or trial.folder.name


def _benchmark(folder: Path) -> str | None:
    """Name the data sets in a job's config, or return None if it has none."""
    names = []
    for dataset in _values(read_object(folder / "config.json").get("datasets")):
        if name := _get(dataset, "name"):
            version = dataset.get("version") or dataset.get("ref")
            names.append(f"{name}@{version}" if version else str(name))
    return ", ".join(names) or None


def _get(value: Any, *keys: str) -> Any:
    """Follow keys into JSON data of any shape. Return None where they lead nowhere."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _values(value: Any) -> list[Any]:
    """Return the values of a JSON object or the items of a list. Anything else has none."""
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
