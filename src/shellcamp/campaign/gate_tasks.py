"""The tasks of each gate."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shellcamp.campaign.search_space import SearchSpace
from shellcamp.campaign.settings import Proxy
from shellcamp.core.errors import InputError
from shellcamp.core.task import Record, Task
from shellcamp.evals.command import chosen_tasks
from shellcamp.factory.curriculum.generate import generate_tasks
from shellcamp.tasks.discover import OPENENV


class Source(Record):
    path: str
    share: bool = False
    """Only the families that `tasks.held_out_share` keeps from training."""
    overrides: Mapping[str, Any] = {}
    """What a recipe needs, to be evaluated on these."""

    def load(self, space: SearchSpace) -> list[Task]:
        return chosen_tasks(self.path, space.recipe(None, {}, **self.overrides), self.share)


def dev_source(space: SearchSpace, folder: Path) -> Source:
    """A trial's run takes these as its held-out tasks, so nothing in a run comes from the real ones."""
    gate, tasks = space.campaign.gates.dev, space.base.tasks
    overrides = _attempts(gate.attempts)
    if tasks.held_out_share:
        if not tasks.train:
            raise InputError("tasks.held_out_share is a share of tasks.train; set that, or drop the share")
        if gate.tasks:
            raise InputError("tasks.held_out_share gives the development tasks; drop it, or gates.dev.tasks")
        return Source(path=tasks.train, share=True, overrides=overrides | {"tasks.held_out": ""})
    path = gate.tasks or tasks.dev or _generated(space, gate, "dev", folder / "dev")
    if path in ("", OPENENV) and tasks.openenv and tasks.openenv.dev:
        path, overrides["tasks.openenv.held_out"] = OPENENV, tasks.openenv.dev
    if not path:
        raise InputError(
            "the campaign has no development tasks; set gates.dev.tasks, or in the recipe tasks.dev, "
            "tasks.held_out_share, tasks.openenv.dev or [tasks.generate]"
        )
    return Source(path=_not_the_benchmark(path, space, "dev"), overrides=overrides | {"tasks.held_out": path})


def held_out_source(space: SearchSpace, folder: Path) -> Source | None:
    gate, tasks = space.campaign.gates.held_out, space.base.tasks
    own = "" if _is_benchmark(tasks.held_out, space) else tasks.held_out
    path = gate.tasks or own or _generated(space, gate, "test", folder / "held_out")
    path = path or OPENENV * bool(tasks.openenv and tasks.openenv.has_servers)
    if not path:
        return None
    return Source(path=_not_the_benchmark(path, space, "held_out"), overrides=_attempts(gate.attempts))


def benchmark_source(space: SearchSpace) -> Source:
    overrides = _attempts(space.campaign.gates.benchmark.attempts)
    return Source(path=space.campaign.goal.benchmark, overrides=overrides | {"tasks.tiers": ()})


def digest(tasks: list[Task]) -> str:
    return hashlib.sha256(repr(sorted((task.name, task.digest) for task in tasks)).encode()).hexdigest()[:16]


def _attempts(attempts: int | None) -> dict[str, Any]:
    return {"eval.attempts": attempts} if attempts else {}


def _generated(space: SearchSpace, gate: Proxy, split: str, folder: Path) -> str:
    recipe = space.recipe(None, {})
    if not (plan := recipe.tasks.generate):
        return ""
    count = gate.per_family or plan.held_out
    # A folder for each choice, so that a change which is refused leaves the first as it was.
    choice = hashlib.sha256(repr((count, recipe.seed, plan.families)).encode()).hexdigest()[:8]
    generate_tasks(folder / choice, count=count, split=split, seed=recipe.seed, families=plan.families)
    return str(folder / choice)


def _is_benchmark(path: str, space: SearchSpace) -> bool:
    return path.strip().lower() == space.campaign.goal.benchmark.strip().lower()


def _not_the_benchmark(path: str, space: SearchSpace, gate: str) -> str:
    if _is_benchmark(path, space):
        raise InputError(f"{path} is the goal, and cannot be a proxy too; set gates.{gate}.tasks to others")
    return path
