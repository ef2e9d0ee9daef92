"""Read the outcomes in a folder, whether shellcamp or Harbor wrote it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.task import Record
from shellcamp.formats.harbor_jobs import HarborJob, find_jobs
from shellcamp.store.documents import read_document
from shellcamp.store.index import Row, StoredRow
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, Manifest, TaskEntry, read_manifest

STAGES = ("base", "sft", "distill", "rl")
FLOOR = "floor.json"


class Floor(Record):
    """The best constant answer of a set, and the score of an agent that always gives it."""

    answer: str
    score: float


@dataclass(frozen=True)
class Results:
    folder: Path
    tasks: Mapping[str, TaskEntry]
    rows: Sequence[Row]
    unfinished: int
    label_reasons: tuple[str, ...]
    benchmark: str | None = None
    harbor: bool = False
    notes: tuple[str, ...] = ()
    floor: Floor | None = None
    attempts: int = 0
    """How many rollouts each task is to get, or 0 if that is not known."""
    jobs: Mapping[str, "Results"] = field(default_factory=dict)
    """The parts, where the rows pool several jobs or several agents."""


def evaluated_stages(folder: Path) -> list[str]:
    return [stage for stage in STAGES if (folder / stage / MANIFEST).exists()]


def evaluation_folder(folder: Path) -> Path:
    """An evaluation's own folder, or that of the last stage that a run evaluated."""
    if read_manifest(folder).kind == "eval":
        return folder
    if not (stages := evaluated_stages(folder / "eval")):
        raise InputError(f"{folder}: nothing has been evaluated yet; start the run again to go on")
    return folder / "eval" / stages[-1]


def read_results(source: str | Path) -> Results:
    folder = Path(source).expanduser()
    if folder.name in (MANIFEST, "result.json") and folder.is_file():
        folder = folder.parent
    if (folder / MANIFEST).exists():
        folder = evaluation_folder(folder)
        return own_results(folder, read_manifest(folder), RolloutStore(folder / "rollouts").rows())
    if not (jobs := find_jobs(folder) if folder.is_dir() else []):
        what = f"holds no {MANIFEST} and no Harbor job" if folder.is_dir() else "no such folder"
        raise InputError(f"{folder}: {what}; give a folder that `eval`, `run` or Harbor wrote")
    parts = {}
    for job in jobs:
        for agent, part in _by_agent(job).items():
            place = str(job.folder.relative_to(folder)) if len(jobs) > 1 else ""
            parts[f"{place} {agent}".strip()] = _read_job(part)
    return _pool(folder, parts) if len(parts) > 1 else parts.popitem()[1]


def own_results(folder: Path, manifest: Manifest, stored: Iterable[StoredRow]) -> Results:
    attempts = manifest.settings["eval.attempts"]
    rows = [row for row in stored if row.task in manifest.tasks and row.attempt < attempts]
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
        floor=Floor(**read_document(folder / FLOOR)) if (folder / FLOOR).exists() else None,
    )


def _by_agent(job: HarborJob) -> dict[str, HarborJob]:
    """One job may run several agents and models, whose scores must not be mixed."""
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
    datasets = Counter(task for task, _ in {(each.task, each.dataset) for each in job.trials if each.dataset})
    tasks: dict[str, TaskEntry] = {}
    rows = []
    for trial in sorted(job.trials, key=lambda trial: (not trial.started, trial.started, trial.folder)):
        name = f"{trial.dataset}/{trial.task}" if trial.dataset and datasets[trial.task] > 1 else trial.task
        metadata = {"dataset": trial.dataset} if trial.dataset else {}
        tasks.setdefault(name, TaskEntry(family=name, digest=trial.checksum, metadata=metadata))
        outcome = trial.model_dump(include={"reward", "stop", "error", "error_kind"})
        rows.append(Row(task=name, attempt=0, trial=trial.folder, verifier_reward=trial.reward, **outcome))
    reasons = ["Harbor ran the trials, so their tasks, images and limits were not checked"]
    if job.unfinished:
        reasons.append(f"{job.unfinished} trials have not run yet")
    return Results(job.folder, tasks, _numbered(rows), job.unfinished, tuple(reasons), job.benchmark, True)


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
    attempts: Counter[str] = Counter()
    numbered = []
    for row in sorted(rows, key=lambda row: row.task):
        numbered.append(replace(row, attempt=attempts[row.task]))
        attempts[row.task] += 1
    return numbered
