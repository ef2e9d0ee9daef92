"""Work out where each vLLM server runs, on which GPUs, and with which command. Nothing is started here."""

import os
import socket
from collections import Counter
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from shellcamp.core.addresses import is_loopback
from shellcamp.core.errors import InputError
from shellcamp.core.nodes import interface_variables, interface_with
from shellcamp.recipe import ClusterSettings, ModelSettings, Recipe, VllmSettings
from shellcamp.vllm.checks import LORA_RANKS, root_url

SERVED_MODEL_NAME = "policy"
"""The name under which the servers that we start serve their whole model."""
_MOST_ADAPTERS = 8
"""The most adapters in one batch. Requests for a further adapter wait in the server."""


@dataclass(frozen=True)
class ServerRequirements:
    """What a run or an evaluation asks of its servers."""

    model: str
    """A whole model, by hub name or folder."""
    context: int
    training: bool = False
    """Whether a learner runs beside the servers and sends them new weights."""
    lora_rank: int = 0
    """The rank of the adapters that the servers will get. It is 0 if they get none."""
    nccl: bool = False
    """Whether whole weights will arrive by an NCCL broadcast."""
    multimodal: bool = False
    """Whether the language model is one part of a multimodal model."""
    beside: Recipe | None = None
    """For a teacher's servers, the recipe of the run, whose learner and servers keep their GPUs."""


@dataclass(frozen=True)
class Launch:
    """How to start one server. Its port and its key are added at each start."""

    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    host: str = ""
    """The machine that it runs on, as the launcher takes it. It is empty for this machine."""
    launcher: tuple[str, ...] = ()
    """The command, such as ssh or srun, that runs a program on `host`. It comes from `cluster.launcher`."""
    address: str = "127.0.0.1"
    """The name or address at which clients reach the server."""


def launches(recipe: Recipe, needs: ServerRequirements) -> list[Launch]:
    """Plan all servers of a recipe. On each machine they take the first GPUs that the learner leaves free."""
    vllm = recipe.vllm
    assert vllm
    taken = _learner_gpus(recipe) if needs.training and not vllm.share_gpu else {}
    if needs.beside:
        taken = _gpus_of_run(needs.beside)
    lag = recipe.rl.lag if needs.training and recipe.rl else 0
    planned = []
    for node in vllm.hosts or [""] * vllm.nodes:
        machine = _machine(recipe.cluster, node)
        host = node if machine else ""  # Letter case matters in a user's name, and to a launcher.
        address = _address(recipe, needs, host)
        # A machine's own name often resolves to loopback there, so a remote server listens on all addresses.
        listen_on = "0.0.0.0" if host else address
        for _ in range(vllm.servers):
            gpus = _take_gpus(taken.setdefault(machine, set()), vllm.tensor_parallel)
            env = _environment(vllm, needs) | _nccl_interface(recipe, needs, host)
            if recipe.model.device != "cpu":
                env["CUDA_VISIBLE_DEVICES"] = _visible_devices(gpus, host)
            argv = (*_command(vllm, recipe.model, needs, lag), "--host", listen_on)
            planned.append(Launch(argv, env, host, recipe.cluster.launcher, address))
    return planned


def check_broadcast_network(recipe: Recipe) -> None:
    """Refuse a layout in which the learner's first rank and some server could not meet for a broadcast.

    NCCL's id names the address at which that rank listens, and a server that cannot reach it just waits.
    Nothing is looked up or contacted here.
    """
    vllm, learner, cluster = recipe.vllm, recipe.learner, recipe.cluster
    assert vllm
    url_hosts = [urlsplit(root_url(url)).hostname or "" for url in vllm.urls]
    if learner.has_ranks and is_loopback(cluster.host):
        for host in (*vllm.hosts, *url_hosts):
            if not _is_here(cluster, host):
                raise InputError(
                    f"cluster.host = {cluster.host!r} keeps the learner's NCCL on loopback, which the vLLM "
                    f"server on {host} cannot reach; give this machine's address, or set "
                    "vllm.transfer = 'files' if the server sees the run's folder"
                )
    elif learner.hosts and not _is_here(cluster, learner.hosts[0]):
        for host in url_hosts:
            if is_loopback(host):
                raise InputError(
                    f"vllm.urls names {host}, but the learner on {learner.hosts[0]} calls the servers for "
                    "each broadcast; give an address that both machines reach"
                )


def _is_here(cluster: ClusterSettings, host: str) -> bool:
    """Tell whether a host is this machine, by any of its addresses, or by its name with any domain."""
    host = host.rpartition("@")[2]
    if is_loopback(host) or host == "0.0.0.0" or interface_with(host):
        return True
    return not (_machine(cluster, host) and _machine(cluster, host.partition(".")[0]))


def _machine(cluster: ClusterSettings, host: str) -> str:
    """Return a name by which to compare hosts: empty for this machine, and otherwise in lower case."""
    name = socket.gethostname().lower()
    here = ("localhost", "127.0.0.1", cluster.host.lower(), name, name.partition(".")[0])
    return "" if host.lower() in here else host.lower()


