"""The tasks of a run: read or generated, and checked for overlap."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import digest_parts
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.records import Task
from shellcamp.core.settings import Recipe
from shellcamp.factory.curriculum.generate import FAMILIES, choose_families, generate_tasks
from shellcamp.rollout.runner import Runner
from shellcamp.tasks.discover import load_tasks


@dataclass(frozen=True)
class TaskSets:
    train: Sequence[Task]
    held_out: Sequence[Task]
    unseen: Sequence[Task]
    """From families that training never meets."""
    skipped: int
    """Training tasks that cannot run."""


def prepare_tasks(
    recipe: Recipe, runner: Runner, folder: Path, *, build: bool = True, progress: Progress = no_progress
) -> TaskSets:
    """Tasks are generated into `folder`, for each set that the recipe gives no path for."""
    sources = {"train": recipe.tasks.train, "held_out": recipe.tasks.held_out, "unseen": ""}
    if plan := recipe.tasks.generate:
        unseen = choose_families(plan.unseen)
        trained = [name for name in choose_families(plan.families) or FAMILIES if name not in unseen]
        if not trained:
            raise InputError("tasks.generate.unseen leaves no family to train on; shorten it")
        for name, families, split, count in (
            ("train", trained, "train", plan.train),
            ("held_out", trained, plan.split, plan.held_out),
            ("unseen", unseen, plan.split, plan.held_out),
        ):
            if families and not sources[name]:
                generate_tasks(folder / name, count=count, split=split, seed=recipe.seed, families=families)
                sources[name] = str(folder / name)
    for name in ("train", "held_out") if recipe.sft or recipe.rl else ("held_out",):
        if not sources[name]:
            raise InputError(f"the recipe has no {name} tasks; set tasks.{name}, or add [tasks.generate]")
    # Training builds its images as it goes, since a run may meet few of its tasks.
    train, held_out, novel = (
        runner.admit(load_tasks(path), build=build and name != "train", progress=progress) if path else []
        for name, path in sources.items()
    )
    usable = [task for task in train if not task.refusal]
    _refuse_overlap(usable, [*held_out, *novel])
    return TaskSets(usable, held_out, novel, len(train) - len(usable))


def _refuse_overlap(train: Sequence[Task], held_out: Sequence[Task]) -> None:
    """The same instruction on the same files is the same instance, whatever it is named."""
    by_instruction = defaultdict(list)
    for task in train:
        by_instruction[task.instruction].append(task)
    for task in held_out:
        for twin in by_instruction.get(task.instruction, ()):
            files = {digest_parts(each.path, ["environment"]) for each in (task, twin)}
            if twin.image == task.image and len(files) == 1:
                raise InputError(f"held-out task {task.path} is also training task {twin.path}; remove one")
