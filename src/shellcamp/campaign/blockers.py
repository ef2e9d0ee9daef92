"""What keeps this host from training at all. It is checked before any task or model is fetched."""

import shutil
from collections.abc import Iterator

from shellcamp.campaign.space import Space
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.task import Container
from shellcamp.core.trials import Blocker
from shellcamp.evals.command import require_torch
from shellcamp.recipe import Recipe
from shellcamp.sandbox.backend import Backend, choose_backend, docker_obstacle, native_obstacle
from shellcamp.sandbox.native import gpus


def of_host(space: Space) -> Iterator[Blocker]:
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
