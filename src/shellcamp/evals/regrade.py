"""The command `regrade`: replay an evaluation in fresh sandboxes, and grade it with today's verifiers.

The result is an ordinary evaluation in a folder of its own, and the original is left as it is. `replay.py`
plays the rollouts.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.evals.replay import ReplayRunner, first_difference, is_replayable
from shellcamp.evals.report import Report
from shellcamp.evals.results import evaluation_folder
from shellcamp.evals.rollouts import roll_out_and_report
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.loading import read_recipe
from shellcamp.recipe.section import Flag
from shellcamp.recipe.tasks import Selection
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import GENERATED_TASKS, MANIFEST, Manifest, held_out_folders, read_manifest
from shellcamp.tasks.discover import load_set
from shellcamp.tasks.selection import choose

_CHANGEABLE = ("sandbox.", "rollout.", "tasks.openenv.")
"""The keys that the user may set. The others decided what the agent did."""
_RESTORED = ("seed", "agent.", "sampling.", "eval.attempts", *_CHANGEABLE)
_COMPACTION = ("compact", "compact_after")
_REPLAYED = "the replies were replayed from another evaluation"


class ReplayDifference(Record):
    """A rollout whose replay went differently or got another reward."""

    task: str
    attempt: int
    before: float | None
    """The original's reward."""
    after: float | None
    where: str
    """The first difference, in words."""
    diverged: bool
    """Whether the agent met something else in the replay, so that the new reward is less certain."""


class RegradeReport(Report):
    """The report on a replay, and how it differs from the original."""

    original: Path
    replayed: int
    not_replayed: int
    """How many rollouts an error had cut short. They keep that error."""
    changed: int
    """How many rollouts got another reward."""
    differences: tuple[ReplayDifference, ...]
    """Those rollouts, followed by the ones that went differently and kept their reward."""


def regrade_folder(
    run: Path,
    out: Path,
    tasks: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
    selection: Selection | None = None,
) -> RegradeReport:
    """Replay the evaluation in `run`, or a run's last evaluated stage, into `out`. Called again, it resumes.

    `tasks` is where the tasks are now, by default where they were. `overrides` has keys of `[sandbox]` and
    `[rollout]`, which otherwise are as they were too. A `selection` chooses among the tasks.
    """
    folder = evaluation_folder(run.expanduser()).resolve()
    out = out.expanduser()
    if out.resolve().is_relative_to(folder):
        raise InputError(f"--out {out}: lies in the evaluation that is replayed; give a new folder")
    manifest = read_manifest(folder)
    originals = RolloutStore(folder / "rollouts")
    if not originals.rows():
        raise InputError(f"{folder}: holds no rollouts to replay; finish the evaluation first")
    recipe = _recipe_of(manifest, overrides or {})
    source, chosen = _find_tasks(folder, manifest, recipe, tasks)
    if selection:
        chosen = choose(chosen, selection, folder)
    identity = {key: value for key, value in manifest.settings.items() if key.startswith("model.")}
    with closing(ReplayRunner(recipe, originals)) as runner:
        admitted = runner.admit(chosen, progress=progress)
        report = asyncio.run(
            roll_out_and_report(
                admitted,
                runner,
                nullcontext(),
                identity | {"replay_of": str(folder)},
                out,
                progress,
                "regrade",
                contamination=[_REPLAYED, *manifest.label_reasons],
                task_source=source,
            )
        )
    return _with_differences(report, folder, manifest)


def _recipe_of(manifest: Manifest, overrides: Mapping[str, Any]) -> Recipe:
    """Rebuild the part of an evaluation's recipe that a replay needs, which leaves out the model."""
    for key in overrides:
        if not key.startswith(_CHANGEABLE):
            raise InputError(f"{key}: a replay cannot change it; set only keys of [sandbox] and [rollout]")
    restored = {}
    for key, value in manifest.settings.items():
        setting = find_setting(key)
        is_lost = setting.is_unknown or setting.has(Flag.SECRET)  # Of a secret, only a digest is stored.
        if not key.startswith(_RESTORED) or is_lost or key.rpartition(".")[2] in _COMPACTION:
            continue
        if setting.has(Flag.FILES):
            value = [name.rpartition("@")[0] for name in value]
        restored[key] = value
    if "sandbox.images.*" in overrides:  # A stored entry for one image would otherwise win over it.
        restored = {key: value for key, value in restored.items() if not key.startswith("sandbox.images.")}
    return read_recipe(None, restored | dict(overrides))


def _find_tasks(
    folder: Path, manifest: Manifest, recipe: Recipe, given: str | None
) -> tuple[str, list[Task]]:
    """Read today's version of an evaluation's tasks, and return them with the place where they were found."""
    problem = "it does not record where its tasks are"
    for source in [given] if given else _task_sources(folder, manifest):
        try:
            found = {task.name: task for task in load_set(source, recipe.tasks.openenv)}
        except InputError:
            if given:
                raise
            problem = f"its tasks are no longer in {source}"
            continue
        missing = [name for name in manifest.tasks if name not in found]
        if not missing:
            return source, [found[name] for name in manifest.tasks]
        problem = f"{source} lacks {len(missing)} of its tasks, such as {missing[0]!r}"
    raise InputError(f"{folder}: {problem}; give --tasks the tasks that it ran")


def _task_sources(folder: Path, manifest: Manifest) -> Iterator[str]:
    """Yield the places where an evaluation's tasks may be. That of a run's stage asks the run."""
    if manifest.task_source:
        yield manifest.task_source
    run = folder.parent.parent
    if not (run / MANIFEST).is_file():
        return
    whole = read_manifest(run)
    names = {parent: name for name, parent in held_out_folders(run, whole.sets).items()}
    name = names.get(folder.parent, folder.parent.name)
    for key in (f"eval.sets.{name}.path", f"tasks.{name}"):
        if whole.settings.get(key):
            yield whole.settings[key]
            return
    if whole.settings.get("tasks.held_out_share"):
        yield whole.settings["tasks.train"]
    else:
        yield str(run / GENERATED_TASKS / name)


def _with_differences(report: Report, folder: Path, manifest: Manifest) -> RegradeReport:
    """Compare each rollout of a replay with its original in `folder`, whose manifest is `manifest`."""
    originals = RolloutStore(folder / "rollouts")
    tasks_now = read_manifest(report.path).tasks
    differences = []
    replayed = not_replayed = 0
    for replay in RolloutStore(report.path / "rollouts"):
        key = replay.key
        original = originals.get(key)
        if original is None or key.task not in manifest.tasks:
            continue
        if replay == original and not is_replayable(original):
            not_replayed += 1
            continue
        replayed += 1
        where = first_difference(original, replay)
        if where or replay.reward != original.reward:
            is_edited = tasks_now[key.task].digest != manifest.tasks[key.task].digest
            grading = "the task was edited" if is_edited else "the task is unchanged, so its grading may vary"
            differences.append(
                ReplayDifference(
                    task=key.task,
                    attempt=key.attempt,
                    before=original.reward,
                    after=replay.reward,
                    where=where or f"the outputs were the same, and {grading}",
                    diverged=where is not None,
                )
            )
    differences.sort(key=lambda difference: difference.before == difference.after)
    return RegradeReport(
        **dict(report),
        original=folder,
        replayed=replayed,
        not_replayed=not_replayed,
        changed=sum(difference.before != difference.after for difference in differences),
        differences=tuple(differences),
    )
