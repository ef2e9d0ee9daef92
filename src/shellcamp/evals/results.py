"""Read the outcomes in a folder, whether shellcamp or Harbor wrote it.

Harbor is an outside framework that runs agents on terminal tasks. It calls a rollout a trial, and an
evaluation a job. Either way the result is one `Row` for each rollout.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.task import Record
from shellcamp.formats.harbor_jobs import HarborJob, find_jobs
from shellcamp.store.documents import read_document
from shellcamp.store.index import Row, StoredRow
from shellcamp.store.lineage import TRAINING_STAGES
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, Manifest, TaskEntry, read_manifest

STAGES = ("base", *TRAINING_STAGES)
"""The stages after which a run evaluates its model, in order."""
FLOOR = "floor.json"


class Floor(Record):
    """The best constant answer of a set, and the score of an agent that always gives it."""

    answer: str
    score: float


@dataclass(frozen=True)
class Results:
    """The outcomes of one evaluation or of Harbor's jobs, from which reports and gates are computed."""

    folder: Path
    tasks: Mapping[str, TaskEntry]
    rows: Sequence[Row]
    unfinished: int
    """How many rollouts have yet to run."""
    label_reasons: tuple[str, ...]
    """Why the score cannot be quoted as a benchmark's own. With any such reason, it is labelled `proxy`."""
    benchmark: str | None = None
    harbor: bool = False
    """Whether Harbor ran the trials."""
    notes: tuple[str, ...] = ()
    floor: Floor | None = None
    attempts: int = 0
    """How many rollouts each task is to get, or 0 if that is not known."""
    jobs: Mapping[str, "Results"] = field(default_factory=dict)
    """The results of each Harbor job or agent by name, if the rows pool several. Otherwise it is empty."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings by dotted key. Of a Harbor job, only `agent.name` and `model.name` are known."""


def evaluated_stages(folder: Path) -> list[str]:
    """Return, in order, the stages whose evaluations have begun in a folder such as a run's `eval`."""
    return [stage for stage in STAGES if (folder / stage / MANIFEST).exists()]


def evaluation_folder(folder: Path) -> Path:
    """Return an evaluation's own folder, or that of the last stage that a run evaluated."""
    if read_manifest(folder).kind == "eval":
        return folder
    if not (stages := evaluated_stages(folder / "eval")):
        raise InputError(f"{folder}: nothing has been evaluated yet; start the run again to go on")
    return folder / "eval" / stages[-1]


def read_results(source: str | Path) -> Results:
    """Read an evaluation, a run's last evaluated stage, or Harbor's jobs at or below a folder."""
    folder = Path(source).expanduser()
    if folder.name in (MANIFEST, "result.json") and folder.is_file():
        folder = folder.parent
    if (folder / MANIFEST).exists():
        folder = evaluation_folder(folder)
        return own_results(folder, read_manifest(folder), RolloutStore(folder / "rollouts").rows())
    jobs = find_jobs(folder) if folder.is_dir() else []
    if not jobs:
        what = f"holds no {MANIFEST} and no Harbor job" if folder.is_dir() else "no such folder"
        raise InputError(f"{folder}: {what}; give a folder that `eval`, `run` or Harbor wrote")
    parts = {}
    for job in jobs:
        for agent, part in _by_agent(job).items():
            place = str(job.folder.relative_to(folder)) if len(jobs) > 1 else ""
            parts[f"{place} {agent}".strip()] = _read_job(part)
    return _pool(folder, parts) if len(parts) > 1 else parts.popitem()[1]


def own_results(folder: Path, manifest: Manifest, stored: Iterable[StoredRow]) -> Results:
    """Make the results of one of our evaluations. Rows beyond its tasks and attempts are ignored."""
    attempts = manifest.settings["eval.attempts"]
    rows = [row for row in stored if row.task in manifest.tasks and row.attempt < attempts]
    # The sorts are stable, so the rows end up by task and then by attempt.
    rows.sort(key=attrgetter("attempt"))
    rows.sort(key=attrgetter("task"))
    warnings = {warning for row in rows for warning in row.warnings}
    notes = {note for row in rows for note in row.notes}
    unfinished = len(manifest.tasks) * attempts - len(rows)
    reasons = [*manifest.label_reasons, *sorted(warnings)]
    if unfinished:
        reasons.append(f"{unfinished} rollouts have not run yet")
    elif not reasons and all(row.reward is None for row in rows):
        reasons.append("no rollout was scored")
    return Results(
        folder,
        manifest.tasks,
        rows,
        unfinished,
        tuple(reasons),
        manifest.benchmark,
        notes=tuple(sorted(notes)),
        attempts=attempts,
        settings=manifest.settings,
        floor=Floor(**read_document(folder / FLOOR)) if (folder / FLOOR).exists() else None,
    )


