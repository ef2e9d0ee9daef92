"""The manifest of an evaluation or a run: its settings and tasks, and the changes that it may resume with."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.task import Record, Task
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.section import Milestone
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.store.folder import ChangedSetting, ResumableFolder

MANIFEST = "run.json"
GENERATED_TASKS = "generated"
"""The folder in a run that holds the sets of tasks that the run generated."""
_IMAGES = "sandbox.images."


class TaskEntry(Record):
    """What a manifest keeps of one task."""

    family: str
    digest: str
    metadata: dict[str, Any] = {}
    images: tuple[str, ...] = ()
    instruction_digest: str = ""
    """A digest of the instruction, by which a task that was renamed or repackaged is found again."""
    kind: str = "terminal"


def task_entry(task: Task) -> TaskEntry:
    """Make a task's entry for a manifest."""
    words = " ".join(task.instruction.lower().split()).encode(errors="replace")
    return TaskEntry(
        family=task.family,
        digest=task.digest,
        metadata=task.metadata,
        images=task.images,
        kind=task.kind,
        instruction_digest=hashlib.sha256(words).hexdigest()[:16] if words else "",
    )


def task_entries(tasks: Sequence[Task]) -> dict[str, TaskEntry]:
    """Return the manifest's entry for each task, by its name."""
    return {task.name: task_entry(task) for task in tasks}


class RecordedChange(Record):
    """One change with which a folder was resumed."""

    at: str
    key: str
    before: Any
    after: Any


class Manifest(Record):
    """The content of `run.json`."""

    kind: Literal["eval", "run"]
    """The command that wrote the folder."""
    settings: dict[str, Any]
    """The settings by dotted key, such as `{"rl.steps": 30}`."""
    tasks: dict[str, TaskEntry] = {}
    task_source: str = ""
    """Where `eval` read the tasks from: an absolute path, a benchmark or a server, for `regrade`."""
    sets: tuple[str, ...] = ("held_out",)
    """The names of a run's held-out sets, in order."""
    left_out: dict[str, int] = {}
    """How many tasks a run kept from training, by the reason."""
    benchmark: str | None = None
    scaffold: str = ""
    """A hash of the source files that define the agents' classes."""
    scaffold_is_own: bool = False
    """Whether those files are all the user's, so that an upgrade of shellcamp does not change the hash."""
    sources: dict[str, str] = {}
    """For each setting that names the user's own code, a digest of that code."""
    label_reasons: tuple[str, ...] = ()
    """Why the score is labelled "proxy" and not "benchmark", as far as is known before any rollout runs."""
    changes: tuple[RecordedChange, ...] = ()
    version: str = version("shellcamp")


def held_out_folders(run: Path, names: Sequence[str]) -> dict[str, Path]:
    """Return the folder that holds each set's evaluations. The first set's is `eval`."""
    return {name: run / (f"eval-{name}" if place else "eval") for place, name in enumerate(names)}


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest of a folder that `eval` or `run` wrote."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder}: holds no {MANIFEST}; give a folder that `eval` or `run` wrote")
    try:
        return Manifest.model_validate(read_document(folder / MANIFEST))
    except ValidationError as error:
        raise Corrupt(f"{folder / MANIFEST}: damaged; restore it, or use another folder") from error


@dataclass(frozen=True)
class StoredResults:
    """What a folder already holds, as far as that limits what may change."""

    milestones: Collection[Milestone] = tuple(Milestone)
    """The points that the run has passed, such as the start of RL. Each freezes the settings behind it."""
    tasks: Collection[str] = ()
    """The names of the tasks that its results depend on."""
    is_unused: Callable[[str], bool] = lambda key: False
    """Tells whether nothing in the recipe reads a key, so that no result can depend on it."""

    def depend_on(self, key: str) -> bool:
        """Tell whether a change to this setting would mix results."""
        return find_setting(key).is_fixed(self.milestones) and not self.is_unused(key)


def begin(path: Path, manifest: Manifest, results: StoredResults = StoredResults()) -> None:
    """Write the manifest into a new folder, or into one that is resumed.

    On resuming, `results` says what the folder already holds. A change of a setting, a task or the user's
    code raises InputError if those results depend on it. Any other change is recorded in the manifest.
    """
    folder = ResumableFolder(path, MANIFEST)
    changes: list[RecordedChange] = []
    if folder.has_begun():
        old = read_manifest(path)
        if old.kind != manifest.kind:
            raise InputError(f"{path}: was written by `{old.kind}`; pick another --out")

        def is_fixed(key: str) -> bool:
            return results.depend_on(key) and not _is_harmless_substitute(key, old, results.tasks)

        allowed = [
            *folder.check_settings(old.settings, manifest.settings, is_fixed),
            *_check_code(folder, old, manifest, results),
            *_check_tasks(folder, old.tasks, manifest.tasks, results),
        ]
        now = datetime.now(UTC).isoformat(timespec="seconds")
        changes = [*old.changes, *(RecordedChange(at=now, **change._asdict()) for change in allowed)]
    write_document(path / MANIFEST, manifest.model_copy(update={"changes": tuple(changes)}).model_dump())


def _is_harmless_substitute(key: str, old: Manifest, settled: Collection[str]) -> bool:
    """Tell whether `key` is a new entry of `sandbox.images` that cannot affect the stored results.

    Such an entry replaces an image. It is harmless if none of the `settled` tasks, which are those with
    results, ran on that image.
    """
    if not key.startswith(_IMAGES) or key in old.settings or f"{_IMAGES}*" in old.settings:
        return False
    used = {image for name in old.tasks.keys() & settled for image in old.tasks[name].images}
    originals = {image for image in used if _IMAGES + image not in old.settings}
    replaced = key.removeprefix(_IMAGES)
    return not originals if replaced == "*" else replaced not in originals


def _check_code(
    folder: ResumableFolder, old: Manifest, new: Manifest, results: StoredResults
) -> Iterator[ChangedSetting]:
    """Refuse an edit to the user's own code that results depend on, and yield the other changes of code."""
    edits = {key: (old.sources.get(key, digest), digest) for key, digest in new.sources.items()}
    if not old.sources and new.scaffold_is_own and old.scaffold:
        # A folder of format 1 may lack `sources`, and then has only a hash of the agent's own file.
        edits["agent.name"] = old.scaffold, new.scaffold
    for key, (before, after) in edits.items():
        if before == after:
            continue
        if results.depend_on(key):
            raise folder.would_mix(
                f"the code of {key} = {new.settings[key]!r} was edited since results were stored"
            )
        yield ChangedSetting(f"code of {key}", before, after)
    if old.scaffold != new.scaffold:
        yield ChangedSetting("scaffold", old.scaffold, new.scaffold)


def _check_tasks(
    folder: ResumableFolder,
    old: Mapping[str, TaskEntry],
    new: Mapping[str, TaskEntry],
    results: StoredResults,
) -> Iterator[ChangedSetting]:
    """Refuse a change to a task that results depend on, and yield the changes to the other tasks."""
    for name in sorted(old.keys() | new.keys()):
        before = old[name].digest if name in old else None
        after = new[name].digest if name in new else None
        if before == after:
            continue
        if name in results.tasks:
            if not after:
                change = "has gone, or can run here no more,"
            elif before:
                change = "has changed"
            else:
                change = "is new, or can run here only now,"
            raise folder.would_mix(f"task {name!r} {change} since results were stored")
        yield ChangedSetting(f"task {name}", before, after)
