"""Before the first round of each start: is this the campaign that the folder remembers, and what can run?"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shellcamp.campaign import gate_tasks as sets
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.campaign.settings import Campaign
from shellcamp.campaign.trial_runner import TITLES, Ladder
from shellcamp.core.addresses import public_url
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.task import Container, Task
from shellcamp.core.trials import Blocker, GateName
from shellcamp.evals.identity import model_identity, stored_settings
from shellcamp.evals.model import require_torch
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import find_setting, flatten
from shellcamp.recipe.section import Flag
from shellcamp.runs.shapes import find_shape
from shellcamp.runs.unused_keys import refuse_unused_keys
from shellcamp.sandbox.backend import Backend, choose_backend, docker_obstacle, native_obstacle
from shellcamp.sandbox.native import gpus
from shellcamp.store.campaigns import MEMORY, CampaignMemory
from shellcamp.store.folder import ResumableFolder
from shellcamp.tasks.benchmarks import find_benchmark
from shellcamp.tasks.held_out import refuse_held_out

_RECIPE = "recipe."
"""The memory stores the recipe's keys with this prefix, beside the campaign's own."""


def check_size(space: SearchSpace) -> None:
    """A model that is not on this machine yet is checked before the benchmark."""
    name, most = space.base.model.name, space.campaign.goal.model_size
    if (shape := find_shape(name)) and shape.parameters > most:
        raise InputError(
            f"{name} has {shape.parameters:,} parameters, and goal.model_size is {most:,}; change one"
        )


def open_memory(space: SearchSpace, out: Path) -> CampaignMemory:
    """Open the folder's memory. Refuse a change that would mix results or move the goal."""
    folder = ResumableFolder(out, MEMORY)
    has_begun = folder.has_begun()
    memory, settings = CampaignMemory(out), _settings(space)

    def was_begun_with(key: str) -> bool:
        places = (_RECIPE + key, f"vary.{key}")
        return has_begun and all(memory.settings.get(place) == settings.get(place) for place in places)

    def decides_scores(key: str) -> bool:
        # A campaign may go on in other sandboxes, as when it moves to a host that can run its benchmark.
        setting = find_setting(key)
        is_guarded = setting.has(Flag.EVALUATED) and setting.is_fixed() and not key.startswith("sandbox.")
        return is_guarded and space.may_read(key)

    refuse_unused_keys(space.unused_keys(), was_begun_with)
    if memory.best:
        (old_own, old_recipe), (own, recipe) = _split(memory.settings), _split(settings)
        folder.check_settings(old_own, own, lambda key: find_setting(key, Campaign).is_fixed(), Campaign)
        folder.check_settings(old_recipe, recipe, decides_scores)
    if settings != memory.settings:
        memory.record("settings", settings=settings, goal=str(space.campaign.goal))
    return memory


def _split(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the campaign's own settings, and those of its recipe."""
    own = {key: value for key, value in settings.items() if not key.startswith(_RECIPE)}
    return own, {key.removeprefix(_RECIPE): value for key, value in settings.items() if key not in own}


def _settings(space: SearchSpace) -> dict[str, Any]:
    own = flatten(space.campaign.model_dump(mode="json", exclude={"set"}))
    own["planner.base_url"] = public_url(space.campaign.planner.base_url)
    recipe = stored_settings(space.base) | model_identity(space.base.model.name)
    return own | {_RECIPE + key: value for key, value in recipe.items()}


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


def _admit(ladder: Ladder, gate: GateName, source: sets.Source) -> list[Task]:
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


def of_host(space: SearchSpace) -> Iterator[Blocker]:
    recipe = space.base
    try:
        require_torch()
    except ShellcampError as error:
        yield Blocker(name="torch", reason=str(error).partition(";")[0], action="install the `train` extra")
    if (wanted := _gpus_here(recipe)) > (found := len(gpus.cards())):
        yield Blocker(
            name="GPU",
            reason=f"the recipe needs {wanted} NVIDIA GPU{'s' * (wanted > 1)} here, and there are {found}",
            action="start the campaign on such a machine, or choose a smaller recipe",
        )
    vllm = recipe.vllm
    if vllm and not (vllm.urls or vllm.hosts or shutil.which(vllm.command[0])):
        action = "install vLLM, or set vllm.command or vllm.urls"
        yield Blocker(name="vLLM", reason=f"{vllm.command[0]} is not on PATH", action=action)
    if not recipe.ray:  # Ray's nodes have sandboxes and images of their own.
        yield from _of_sandboxes(recipe, space.campaign.images)


def _gpus_here(recipe: Recipe) -> int:
    if not recipe.model.device.startswith("cuda"):
        return 0
    learner, vllm = recipe.learner, recipe.vllm
    ranks = 0 if learner.hosts else learner.ranks * learner.nodes
    if not vllm or vllm.urls or vllm.hosts:
        return ranks
    servers = vllm.servers * vllm.nodes * vllm.tensor_parallel
    return max(ranks, servers) if vllm.share_gpu else ranks + servers


def _of_sandboxes(recipe: Recipe, images: tuple[str, ...]) -> Iterator[Blocker]:
    backend = (
        "" if recipe.rollout.environment or recipe.tasks.openenv else choose_backend(recipe.sandbox.backend)
    )
    if problem := native_obstacle() if backend == "native" else backend == "docker" and docker_obstacle():
        yield Blocker(name="sandbox", reason=problem, action="run `shellcamp doctor`, and do as it says")
        return
    for image in images:
        try:
            Backend(recipe.sandbox).prepare(Container(image=image))
        except InputError as error:
            reason = str(error).partition("; pass --image")[0]
            action = "start the campaign where a container registry answers, with sandbox.pull on"
            yield Blocker(name="registry", reason=reason, action=action)
            return