def is_training_stage(folder: Path) -> bool:
    """Tell whether a folder is that of a run's stage, such as `rl`, with rollouts of training tasks."""
    is_in_run = (folder.resolve().parent / MANIFEST).is_file()
    return is_in_run and folder.resolve().name in STAGES and not (folder / MANIFEST).exists()


def training_results(folder: Path) -> Results:
    """Read the rollouts that a run's stage made for training. They measure nothing, but show what fails."""
    manifest = read_manifest(folder.resolve().parent)
    rows = RolloutStore(folder / "rollouts").rows()
    if not rows:
        raise InputError(f"{folder}: holds no rollouts; give the run's folder for those of its evaluation")
    rows.sort(key=lambda row: (row.group or 0, row.task, row.attempt))
    tasks = {row.task: manifest.tasks.get(row.task) or TaskEntry(family=row.task, digest="") for row in rows}
    reasons = ("these are rollouts of training tasks",)
    return Results(folder, tasks, rows, 0, reasons, settings=manifest.settings)


def _by_agent(job: HarborJob) -> dict[str, HarborJob]:
    """Split a job by its agents and models, whose scores must not be mixed.

    A job with only one agent comes back whole, under the name "".
    """
    if len({trial.agent for trial in job.trials} - {""}) < 2:
        return {"": job}
    groups = defaultdict(list)
    for trial in sorted(job.trials, key=lambda trial: trial.agent):
        groups[trial.agent or "unknown agent"].append(trial)
    # The job does not say whose trials are still to run, so they go to the first.
    return {
        agent: replace(job, trials=trials, unfinished=0 if index else job.unfinished)
        for index, (agent, trials) in enumerate(groups.items())
    }


def _read_job(job: HarborJob) -> Results:
    """Make the results of one Harbor job. A task name that several datasets use becomes `dataset/task`."""
    distinct = {(trial.task, trial.dataset) for trial in job.trials if trial.dataset}
    datasets = Counter(task for task, _ in distinct)
    tasks: dict[str, TaskEntry] = {}
    rows = []
    for trial in sorted(job.trials, key=lambda trial: (not trial.started, trial.started, trial.folder)):
        name = f"{trial.dataset}/{trial.task}" if trial.dataset and datasets[trial.task] > 1 else trial.task
        metadata = {"dataset": trial.dataset} if trial.dataset else {}
        tasks.setdefault(name, TaskEntry(family=name, digest=trial.checksum, metadata=metadata))
        outcome = trial.model_dump(
            include={"reward", "stop", "error", "error_kind", "prompt_tokens", "reply_tokens"}
        )
        rows.append(Row(task=name, attempt=0, trial=trial.folder, verifier_reward=trial.reward, **outcome))
    reasons = ["Harbor ran the trials, so their tasks, images and limits were not checked"]
    if job.unfinished:
        reasons.append(f"{job.unfinished} trials have not run yet")
    agent, _, model = max((trial.agent for trial in job.trials), default="").partition(" ")
    return Results(
        job.folder,
        tasks,
        _numbered(rows),
        job.unfinished,
        tuple(reasons),
        job.benchmark,
        harbor=True,
        settings={"agent.name": agent, "model.name": model},
    )


def _pool(folder: Path, jobs: Mapping[str, Results]) -> Results:
    return Results(
        folder,
        tasks={name: entry for job in jobs.values() for name, entry in job.tasks.items()},
        rows=_numbered([row for job in jobs.values() for row in job.rows]),
        unfinished=sum(job.unfinished for job in jobs.values()),
        label_reasons=(f"the totals pool {len(jobs)} Harbor jobs or agents",),
        harbor=True,
        jobs=jobs,
    )


def _numbered(rows: Sequence[Row]) -> list[Row]:
    """Sort the rows by task, and number each task's attempts from 0."""
    attempts: Counter[str] = Counter()
    numbered = []
    for row in sorted(rows, key=lambda row: row.task):
        numbered.append(replace(row, attempt=attempts[row.task]))
        attempts[row.task] += 1
    return numbered
