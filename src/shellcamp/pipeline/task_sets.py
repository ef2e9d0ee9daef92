"""The tasks of a run: read or generated, selected, and checked before any image is built."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.records import Task
from shellcamp.core.settings import Recipe
from shellcamp.factory.curriculum.generate import choose_families, generate_tasks, wanted_families
from shellcamp.factory.sets.fitness import refuse_canaries, refuse_held_out, select
from shellcamp.factory.sets.split import hold_out
from shellcamp.factory.sets.tiers import in_tiers, require_tiers, warn_of_relatives
from shellcamp.rollout.runner import Runner
from shellcamp.tasks.discover import OPENENV, load_set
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
    kept_out: Sequence[Task] = ()
    """Those that will judge the result later, and that the run must not meet."""

    @property
    def train(self) -> list[Task]:
        return [task for each in self.mix for task in each.tasks]


def prepare_tasks(
    recipe: Recipe,
    runner: Runner,
    folder: Path,
    *,
    build: bool = True,
    kept_out: Sequence[Task] = (),
    progress: Progress = no_progress,
) -> TaskSets:
    """Tasks are generated into `folder`, for each set that the recipe gives no path for."""

    def admitted(tasks: list[Task], build: bool, prefix: str = "") -> list[Task]:
        tasks = _limited(tasks, recipe)
        named = [task.model_copy(update={"name": prefix + task.name}) for task in tasks] if prefix else tasks
        return runner.admit(named, build=build, progress=progress) if named else []

    paths, mixed = task_sources(recipe, folder), recipe.tasks.mix
    openenv, tiers = recipe.tasks.openenv, recipe.tasks.tiers
    found = {name: load_set(path, openenv, name) if path else [] for name, path in paths.items()}
    more = {name: load_set(s.path, openenv, "train") for name, s in mixed.items()}
    if share := recipe.tasks.held_out_share:  # First, so that no selection moves a family.
        found["train"], found["held_out"] = hold_out(found["train"], share, paths["train"])
    require_tiers(chain(*found.values(), *more.values()), tiers, "the recipe")
    found = {
        name: in_tiers(tasks, tiers, paths[name] or "the held-out share") for name, tasks in found.items()
    }
    if recipe.tasks.train:
        found["train"] = select(found["train"], recipe.tasks.audit, recipe.tasks.train, progress)
    more = {
        name: select(in_tiers(more[name], tiers, s.path), recipe.tasks.audit, s.path, progress)
        for name, s in mixed.items()
    }
    if train_tiers := recipe.tasks.train_tiers:
        require_tiers(chain(found["train"], *more.values()), train_tiers, "training", "tasks.train_tiers")
        found["train"] = in_tiers(found["train"], train_tiers, paths["train"], "tasks.train_tiers")
        more = {
            name: in_tiers(each, train_tiers, mixed[name].path, "tasks.train_tiers")
            for name, each in more.items()
        }
    # On the whole sets, so that a smoke run is refused where the full one would be.
    trained, gated = list(chain(found["train"], *more.values())), found["held_out"] + found["unseen"]
    refuse_held_out(trained, "training", [*found["dev"], *gated, *kept_out])
    refuse_held_out(found["dev"], "development", gated)
    warn_of_relatives(trained, "training", [*found["dev"], *gated, *kept_out])
    warn_of_relatives(found["dev"], "development", gated)
    refuse_canaries(trained, [*found["dev"], *gated, *kept_out], progress)
    # Training builds its images as it goes, since a run may meet few of its tasks.
    sets = [(admitted(found["train"], False), 1.0)] + [
        (admitted(more[name], False, f"{name}/"), mixed[name].weight) for name in sorted(mixed)
    ]
    mix = [
        WeightedSet([task for task in tasks if not task.refusal], weight) for tasks, weight in sets if tasks
    ]
    dev, held_out, unseen = (admitted(found[name], build) for name in ("dev", "held_out", "unseen"))
    skipped = sum(bool(task.refusal) for tasks, _ in sets for task in tasks)
    return TaskSets(mix, dev, held_out, unseen, skipped, kept_out)


def task_sources(recipe: Recipe, folder: Path) -> dict[str, str]:
    """Where each set is, or "" if the run has none. Those to generate are written to `folder`."""
    tasks, selects = recipe.tasks, bool(recipe.rl and recipe.rl.eval_every)
    paths = {
        "train": tasks.train,
        "dev": tasks.dev if selects else "",
        "held_out": tasks.held_out,
        "unseen": "",
    }
    if (share := tasks.held_out_share) and (tasks.held_out or tasks.generate or not tasks.train):
        raise InputError(
            f"tasks.held_out_share = {share:g} needs tasks.train, and replaces tasks.held_out and "
            "[tasks.generate]; drop those, or set it to 0"
        )
    trains = bool((recipe.sft and recipe.sft.demonstrations) or recipe.distill or recipe.rl)
    if tasks.openenv and tasks.openenv.has_servers:
        for name, wanted in (("train", trains), ("dev", selects), ("held_out", not share)):
            paths[name] = paths[name] or OPENENV * wanted
    if plan := tasks.generate:
        unseen = choose_families(plan.unseen)
        trained = [name for name in wanted_families(plan.families, plan.kinds) if name not in unseen]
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
    for name, needed in (("train", trains and not tasks.mix), ("dev", selects), ("held_out", not share)):
        if needed and not paths[name]:
            raise InputError(f"the recipe has no {name} tasks; set tasks.{name}, or add [tasks.generate]")
    return paths


def _limited(tasks: list[Task], recipe: Recipe) -> list[Task]:
    if not recipe.tasks.limit:
        return tasks
    kept = {task.name for task in interleave(tasks, recipe.seed)[: recipe.tasks.limit]}
    return [task for task in tasks if task.name in kept]
