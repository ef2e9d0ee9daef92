"""Before the first round of each start: is this the campaign that the folder remembers, and what can run?"""

from pathlib import Path
from typing import Any

from shellcamp.campaign import sets
from shellcamp.campaign.ladder import TITLES, Ladder
from shellcamp.campaign.space import Space
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.task import Task
from shellcamp.core.trials import Rung
from shellcamp.evals.command import model_identity
from shellcamp.evals.evaluate import EVAL_SECTIONS, stored_settings
from shellcamp.models.chat_connection import public_url
from shellcamp.runs.shapes import find_shape
from shellcamp.store.campaigns import MEMORY, Memory
from shellcamp.store.runs import flatten, is_free, require_empty, would_mix
from shellcamp.tasks.benchmarks import find_benchmark
from shellcamp.tasks.held_out import refuse_held_out

_SETTLED = ("goal.", "gates.alpha", *(f"recipe.{table}" for table in EVAL_SECTIONS - {"sandbox"}))
"""Once a score is known, a change to these would mix results or move the goal."""
_OPEN = ("recipe.eval.agent.", "recipe.eval.sampling.", "recipe.agent.kinds.", "recipe.agent.options.")
"""These tables hold only the keys that were set. Any other new key comes from a later version."""


def check_size(space: Space) -> None:
    """A model that is not on this machine yet is checked before the benchmark."""
    name, most = space.base.model.name, space.campaign.goal.model_size
    if (shape := find_shape(name)) and shape.parameters > most:
        raise InputError(
            f"{name} has {shape.parameters:,} parameters, and goal.model_size is {most:,}; change one"
        )


def open_memory(space: Space, out: Path) -> Memory:
    if not (out / MEMORY).exists():
        require_empty(out)
    memory, settings = Memory(out), _settings(space)
    added_or_dropped = {key for key in settings.keys() ^ memory.settings.keys() if key.startswith(_OPEN)}
    for key in sorted(settings.keys() & memory.settings.keys() | added_or_dropped) if memory.best else ():
        before, after = memory.settings.get(key), settings.get(key)
        if key == "recipe.model.name" and "recipe.model.weights" in settings.keys() & memory.settings.keys():
            continue  # A folder is known by its weights, and may move.
        if before != after and key.startswith(_SETTLED) and not is_free(key.removeprefix("recipe.")):
            raise would_mix(out, key, before, after)
    if settings != memory.settings:
        memory.record("settings", settings=settings, goal=str(space.campaign.goal))
    return memory


def _settings(space: Space) -> dict[str, Any]:
    own = flatten(space.campaign.model_dump(mode="json", exclude={"set"}))
    own["planner.base_url"] = public_url(space.campaign.planner.base_url)
    recipe = stored_settings(space.base) | model_identity(space.base.model.name)
    return own | {f"recipe.{key}": value for key, value in recipe.items()}


def find_tasks(ladder: Ladder) -> None:
    """Fill in its sources, and a blocker for each gate that has none."""
    space, folder = ladder.space, ladder.memory.folder / "tasks"
    dev = _admit(ladder, "dev", sets.dev_source(space, folder))
    held_out: list[Task] = []
    if source := sets.held_out_source(space, folder):
        held_out = _admit(ladder, "held_out", source)
    elif "held_out" in ladder.memory.digests:
        raise InputError("the campaign had held-out tasks, and now has none; set gates.held_out.tasks")
    else:
        ladder.block("held_out", "the campaign names none")
    refuse_held_out(dev, "development", held_out)
    if not space.campaign.gates.benchmark.enabled:
        action = "set gates.benchmark.enabled = true, on a host that can fetch its tasks and images"
        return ladder.block("benchmark", "the campaign leaves it out", action)
    source = sets.benchmark_source(space)
    find_benchmark(Path(source.path).expanduser())  # A misspelt name is bad input, and no blocker.
    try:
        whole = source.load(space)
    except ShellcampError as error:
        return ladder.block("benchmark", error)
    refuse_held_out(dev + held_out, "proxy", whole)
    ladder.sources["benchmark"] = source


def _admit(ladder: Ladder, gate: Rung, source: sets.Source) -> list[Task]:
    tasks, memory = source.load(ladder.space), ladder.memory
    digest = sets.digest(tasks)
    if memory.digests.get(gate) != digest:
        if any(trial.gate(gate) for trial in memory.trials):
            raise InputError(
                f"{memory.folder}: the {TITLES[gate]} ({source.path}) have changed since they were scored; "
                "put them as they were, or pick another --out"
            )
        memory.record("tasks", gate=gate, digest=digest)
    ladder.sources[gate] = source
    return tasks
