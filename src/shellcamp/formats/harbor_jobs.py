"""Find Harbor's jobs at or below a folder, and account for every trial that they started."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shellcamp.formats.harbor_trials import Trial, parse_trial, read_object

MAX_DEPTH = 4
"""Enough for jobs that are filed by provider, model and benchmark, without searching a whole disk."""
_TRIAL_NAME = re.compile(r"(.+)__[A-Za-z0-9]{7}")
_TRIAL_FILES = ("result.json", "config.json", "trial.log")


@dataclass(frozen=True)
class Job:
    folder: Path
    trials: Sequence[Trial]
    unfinished: int = 0
    benchmark: str | None = None


def find_jobs(folder: Path) -> list[Job]:
    """A single trial's folder counts as a job."""
    if trial := _read_trial(folder, in_job=False):
        return [Job(folder, _name_lost_trials([trial]))]
    return list(_jobs_below(folder, MAX_DEPTH, set()))


def _jobs_below(folder: Path, depth: int, seen: set[Path]) -> Iterator[Job]:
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
        yield Job(folder, _name_lost_trials(trials), unfinished, _benchmark(folder))
    for child, trial in found.items():
        if depth and not trial and not is_job:
            yield from _jobs_below(child, depth - 1, seen)


def _read_trial(folder: Path, *, in_job: bool) -> Trial | None:
    result = read_object(folder / "result.json")
    if "n_total_trials" in result:
        return None
    if "trial_name" not in result and "task_name" not in result:
        config = read_object(folder / "config.json")
        traces = in_job or (not config and any(os.path.exists(folder / name) for name in _TRIAL_FILES))
        if "trial_name" not in config and not (traces and _TRIAL_NAME.fullmatch(folder.name)):
            return None
    return parse_trial(folder, result)


def _without_folders(folder: Path, summary: dict[str, Any], present: set[str]) -> list[Trial]:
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


def _name_lost_trials(trials: Sequence[Trial]) -> list[Trial]:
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


def _stem(trial: Trial) -> str:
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
