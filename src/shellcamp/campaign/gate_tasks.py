"""Find the tasks of each gate, from the campaign's `[gates]` or else from its recipe."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shellcamp.campaign.search_space import SearchSpace
from shellcamp.campaign.settings import ProxyGate
from shellcamp.core.errors import InputError
from shellcamp.core.task import Record, Task
from shellcamp.evals.command import chosen_tasks
from shellcamp.factory.curriculum.generate import generate_tasks
from shellcamp.tasks.discover import OPENENV


class GateTasks(Record):
    """Where the tasks of one gate come from."""

    path: str
    """A folder, a question file, a benchmark, or the word that stands for the recipe's OpenEnv servers."""
    share: bool = False
    """Whether to take only the families that `tasks.held_out_share` keeps from training."""
    overrides: Mapping[str, Any] = {}
    """The keys that a recipe must set in order to be evaluated on these tasks."""

    def load(self, space: SearchSpace) -> list[Task]:
        """Read the tasks that the campaign's recipe selects."""
        return chosen_tasks(self.path, space.recipe(None, {}, **self.overrides), self.share)


def dev_source(space: SearchSpace, folder: Path) -> GateTasks:
    """Find the development tasks. If they have to be generated, that is done below `folder`.

    A trial's run takes these as its held-out tasks, so that nothing in a run comes from the real ones.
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
    _refuse_the_benchmark(path, space, "dev")
    return GateTasks(path=path, overrides=overrides | {"tasks.held_out": path})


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
    _refuse_the_benchmark(path, space, "held_out")
    return GateTasks(path=path, overrides=_attempts_override(gate.attempts))


def benchmark_source(space: SearchSpace) -> GateTasks:
    """Return the goal's benchmark, with all its tiers whatever the recipe selects."""
    overrides = _attempts_override(space.campaign.gates.benchmark.attempts)
    return GateTasks(path=space.campaign.goal.benchmark, overrides=overrides | {"tasks.tiers": ()})


def digest(tasks: list[Task]) -> str:
    """Digest the names and contents of a set of tasks, so that a change between starts is noticed."""
    return hashlib.sha256(repr(sorted((task.name, task.digest) for task in tasks)).encode()).hexdigest()[:16]


def _attempts_override(attempts: int | None) -> dict[str, Any]:
    return {"eval.attempts": attempts} if attempts else {}


def _generate(space: SearchSpace, gate: ProxyGate, split: str, folder: Path) -> str:
    """Generate a split of the curriculum and return its folder, or "" if the recipe generates no tasks."""
    recipe = space.recipe(None, {})
    plan = recipe.tasks.generate
    if not plan:
        return ""
    count = gate.per_family or plan.held_out
    # Each choice of settings has its own folder, so that a change which is refused spoils nothing.
    choice = hashlib.sha256(repr((count, recipe.seed, plan.families)).encode()).hexdigest()[:8]
    generate_tasks(folder / choice, count=count, split=split, seed=recipe.seed, families=plan.families)
    return str(folder / choice)


def _is_benchmark(path: str, space: SearchSpace) -> bool:
    return path.strip().lower() == space.campaign.goal.benchmark.strip().lower()


def _refuse_the_benchmark(path: str, space: SearchSpace, gate: str) -> None:
    if _is_benchmark(path, space):
        raise InputError(f"{path} is the goal, and cannot be a proxy too; set gates.{gate}.tasks to others")
