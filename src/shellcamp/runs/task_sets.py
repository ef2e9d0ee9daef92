"""Gather the tasks of a run: read or generate them, select among them, and keep the sets apart.

All checks are made before any image is built.

A run has training sets, a development set (`dev`) on which RL chooses among its checkpoints, and held-out
sets on which each stage is scored. A family is the variants of one problem, and a tier is a level of
difficulty. The audit is `tasks audit`, which checks that a task is graded soundly. A canary is a string by
which a benchmark asks not to be trained on. OpenEnv is a protocol for servers that host and grade tasks.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.tally import Tally
from shellcamp.core.task import Task
from shellcamp.factory.curriculum.composed.sets import check_sorts
from shellcamp.factory.curriculum.generate import (
    add_composed,
    choose_families,
    generate_tasks,
    wanted_families,
)
from shellcamp.factory.importing.command import imported_tasks
from shellcamp.factory.sets.trainable import fit_to_train, refuse_canaries
from shellcamp.recipe import CurriculumSettings, Recipe, SftSettings
from shellcamp.recipe.loading import for_evaluation
from shellcamp.rollout.runner import Runner
from shellcamp.tasks.discover import OPENENV, load_set
from shellcamp.tasks.held_out import HeldOutIndex, refuse_held_out, warn_of_relatives, without_copies
from shellcamp.tasks.raw_sets import is_raw_set
from shellcamp.tasks.selection import in_tiers, limited, matching, require_matches, require_tiers
from shellcamp.tasks.sft_data import conversations, nothing_to_train_on
from shellcamp.tasks.split import hold_out
from shellcamp.train.hints import hint_for
from shellcamp.train.order import WeightedSet

HELD_OUT = "held_out"
"""The name of the set that `[tasks]` holds out, as opposed to those of `[eval.sets]`."""
_MAIN = ""
"""The name of the main training set, `tasks.train`, beside those of `tasks.mix`."""

_Sets = dict[str, list[Task]]
"""The tasks of several sets, by the sets' names."""


@dataclass(frozen=True)
class TaskSets:
    """All tasks of a run, by what they are used for."""

    mix: Sequence[WeightedSet]
    """The training sets, each with its share of SFT's demonstrations and of RL's groups."""
    dev: Sequence[Task]
    """The tasks on which RL chooses among its checkpoints."""
    held_out: Sequence[Task]
    unseen: Sequence[Task]
    """Held-out tasks from families that training never meets."""
    skipped: int
    """How many training tasks cannot run."""
    named: Mapping[str, Sequence[Task]] = field(default_factory=dict)
    """The sets of `[eval.sets]`."""
    protected: Sequence[HeldOutIndex] = ()
    """An index of each set whose tasks must stay out of training. It covers them all, despite any limit."""
    left_out: Mapping[str, int] = field(default_factory=dict)
    """How many tasks were kept from training, by the reason."""

    @property
    def train(self) -> list[Task]:
        """The tasks of all training sets."""
        return [task for weighted in self.mix for task in weighted.tasks]

    @property
    def gated(self) -> dict[str, Sequence[Task]]:
        """The held-out sets by name. On each, every stage is scored and compared with the stage before."""
        own = {HELD_OUT: self.held_out} if self.held_out else {}
        return own | dict(self.named)


def prepare_tasks(
    recipe: Recipe,
    runner: Runner,
    folder: Path,
    *,
    build: bool = True,
    kept_out: Sequence[Task] = (),
    begun: Collection[str] = (),
    progress: Progress = no_progress,
) -> TaskSets:
    """Read, select and check a run's tasks. A set that has no path is generated into `folder`.

    `runner` finds the tasks that cannot run, and with `build` it builds the images of the evaluated ones.
    `kept_out` has further tasks that will judge the run's result later, so their copies are left out of
    training too. `begun` has the digests of the tasks that the run has already begun to train on. Those are
    never left out, so that the run can resume.
    """
    settings = recipe.tasks
    paths = task_sources(recipe, folder, progress=progress)
    training, evaluated = _read_sets(recipe, paths, progress)
    sources = {_MAIN: paths["train"]} | {name: mixed.path for name, mixed in settings.mix.items()}
    unfit = 0
    for name, source in sources.items():
        has_own_path = name != _MAIN or settings.train
        if has_own_path:  # A generated task has no audit.
            kept = fit_to_train(training[name], settings, source, begun, progress)
            unfit += len(training[name]) - len(kept)
            training[name] = kept
    if tiers := settings.train_tiers:
        require_tiers(chain(*training.values()), tiers, "training", "tasks.train_tiers")
        for name, source in sources.items():
            training[name] = in_tiers(training[name], tiers, source, "tasks.train_tiers")

    # The checks come before any limit, so that a smoke run is refused where the full one would be.
    dev = evaluated["dev"]
    gated = list(chain(*(tasks for name, tasks in evaluated.items() if name != "dev")))
    candidates = list(chain(*training.values()))
    protected = [HeldOutIndex(tasks, candidates) for tasks in (*evaluated.values(), kept_out) if tasks]
    training = {
        name: without_copies(tasks, protected, sources[name], begun) for name, tasks in training.items()
    }
    trained = list(chain(*training.values()))
    left_out = {
        "not chosen by tasks.audit" if settings.audit else "known to need repair": unfit,
        "copies of held-out tasks": len(candidates) - len(trained),
    }
    refuse_held_out(dev, "development", gated)
    warn_of_relatives(dev, "development", gated)
    refuse_canaries(trained, [*dev, *gated, *kept_out], progress)

    mix, skipped = _admit_for_training(training, recipe, runner)
    evaluated = {
        name: limited(tasks, limit_of(recipe, name), recipe.seed) for name, tasks in evaluated.items()
    }
    sets = TaskSets(
        mix,
        evaluated["dev"],
        evaluated[HELD_OUT],
        evaluated["unseen"],
        skipped,
        named={name: evaluated[name] for name in recipe.eval.sets},
        protected=protected,
        left_out={reason: count for reason, count in left_out.items() if count},
    )
    return admit_evaluated(sets, recipe, runner, build=build, progress=progress)


