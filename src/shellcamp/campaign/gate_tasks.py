"""Find the tasks of each gate, from the campaign's `[gates]` or else from its recipe.

A gate is a hurdle that a trial's checkpoint must clear, and each has its own tasks: the development tasks,
the held-out tasks, and the goal's benchmark. The first two sets are called proxies, since they stand in for
the benchmark. A set may also be generated from the built-in curriculum, or come from remote servers that
speak OpenEnv, a protocol for environments. The argument `space` holds the campaign and its base recipe.

A gate whose tasks are one of the recipe's `[eval.sets]` takes that set's own settings.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shellcamp.campaign.search_space import SearchSpace
from shellcamp.campaign.settings import ProxyGate
from shellcamp.core.errors import InputError
from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Record, Task
from shellcamp.evals.command import chosen_tasks
from shellcamp.factory.curriculum.generate import add_composed, generate_tasks
from shellcamp.recipe.keys import flatten
from shellcamp.recipe.loading import set_named_by
from shellcamp.tasks.discover import OPENENV

_CHOOSING_KEYS = {"tasks.select", "tasks.limit"}
"""The overrides by which a named set takes only some of its tasks."""


class GateTasks(Record):
    """Where the tasks of one gate come from."""

    path: str
    """A folder, a question file, a benchmark, or `OPENENV`, which stands for the recipe's servers."""
    share: bool = False
    """Whether to take only the families that `tasks.held_out_share` keeps from training."""
    overrides: Mapping[str, Any] = {}
    """The recipe keys to set for an evaluation on these tasks, such as `{"eval.attempts": 4}`."""

    def load(self, space: SearchSpace) -> list[Task]:
        """Read the tasks that the campaign's recipe selects."""
        return chosen_tasks(self.path, space.recipe(None, {}, **self.overrides), self.share)


def dev_source(space: SearchSpace, folder: Path) -> GateTasks:
    """Find the development tasks. If they have to be generated, that is done below `folder`.

    A trial's run evaluates itself on its recipe's `tasks.held_out`. The overrides point that key at the
    development tasks, so that the run never sees the campaign's real held-out tasks.
    """
    gate = space.campaign.gates.dev
    tasks = space.base.tasks
    overrides = _attempts_override(gate.attempts)
    if tasks.held_out_share:
        if not tasks.train:
            raise InputError("tasks.held_out_share is a share of tasks.train; set that, or drop the share")
        if gate.tasks:
            raise InputError("tasks.held_out_share gives the development tasks; drop it, or gates.dev.tasks")
        return GateTasks(path=tasks.train, share=True, overrides=overrides | {"tasks.held_out": ""})
    path = gate.tasks or tasks.dev or _generate(space, gate, "dev", folder / "dev")
    if path in ("", OPENENV) and tasks.openenv and tasks.openenv.dev:
        path = OPENENV
        overrides["tasks.openenv.held_out"] = tasks.openenv.dev
    if not path:
        raise InputError(
            "the campaign has no development tasks; set gates.dev.tasks, or in the recipe tasks.dev, "
            "tasks.held_out_share, tasks.openenv.dev or [tasks.generate]"
        )
    source = _with_settings_of_its_set(space, path)
    if source.overrides.keys() & _CHOOSING_KEYS:  # These would choose among the run's training tasks too.
        raise InputError(
            f"gates.dev.tasks = {path!r} is a set with `select` or `limit`, and the development gate takes a "
            "whole set; drop those keys, or name another"
        )
    _refuse_the_benchmark(source.path, space, "dev")
    return GateTasks(
        path=source.path, overrides={**source.overrides, **overrides, "tasks.held_out": source.path}
    )


def held_out_source(space: SearchSpace, folder: Path) -> GateTasks | None:
    """Find the held-out tasks, or return None if there are none. They may be generated below `folder`."""
    gate = space.campaign.gates.held_out
    tasks = space.base.tasks
    of_recipe = "" if _is_benchmark(tasks.held_out, space) else tasks.held_out
    path = gate.tasks or of_recipe or _generate(space, gate, "test", folder / "held_out")
    if not path and tasks.openenv and tasks.openenv.has_servers:
        path = OPENENV
    if not path:
        return None
    source = _with_settings_of_its_set(space, path)
    _refuse_the_benchmark(source.path, space, "held_out")
    return GateTasks(path=source.path, overrides={**source.overrides, **_attempts_override(gate.attempts)})


def benchmark_source(space: SearchSpace) -> GateTasks:
    """Return the goal's benchmark, with all its tasks and tiers whatever the recipe selects."""
    source = _with_settings_of_its_set(space, space.campaign.goal.benchmark)
    overrides = {key: value for key, value in source.overrides.items() if key not in _CHOOSING_KEYS}
    overrides |= _attempts_override(space.campaign.gates.benchmark.attempts)
    return GateTasks(path=source.path, overrides=overrides | {"tasks.tiers": ()})


def named_sets(space: SearchSpace) -> list[GateTasks]:
    """Return all of the recipe's `[eval.sets]`. No trial may train on them, even if no gate names them."""
    return [_with_settings_of_its_set(space, name) for name in space.base.eval.sets]


def digest(tasks: list[Task], source: GateTasks) -> str:
    """Digest a gate's tasks, with their set's own agent and sampling, so that a change is noticed."""
    described = sorted((task.name, task.digest) for task in tasks)
    for key, value in sorted(source.overrides.items()):
        if key.startswith(("eval.agent.", "eval.sampling.")):
            described.append((key, repr(value)))
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _with_settings_of_its_set(space: SearchSpace, tasks: str) -> GateTasks:
    """Find `tasks` in `[eval.sets]`, by name or by path. Tasks that are no such set get no overrides."""
    sets = space.base.eval.sets
    named = sets.get(tasks) or sets.get(set_named_by(space.base, tasks))
    if not named:
        return GateTasks(path=tasks)
    overrides = flatten({"eval": {"agent": named.agent, "sampling": named.sampling}})
    overrides |= _attempts_override(named.attempts)
    if named.select:
        overrides["tasks.select"] = named.select
    if named.limit:
        overrides["tasks.limit"] = named.limit
    return GateTasks(path=named.path, overrides=overrides)


def _attempts_override(attempts: int | None) -> dict[str, Any]:
    return {"eval.attempts": attempts} if attempts else {}


def _generate(space: SearchSpace, gate: ProxyGate, split: str, folder: Path) -> str:
    """Generate a split of the curriculum and return its folder, or "" if the recipe generates no tasks."""
    recipe = space.recipe(None, {})
    plan = recipe.tasks.generate
    if not plan:
        return ""
    count = gate.per_family or plan.held_out
    # The folder is named after the settings. So if the user changes them and the campaign refuses that,
    # the tasks that were scored before have not been overwritten.
    choice = hashlib.sha256(repr((count, recipe.seed, plan.families)).encode()).hexdigest()[:8]
    if plan.composed_held_out:
        choice += f"-{derive_seed(plan.composed_held_out, *sorted(plan.sorts.items())):x}"
        add_composed(folder / choice, recipe, count=plan.composed_held_out, split=split)
    if count or not plan.composed_held_out:
        generate_tasks(folder / choice, count=count, split=split, seed=recipe.seed, families=plan.families)
    return str(folder / choice)


def _is_benchmark(path: str, space: SearchSpace) -> bool:
    return path.strip().lower() == space.campaign.goal.benchmark.strip().lower()


def _refuse_the_benchmark(path: str, space: SearchSpace, gate: str) -> None:
    if _is_benchmark(path, space):
        raise InputError(f"{path} is the goal, and cannot be a proxy too; set gates.{gate}.tasks to others")
