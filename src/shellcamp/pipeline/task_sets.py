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
from shellcamp.train.order import WeightedSet, interleave


@dataclass(frozen=True)
class TaskSets:
    mix: Sequence[WeightedSet]
    dev: Sequence[Task]
    """For choosing among RL's checkpoints."""
    held_out: Sequence[Task]
    unseen: Sequence[Task]
    """From families that training never meets."""
    skipped: int
    """Training tasks that cannot run."""

    @property
    def train(self) -> list[Task]:
        return [task for each in self.mix for task in each.tasks]


def prepare_tasks(
    recipe: Recipe, runner: Runner, folder: Path, *, build: bool = True, progress: Progress = no_progress
) -> TaskSets:
    """Tasks are generated into `folder`, for each set that the recipe gives no path for."""

    def admitted(source: str, build: bool, prefix: str = "") -> list[Task]:
        if not source:
            return []
        tasks = _limited(load_tasks(source), recipe)
        named = [task.model_copy(update={"name": prefix + task.name}) for task in tasks] if prefix else tasks
        return runner.admit(named, build=build, progress=progress)

    paths = task_sources(recipe, folder)
    # Training builds its images as it goes, since a run may meet few of its tasks.
    sets = [(admitted(paths["train"], False), 1.0)] + [
        (admitted(each.path, False, f"{name}/"), each.weight)
        for name, each in sorted(recipe.tasks.mix.items())
    ]
    mix = [
        WeightedSet([task for task in tasks if not task.refusal], weight) for tasks, weight in sets if tasks
    ]
    dev, held_out, unseen = (admitted(paths[name], build) for name in ("dev", "held_out", "unseen"))
    prepared = TaskSets(mix, dev, held_out, unseen, sum(bool(t.refusal) for tasks, _ in sets for t in tasks))
    _refuse_overlap(prepared.train, "training", [*dev, *held_out, *unseen])
    _refuse_overlap(dev, "development", [*held_out, *unseen])
    return prepared


def task_sources(recipe: Recipe, folder: Path) -> dict[str, str]:
    """Where each set is, or "" if the run has none. Those to generate are written to `folder`."""
    tasks, selects = recipe.tasks, bool(recipe.rl and recipe.rl.eval_every)
    paths = {
        "train": tasks.train,
        "dev": tasks.dev if selects else "",
        "held_out": tasks.held_out,
        "unseen": "",
    }
    if plan := tasks.generate:
        unseen = choose_families(plan.unseen)
        trained = [name for name in choose_families(plan.families) or FAMILIES if name not in unseen]
        if not trained:
            raise InputError("tasks.generate.unseen leaves no family to train on; shorten it")
        if selects and plan.split == "dev" and not (tasks.dev or tasks.held_out):
            raise InputError("rl.eval_every chooses on the dev split; set tasks.generate.split to 'test'")
        for name, families, split, count in (
            ("train", trained, "train", plan.train),
            ("dev", trained if selects else [], "dev", plan.held_out),
            ("held_out", trained, plan.split, plan.held_out),
            ("unseen", unseen, plan.split, plan.held_out),
        ):
            if families and not paths[name]:
                generate_tasks(folder / name, count=count, split=split, seed=recipe.seed, families=families)
                paths[name] = str(folder / name)
    trains = bool((recipe.sft and recipe.sft.demonstrations) or recipe.distill or recipe.rl)
    for name, needed in (("train", trains and not tasks.mix), ("dev", selects), ("held_out", True)):
        if needed and not paths[name]:
            raise InputError(f"the recipe has no {name} tasks; set tasks.{name}, or add [tasks.generate]")
    return paths


def _limited(tasks: list[Task], recipe: Recipe) -> list[Task]:
    if not recipe.tasks.limit:
        return tasks
    kept = {task.name for task in interleave(tasks, recipe.seed)[: recipe.tasks.limit]}
    return [task for task in tasks if task.name in kept]


def _refuse_overlap(used: Sequence[Task], use: str, held_out: Sequence[Task]) -> None:
    """The same instruction on the same files is the same instance, whatever it is named."""
    by_instruction = defaultdict(list)
    for task in used:
        by_instruction[task.instruction].append(task)
    for task in held_out:
        for twin in by_instruction.get(task.instruction, ()):
            files = {digest_parts(each.path, ["environment"]) for each in (task, twin)}
            if twin.image == task.image and len(files) == 1:
                raise InputError(f"held-out task {task.path} is also {use} task {twin.path}; remove one")