def admit_evaluated(
    sets: TaskSets, recipe: Recipe, runner: Runner, *, build: bool, progress: Progress = no_progress
) -> TaskSets:
    """Give each evaluated task that cannot run its `refusal`. With `build`, ready the others' images too."""

    def admitted(name: str, tasks: Sequence[Task]) -> Sequence[Task]:
        if not tasks:
            return tasks
        return runner.with_agent(for_evaluation(recipe, name)).admit(tasks, build=build, progress=progress)

    return replace(
        sets,
        dev=admitted("dev", sets.dev),
        held_out=admitted(HELD_OUT, sets.held_out),
        unseen=admitted("unseen", sets.unseen),
        named={name: admitted(name, tasks) for name, tasks in sets.named.items()},
    )


def _admit_for_training(training: _Sets, recipe: Recipe, runner: Runner) -> tuple[list[WeightedSet], int]:
    """Apply its limit to each training set. Return the tasks that can run, and how many cannot."""
    mix = []
    skipped = 0
    for name in sorted(training):
        tasks = limited(training[name], training_limit(recipe, name), recipe.seed)
        weight: float = 1
        if name != _MAIN:
            tasks = [task.model_copy(update={"name": f"{name}/{task.name}"}) for task in tasks]
            weight = recipe.tasks.mix[name].weight
        if tasks:
            # Training builds its images as it goes, since a run may meet few of its tasks.
            usable = [task for task in runner.admit(tasks, build=False) if not task.refusal]
            mix.append(WeightedSet(usable, weight))
            skipped += len(tasks) - len(usable)
    return mix, skipped


def _read_sets(recipe: Recipe, paths: Mapping[str, str], progress: Progress) -> tuple[_Sets, _Sets]:
    """Read the training sets and the evaluated ones, and choose among their tasks by name and by tier."""
    settings = recipe.tasks
    openenv = settings.openenv

    def read_mixed(name: str, source: str) -> list[Task]:
        if is_raw_set(source):
            return imported_tasks(source, recipe, training_limit(recipe, name), progress)
        return load_set(source, openenv, "train")

    found = {name: load_set(path, openenv, name) if path else [] for name, path in paths.items()}
    mixed = {name: read_mixed(name, mixed.path) for name, mixed in settings.mix.items()}
    # The split comes before any selection, which could otherwise move a family to the other side.
    if share := settings.held_out_share:
        found["train"], found[HELD_OUT] = hold_out(found["train"], share, paths["train"])
    sources = {name: path or "the held-out share" for name, path in paths.items()}
    for name, named in recipe.eval.sets.items():
        found[name] = load_set(named.path, openenv, HELD_OUT)
        sources[name] = named.path
        require_matches(found[name], named.select, named.path, f"eval.sets.{name}.select")
    require_matches(chain(*found.values(), *mixed.values()), settings.select, "the recipe", "tasks.select")
    require_tiers(chain(*found.values(), *mixed.values()), settings.tiers, "the recipe")

    def chosen(tasks: list[Task], globs: Sequence[str], source: str) -> list[Task]:
        return in_tiers(matching(tasks, globs, source), settings.tiers, source)

    found = {name: chosen(tasks, globs_of(recipe, name), sources[name]) for name, tasks in found.items()}
    mixed = {name: chosen(tasks, settings.select, settings.mix[name].path) for name, tasks in mixed.items()}
    training = {_MAIN: found.pop("train")} | mixed
    return training, found


def globs_of(recipe: Recipe, name: str) -> Sequence[str]:
    """Return the globs that select the tasks of a set: its own if it has any, or else `tasks.select`."""
    named = recipe.eval.sets.get(name)
    return named.select if named and named.select else recipe.tasks.select


def limit_of(recipe: Recipe, name: str) -> int | None:
    """Return the most tasks to take from a set: its own limit if it has one, or else `tasks.limit`."""
    named = recipe.eval.sets.get(name)
    return named.limit if named and named.limit else recipe.tasks.limit


