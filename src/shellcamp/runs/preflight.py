"""Find what a recipe needs of its machines and they lack: GPUs, vLLM, fla, and one version of NCCL.

`run` refuses to start without them, before it fetches a task or builds an image. A dry run only warns, since
it is often made on another machine, and it asks no machine but this one. A campaign records them as blockers.

fla is flash-linear-attention, whose kernels Qwen3.5's recurrent layers need on a GPU. NCCL carries whole
weights from the learner to vLLM. `vllm/installs.py` does the asking.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shellcamp.core.errors import InputError, ModelError, ShellcampError
from shellcamp.core.extras import require_extra
from shellcamp.evals.model import require_torch
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import for_teacher, teacher_servers
from shellcamp.recipe.training import MOST_CONTEXT_WITHOUT_KERNELS
from shellcamp.runs.shapes import context_of, find_shape
from shellcamp.sandbox.backend import choose_backend, docker_obstacle, native_obstacle
from shellcamp.vllm import installs
from shellcamp.vllm.installs import Machine, NoReport
from shellcamp.vllm.launch import check_broadcast_network
from shellcamp.vllm.server import VllmServer

logger = logging.getLogger(__name__)
GPU = "GPU"
"""The name of a shortfall of GPUs."""
_HEALTH_SECONDS = 30


@dataclass(frozen=True)
class Shortfall:
    """Something that a run needs, and that one of its machines lacks."""

    name: str
    reason: str
    action: str
    """What the user can do about it."""
    stops_run: bool = True
    """Whether the run would surely fail. Otherwise it would be slower, or the check cannot be sure."""

    def __str__(self) -> str:
        return f"{self.reason}; {self.action}"


def require_machines(recipe: Recipe) -> None:
    """Refuse a run whose machines lack something, with all that they lack, and warn of lesser shortfalls."""
    found = machine_shortfalls(recipe, other_hosts=True)
    for shortfall in found:
        if not shortfall.stops_run:
            logger.warning("%s", shortfall)
    if fatal := [str(shortfall) for shortfall in found if shortfall.stops_run]:
        raise InputError("\n".join(fatal))


def basic_shortfalls(recipe: Recipe) -> Iterator[Shortfall]:
    """Yield what this machine lacks of torch, Ray and sandboxes. A run meets these at once by itself."""
    try:
        require_torch()
    except ShellcampError as error:
        yield Shortfall("torch", str(error).partition(";")[0], "install the `train` extra")
    if recipe.ray:  # The sandboxes then run on Ray's nodes.
        try:
            require_extra("ray", "[ray]", "ray")
        except ShellcampError as error:
            yield Shortfall("ray", str(error).partition(";")[0], "install the `ray` extra")
    elif problem := _sandbox_problem(recipe):
        yield Shortfall("sandbox", problem, "run `shellcamp doctor`, and do as it says")


def _sandbox_problem(recipe: Recipe) -> str | None:
    """Return the reason why the recipe's sandboxes cannot start on this host, if there is one."""
    # The user's own environment class, or a remote server of OpenEnv's protocol, may need no sandbox here.
    if recipe.rollout.environment or recipe.tasks.openenv:
        return None
    backend = choose_backend(recipe.sandbox.backend)
    if backend == "native":
        return native_obstacle()
    if backend == "docker":
        return docker_obstacle()
    return None


def machine_shortfalls(recipe: Recipe, *, other_hosts: bool) -> list[Shortfall]:
    """Ask the machines of the learner and of the vLLM servers for what the recipe needs of them.

    Without `other_hosts`, only this machine is asked, and nothing is sent over the network.
    """
    served = _served_models(recipe)
    used = list(gpus_by_machine(recipe))
    for own in served.values():
        used += installs.server_machines(own)
    machines = [machine for machine in dict.fromkeys(used) if other_hosts or not machine.host]
    found: list[Shortfall] = []
    with ThreadPoolExecutor(max(1, len(machines))) as threads:
        for of_machine in threads.map(partial(_ask_machine, recipe, online=other_hosts), machines):
            found += of_machine
    if other_hosts:
        for table, own in served.items():
            found += asyncio.run(_silent_servers(table, own))
    # Versions can be compared only once every program is found, and only among machines that may be asked.
    are_all_found = not any(shortfall.name in ("vLLM", "host") and shortfall.stops_run for shortfall in found)
    found += _nccl_shortfalls(recipe, may_compare=are_all_found and len(machines) == len(set(used)))
    return found


def _served_models(recipe: Recipe) -> dict[str, Recipe]:
    """Return a recipe for each model that vLLM serves, by the name of the table that sets up its servers."""
    served = {"vllm": recipe} if recipe.vllm else {}
    if teacher_servers(recipe):
        served["teacher.vllm"] = for_teacher(recipe)
    return served


def gpus_by_machine(recipe: Recipe) -> Counter[Machine]:
    """Count the GPUs that the learner and the vLLM servers take on each machine, if they run on GPUs."""
    needed: Counter[Machine] = Counter()
    if recipe.model.device != "cpu":
        for machine in installs.learner_machines(recipe):
            needed[machine] += recipe.learner.ranks
    for own in _served_models(recipe).values():
        if own.vllm and own.model.device != "cpu":
            of_servers = Counter(installs.server_machines(own) * own.vllm.tensor_parallel)
            is_shared = own is recipe and own.vllm.share_gpu
            needed = needed | of_servers if is_shared else needed + of_servers
    return needed