def _address(recipe: Recipe, needs: ServerRequirements, host: str) -> str:
    """Return the address at which a server on this host is reached."""
    if host:
        return host.rpartition("@")[2]
    # The learner's first rank makes the calls of a broadcast, perhaps from another machine.
    if needs.nccl and recipe.learner.hosts and _machine(recipe.cluster, recipe.learner.hosts[0]):
        return recipe.cluster.host
    return "127.0.0.1"


def _learner_gpus(recipe: Recipe) -> dict[str, set[int]]:
    """Return the indices of the GPUs that the learner takes on each machine."""
    learner = recipe.learner
    nodes = Counter(_machine(recipe.cluster, host) for host in learner.hosts or [""] * learner.nodes)
    _, _, device_index = recipe.model.device.partition(":")
    if learner.world_size == 1 and device_index:
        return {machine: {int(device_index)} for machine in nodes}
    return {machine: set(range(count * learner.ranks)) for machine, count in nodes.items()}


def _gpus_of_run(recipe: Recipe) -> dict[str, set[int]]:
    """Return the indices of the GPUs that a run's learner and its own servers take on each machine."""
    taken = _learner_gpus(recipe)
    vllm = recipe.vllm
    if vllm and not vllm.urls:
        of_servers = {} if vllm.share_gpu else taken
        for node in vllm.hosts or [""] * vllm.nodes:
            machine = _machine(recipe.cluster, node)
            gpus = _take_gpus(of_servers.setdefault(machine, set()), vllm.servers * vllm.tensor_parallel)
            taken.setdefault(machine, set()).update(gpus)
    return taken


def _take_gpus(taken: set[int], count: int) -> list[int]:
    """Return the lowest `count` indices that are not `taken`, and add them to that set."""
    free = [index for index in range(len(taken) + count) if index not in taken]
    gpus = free[:count]
    taken.update(gpus)
    return gpus


def _visible_devices(gpus: list[int], host: str) -> str:
    """Return a server's CUDA_VISIBLE_DEVICES. On this machine, the indices count within our own value."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if host or visible is None:
        return ",".join(map(str, gpus))
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if max(gpus) >= len(names):
        raise InputError(
            f"CUDA_VISIBLE_DEVICES = {visible!r} leaves no GPU for a vLLM server; "
            "show more, start fewer servers, or set vllm.share_gpu"
        )
    return ",".join(names[index] for index in gpus)


def _nccl_interface(recipe: Recipe, needs: ServerRequirements, host: str) -> dict[str, str]:
    """Put the NCCL of a server on this machine on the ranks' network, since a broadcast joins the two."""
    if host or not (needs.nccl and recipe.learner.has_ranks):
        return {}
    variables = interface_variables(recipe.cluster.host)
    return {name: value for name, value in variables.items() if name.startswith("NCCL_")}


def _command(vllm: VllmSettings, model: ModelSettings, needs: ServerRequirements, lag: int) -> list[str]:
    """Return the `vllm serve` command, without the host and the port."""
    options: dict[str, object] = {
        "served-model-name": SERVED_MODEL_NAME,
        "dtype": model.dtype,
        "max-model-len": needs.context,
        "tensor-parallel-size": vllm.tensor_parallel,
        "gpu-memory-utilization": vllm.gpu_memory,
        "logprobs-mode": "processed_logprobs",  # These come after the temperature, as the learner's do.
        "generation-config": "vllm",  # Otherwise the model's own sampling defaults would apply.
    }
    flags = ["enable-prefix-caching", "disable-uvicorn-access-log"]
    if model.trust_remote_code:
        flags.append("trust-remote-code")
    if needs.multimodal:
        flags.append("language-model-only")
    if model.device == "cpu":
        # On a CPU, vLLM 0.32 dies if the prompt of a request with a seed is read in parts.
        flags.append("no-enable-chunked-prefill")
    elif needs.training and vllm.share_gpu:
        flags.append("enable-sleep-mode")
    if model.dtype != "float32":
        options["hf-overrides"] = '{"head_dtype": "float32"}'
    if needs.nccl:
        options["weight-transfer-config"] = '{"backend": "nccl"}'
    if needs.lora_rank:
        if needs.lora_rank > LORA_RANKS[-1]:
            raise InputError(f"the adapters add up to rank {needs.lora_rank}, too much for vLLM; merge one")
        flags.append("enable-lora")
        options["max-lora-rank"] = min(rank for rank in LORA_RANKS if rank >= needs.lora_rank)
        options["max-loras"] = min(1 + lag, _MOST_ADAPTERS)
    argv = [*vllm.command, "serve", needs.model]
    for name, value in options.items():
        argv += [f"--{name}", str(value)]
    argv += [f"--{flag}" for flag in flags]
    return [*argv, *vllm.arguments]


def _environment(vllm: VllmSettings, needs: ServerRequirements) -> dict[str, str]:
    """Return the variables that every server gets. Its telemetry is off."""
    env = dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1")
    env["VLLM_HOST_IP"] = "127.0.0.1"  # This is for the sockets between a server's own processes.
    if needs.lora_rank:
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    # The development routes can call into the workers, so they are on only for sleep and for whole weights.
    if needs.training and (vllm.share_gpu or not needs.lora_rank):
        env["VLLM_SERVER_DEV_MODE"] = "1"
    return env
