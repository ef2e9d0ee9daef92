"""The tasks of a run: read or generated, selected, and checked before any image is built."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.tally import Tally
from shellcamp.core.task import Task
from shellcamp.factory.curriculum.generate import choose_families, generate_tasks, wanted_families
from shellcamp.factory.sets.trainable import fit_to_train, refuse_canaries
from shellcamp.recipe import Recipe, SftSettings
from shellcamp.recipe.loading import for_evaluation
from shellcamp.rollout.runner import Runner
from shellcamp.tasks.discover import OPENENV, load_set
from shellcamp.tasks.held_out import HeldOutIndex, refuse_held_out, warn_of_relatives, without_copies
from shellcamp.tasks.selection import in_tiers, limited, matching, require_matches, require_tiers
from shellcamp.tasks.sft_data import conversations, nothing_to_train_on
from shellcamp.tasks.split import hold_out
from shellcamp.train.order import WeightedSet

HELD_OUT = "held_out"
"""The name of the set that `[tasks]` holds out, as opposed to those of `[eval.sets]`."""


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
    named: Mapping[str, Sequence[Task]] = field(default_factory=dict)
    """The sets of `[eval.sets]`."""
    protected: Sequence[HeldOutIndex] = ()
    """Every set that training must not meet, whole, whatever limit its evaluation has."""
    left_out: Mapping[str, int] = field(default_factory=dict)
    """How many tasks were kept from training, by the reason."""

    @property
    def train(self) -> list[Task]:
        return [task for weighted in self.mix for task in weighted.tasks]

    @property
    def gated(self) -> dict[str, Sequence[Task]]:
        """The held-out sets by name, each of which gets a score and a gate."""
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

    Training must not meet the tasks of `kept_out` either, which will judge its result later. `begun` has
    the digests of the tasks that the run has begun to train on. They stay, so that it can resume.
    """
    settings, paths = recipe.tasks, task_sources(recipe, folder)
    training, evaluated = _read_sets(recipe, paths)
    sources = {"": paths["train"]} | {name: mixed.path for name, mixed in settings.mix.items()}
    unfit = 0
    for name, source in sources.items():
        if name or settings.train:  # A generated task has no audit.
            kept = fit_to_train(training[name], settings, source, begun, progress)
            unfit += len(training[name]) - len(kept)
            training[name] = kept
    if tiers := settings.train_tiers:
        require_tiers(chain(*training.values()), tiers, "training", "tasks.train_tiers")
        for name, source in sources.items():
            training[name] = in_tiers(training[name], tiers, source, "tasks.train_tiers")

    # The checks come before any limit, so that a smoke run is refused where the full one would be.
    dev, candidates = evaluated["dev"], list(chain(*training.values()))
    gated = [task for name, tasks in evaluated.items() if name != "dev" for task in tasks]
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

    mix, skipped = [], 0
    for name in sorted(training):
        tasks = limited(training[name], settings.limit, recipe.seed)
        if name:
            tasks = [task.model_copy(update={"name": f"{name}/{task.name}"}) for task in tasks]
        if tasks:
            # Training builds its images as it goes, since a run may meet few of its tasks.
            usable = [task for task in runner.admit(tasks, build=False) if not task.refusal]
            mix.append(WeightedSet(usable, settings.mix[name].weight if name else 1))
            skipped += len(tasks) - len(usable)
    for name, tasks in evaluated.items():
        if tasks := limited(tasks, limit_of(recipe, name), recipe.seed):
            evaluator = runner.with_agent(for_evaluation(recipe, name))
            evaluated[name] = evaluator.admit(tasks, build=build, progress=progress)
    return TaskSets(
        mix,
        evaluated["dev"],
        evaluated[HELD_OUT],
        evaluated["unseen"],
        skipped,
        named={name: evaluated[name] for name in recipe.eval.sets},
        protected=protected,
        left_out={reason: count for reason, count in left_out.items() if count},
    )


def _read_sets(
    recipe: Recipe, paths: Mapping[str, str]
) -> tuple[dict[str, list[Task]], dict[str, list[Task]]]:
    """Return the training sets and the evaluated ones by name. `tasks.train` has the empty name."""
    settings, openenv = recipe.tasks, recipe.tasks.openenv
    found = {name: load_set(path, openenv, name) if path else [] for name, path in paths.items()}
    mixed = {name: load_set(mixed.path, openenv, "train") for name, mixed in settings.mix.items()}
    if share := settings.held_out_share:  # This comes first, so that no selection moves a family.
        found["train"], found[HELD_OUT] = hold_out(found["train"], share, paths["train"])
    sources = {name: path or "the held-out share" for name, path in paths.items()}
    for name, named in recipe.eval.sets.items():
        found[name], sources[name] = load_set(named.path, openenv, HELD_OUT), named.path
        require_matches(found[name], named.select, named.path, f"eval.sets.{name}.select")
    require_matches(chain(*found.values(), *mixed.values()), settings.select, "the recipe", "tasks.select")
    require_tiers(chain(*found.values(), *mixed.values()), settings.tiers, "the recipe")

    def chosen(tasks: list[Task], globs: Sequence[str], source: str) -> list[Task]:
        return in_tiers(matching(tasks, globs, source), settings.tiers, source)

    found = {name: chosen(tasks, globs_of(recipe, name), sources[name]) for name, tasks in found.items()}
    mixed = {name: chosen(tasks, settings.select, settings.mix[name].path) for name, tasks in mixed.items()}
    return {"": found.pop("train")} | mixed, found


def globs_of(recipe: Recipe, name: str) -> Sequence[str]:
    named = recipe.eval.sets.get(name)
    return named.select if named and named.select else recipe.tasks.select


def limit_of(recipe: Recipe, name: str) -> int | None:
    named = recipe.eval.sets.get(name)
    return named.limit if named and named.limit else recipe.tasks.limit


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
    needs_held_out = not share and not recipe.eval.sets
    if tasks.openenv and tasks.openenv.has_servers:
        for name, wanted in (("train", trains), ("dev", selects), ("held_out", needs_held_out)):
            if wanted and not paths[name]:
                paths[name] = OPENENV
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
            if families and count and not paths[name]:
                generate_tasks(folder / name, count=count, split=split, seed=recipe.seed, families=families)
                paths[name] = str(folder / name)
    for name, needed in (("train", trains and not tasks.mix), ("dev", selects), ("held_out", needs_held_out)):
        if needed and not paths[name]:
            generate = "raise tasks.generate.held_out" if tasks.generate else "add [tasks.generate]"
            raise InputError(f"the recipe has no {name} tasks; set tasks.{name}, or {generate}")
    return paths


def check_sft_data(settings: SftSettings, tasks: TaskSets) -> dict[str, Any]:
    """Read `sft.data` through, and count. What fits the context shows only once a tokenizer is loaded."""
    tally, usable = Tally(), 0
    for _ in conversations(settings, tally, tasks.protected, tasks.train):
        if (usable := usable + 1) == settings.max_examples:
            break
    if settings.data and not usable:
        raise nothing_to_train_on(tally)
    return {"usable": usable} | tally.summary()