def _ask_machine(recipe: Recipe, machine: Machine, *, online: bool) -> list[Shortfall]:
    """Return what one machine lacks. With `online`, the hub may be asked for the model's type."""
    found: list[Shortfall] = []
    try:
        needed = gpus_by_machine(recipe)[machine]
        present = machine.gpu_count() if needed else 0
        is_surely_cuda = bool(present) or recipe.model.device.startswith("cuda")
        # With `model.device = "auto"` a run may be meant for a CPU, but hardly one that has vLLM.
        if needed and (is_surely_cuda or recipe.vllm):
            found += _gpu_shortfalls(machine, needed, present)
            if machine in installs.learner_machines(recipe):
                found += _fla_shortfalls(recipe, machine, is_surely_cuda=is_surely_cuda, online=online)
        found += _vllm_shortfalls(recipe, machine)
    except NoReport as error:
        action = "check cluster.launcher and that host" if machine.host else "mend that install"
        found.append(Shortfall("host", str(error), action))
    return found


def _gpu_shortfalls(machine: Machine, needed: int, present: int) -> Iterator[Shortfall]:
    if needed > present:
        noun = "GPU" if needed == 1 else "GPUs"
        yield Shortfall(
            GPU,
            f"the recipe needs {needed} NVIDIA {noun} {machine.where}, and nvidia-smi shows {present}",
            "use a machine that has them, or lower learner.ranks, learner.sequence_parallel and vllm.servers",
            stops_run=present > 0,  # PyTorch may see GPUs that `nvidia-smi` does not, such as AMD's.
        )


def _fla_shortfalls(
    recipe: Recipe, machine: Machine, *, is_surely_cuda: bool, online: bool
) -> Iterator[Shortfall]:
    name = recipe.model.name
    shape = find_shape(name, download=online)
    needs_fla = shape.needs_fla if shape else "qwen3.5" in name.lower()
    if needs_fla and (problem := machine.fla_problem()):
        yield Shortfall(
            "fla",
            f"{name} needs flash-linear-attention (fla) on a GPU, and {machine.where} it {problem}",
            installs.INSTALL_FLA,
            stops_run=is_surely_cuda and context_of(recipe, shape) > MOST_CONTEXT_WITHOUT_KERNELS,
        )


def _vllm_shortfalls(recipe: Recipe, machine: Machine) -> Iterator[Shortfall]:
    """Yield what is wrong with the vLLM of each model that has servers on a machine."""
    asked = set()
    for table, own in _served_models(recipe).items():
        if not own.vllm or machine not in installs.server_machines(own) or own.vllm.command in asked:
            continue
        asked.add(own.vllm.command)
        install = machine.vllm_install(own.vllm.command)
        if install is None:
            reason = f"{table}.command: {' '.join(own.vllm.command)!r} was not found {machine.where}"
            yield Shortfall("vLLM", reason, f"install vLLM, or set {table}.command or {table}.urls")
        elif install.vllm and installs.is_older(install.vllm, installs.OLDEST_VLLM):
            reason = f"vLLM {machine.where} has version {install.vllm}"
            # A build from source may give itself any version.
            yield Shortfall("vLLM", reason, f"install {installs.OLDEST_VLLM} or later", stops_run=False)


async def _silent_servers(table: str, recipe: Recipe) -> list[Shortfall]:
    """Return a shortfall for each server of `vllm.urls` that fails its health check."""
    found = []
    for url in recipe.vllm.urls if recipe.vllm else ():
        server = VllmServer(url, Path(), _HEALTH_SECONDS)
        try:
            await server.call("/health")
        except ModelError as error:
            found.append(Shortfall("vLLM", str(error), f"start that server, or correct {table}.urls"))
        finally:
            await server.close()
    return found


def _nccl_shortfalls(recipe: Recipe, *, may_compare: bool) -> Iterator[Shortfall]:
    """Yield what keeps whole weights from going by NCCL, where the recipe would send them so.

    `may_compare` says that the machines may be asked for their versions of it.
    """
    vllm = recipe.vllm
    if not vllm or vllm.transfer == "files" or not installs.could_broadcast(recipe):
        return
    is_demanded = vllm.transfer == "nccl"
    obstacle = installs.nccl_obstacle(recipe) if may_compare else None
    remedy = "install one version of PyTorch for both"
    if obstacle and not is_demanded:
        if not obstacle.is_certain:
            remedy = "if you know that the versions are equal, set vllm.transfer = 'nccl'"
        reason = f"{obstacle.reason}, so weights will go as files, which is slower"
        yield Shortfall("NCCL", reason, remedy, stops_run=False)
        return
    if obstacle and obstacle.is_certain:
        reason = f"vllm.transfer = 'nccl' needs equal versions, but {obstacle.reason}"
        yield Shortfall("NCCL", reason, f"{remedy}, or set it to 'auto'")
    if vllm.urls:
        reason = "the NCCL of the servers in vllm.urls cannot be seen, and must have the learner's version"
        yield Shortfall("NCCL", reason, "if it differs, set vllm.transfer = 'files'", stops_run=False)
    try:
        check_broadcast_network(recipe)
    except InputError as error:
        reason, _, action = str(error).partition("; ")
        has_gpus = bool(recipe.learner.hosts or Machine().gpu_count())  # Without any, `auto` sends files.
        yield Shortfall("NCCL", reason, action, stops_run=is_demanded or has_gpus)