def training_limit(recipe: Recipe, name: str) -> int | None:
    """Return the most tasks to take from a training set: the lower of its own limit and `tasks.limit`."""
    mixed = recipe.tasks.mix.get(name)
    return min(filter(None, (mixed.limit if mixed else None, recipe.tasks.limit)), default=None)


def task_sources(
    recipe: Recipe, folder: Path, *, composes: bool = True, progress: Progress = no_progress
) -> dict[str, str]:
    """Return the source of the sets `train`, `dev`, `held_out` and `unseen`, or "" where the run has none.

    A set without a path comes from the recipe's OpenEnv servers, or else is generated into `folder` now.
    With `composes=False`, composed tasks are not written, so that a dry run needs no sandbox.
    """
    tasks = recipe.tasks
    share = tasks.held_out_share
    if share and (tasks.held_out or tasks.generate or not tasks.train):
        raise InputError(
            f"tasks.held_out_share = {share:g} needs tasks.train, and replaces tasks.held_out and "
            "[tasks.generate]; drop those, or set it to 0"
        )
    is_used = {
        "train": bool((recipe.sft and recipe.sft.demonstrations) or recipe.distill or recipe.rl),
        "dev": bool(recipe.rl and recipe.rl.eval_every),
        "held_out": not share and not recipe.eval.sets,
    }
    paths = {
        "train": tasks.train,
        "dev": tasks.dev if is_used["dev"] else "",
        "held_out": tasks.held_out,
        "unseen": "",
    }
    if tasks.openenv and tasks.openenv.has_servers:
        for name, used in is_used.items():
            if used and not paths[name]:
                paths[name] = OPENENV
    if tasks.generate:
        check_sorts(tasks.generate.sorts)
        generated = _generate_families(recipe, tasks.generate, paths, folder, with_dev=is_used["dev"])
        for name, (split, count) in composed_sets(recipe).items():
            if not paths[name]:
                generated[name] = str(folder / name)
                if composes:
                    add_composed(folder / name, recipe, count=count, split=split, progress=progress)
        paths |= generated
    for name, used in is_used.items():
        has_source = paths[name] or (name == "train" and tasks.mix)
        if used and not has_source:
            key = "train" if name == "train" else "held_out"
            generate = f"raise tasks.generate.{key}" if tasks.generate else "add [tasks.generate]"
            raise InputError(f"the recipe has no {name} tasks; set tasks.{name}, or {generate}")
    return paths


def _generate_families(
    recipe: Recipe, curriculum: CurriculumSettings, paths: Mapping[str, str], folder: Path, *, with_dev: bool
) -> dict[str, str]:
    """Generate the families' tasks of each set that has no path into `folder`, and return the new paths."""
    unseen = choose_families(curriculum.unseen)
    trained = [name for name in wanted_families(curriculum.families, curriculum.kinds) if name not in unseen]
    if not trained:
        raise InputError("tasks.generate.unseen leaves no family to train on; shorten it")
    if with_dev and curriculum.split == "dev" and not (recipe.tasks.dev or recipe.tasks.held_out):
        raise InputError("rl.eval_every chooses on the dev split; set tasks.generate.split to 'test'")
    generated = {}
    for name, families, split, count in (
        ("train", trained, "train", curriculum.train),
        ("dev", trained if with_dev else [], "dev", curriculum.held_out),
        ("held_out", trained, curriculum.split, curriculum.held_out),
        ("unseen", unseen, curriculum.split, curriculum.held_out),
    ):
        if families and count and not paths[name]:
            generate_tasks(folder / name, count=count, split=split, seed=recipe.seed, families=families)
            generated[name] = str(folder / name)
    return generated


def composed_sets(recipe: Recipe) -> dict[str, tuple[str, int]]:
    """Return the split and the number of the composed tasks that each set gets if it has no path."""
    curriculum = recipe.tasks.generate
    if not curriculum:
        return {}
    sets = {"train": ("train", curriculum.composed)}
    if recipe.rl and recipe.rl.eval_every:
        sets["dev"] = ("dev", curriculum.composed_held_out)
    sets[HELD_OUT] = (curriculum.split, curriculum.composed_held_out)
    return {name: (split, count) for name, (split, count) in sets.items() if count}


def check_hint(recipe: Recipe, tasks: TaskSets) -> None:
    """Refuse a hint that would be shown on no training task."""
    teacher = recipe.teacher
    if teacher and teacher.hint and tasks.train and not any(hint_for(task, teacher) for task in tasks.train):
        raise InputError(
            "teacher.hint wants a solution, which no training task has; add solutions, or change the hint"
        )


def check_sft_data(settings: SftSettings, tasks: TaskSets) -> dict[str, Any]:
    """Read `sft.data` through, refuse it if nothing is usable, and return `usable` and the tally's counts.

    Whether a conversation fits the context shows only later, once a tokenizer is loaded.
    """
    tally = Tally()
    usable = 0
    for _ in conversations(settings, tally, tasks.protected, tasks.train):
        usable += 1
        if usable == settings.max_examples:
            break
    if settings.data and not usable:
        raise nothing_to_train_on(tally)
    return {"usable": usable} | tally.summary()
