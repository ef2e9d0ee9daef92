"""Where each server runs, and with which command."""

import os
import socket
from collections import Counter
from dataclasses import dataclass, field

from shellcamp.core.errors import InputError
from shellcamp.recipe import ClusterSettings, LearnerSettings, ModelSettings, Recipe, VllmSettings
from shellcamp.vllm.checks import LORA_RANKS

MODEL = "policy"
_MOST_ADAPTERS = 8  # In one batch. Requests for a further one wait in the server.


@dataclass(frozen=True)
class ServerRequirements:
    """What a run or an evaluation asks of its servers."""

    model: str
    """A whole model, by hub name or folder."""
    context: int
    training: bool = False
    lora_rank: int = 0
    nccl: bool = False
    wrapped: bool = False
    """The language model is one part of a multimodal one."""


@dataclass(frozen=True)
class Launch:
    """One server, but for its port and key."""

    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    host: str = ""
    """Empty for this machine."""
    launcher: tuple[str, ...] = ()
    address: str = "127.0.0.1"


def launches(recipe: Recipe, needs: ServerRequirements) -> list[Launch]:
    vllm = recipe.vllm
    assert vllm
    taken = _learner_gpus(recipe) if needs.training and not vllm.share_gpu else {}
    # The learner's first rank makes the calls of a broadcast, perhaps from another machine.
    seen = needs.nccl and recipe.learner.hosts and _remote(recipe.cluster, recipe.learner.hosts[0])
    lag = recipe.rl.lag if needs.training and recipe.rl else 0
    result = []
    for given in (each for each in vllm.hosts or [""] * vllm.nodes for _ in range(vllm.servers)):
        name = _remote(recipe.cluster, given)
        host = given if name else ""  # Letter case matters in a user's name, and to a launcher.
        used = taken.setdefault(name, set())
        gpus = [n for n in range(len(used) + vllm.tensor_parallel) if n not in used][: vllm.tensor_parallel]
        used.update(gpus)
        env = _environment(vllm, needs) | _interface(recipe.learner, recipe.cluster, needs, host)
        if recipe.model.device != "cpu":
            env["CUDA_VISIBLE_DEVICES"] = _devices(gpus, host)
        address = host.rpartition("@")[2] or (recipe.cluster.host if seen else "127.0.0.1")
        # A machine's own name often resolves to loopback there.
        argv = (*_command(vllm, recipe.model, needs, lag), "--host", "0.0.0.0" if host else address)
        result.append(Launch(argv, env, host, recipe.cluster.launcher, address))
    return result


def _remote(cluster: ClusterSettings, host: str) -> str:
    name = socket.gethostname().lower()
    here = ("localhost", "127.0.0.1", cluster.host.lower(), name, name.partition(".")[0])
    return "" if host.lower() in here else host.lower()


def _learner_gpus(recipe: Recipe) -> dict[str, set[int]]:
    learner = recipe.learner
    nodes = Counter(_remote(recipe.cluster, host) for host in learner.hosts or [""] * learner.nodes)
    if learner.ranks == learner.nodes == 1 and (index := recipe.model.device.partition(":")[2]):
        return {host: {int(index)} for host in nodes}
    return {host: set(range(count * learner.ranks)) for host, count in nodes.items()}


def _devices(gpus: list[int], host: str) -> str:
    visible = "" if host else os.environ.get("CUDA_VISIBLE_DEVICES")
    if host or visible is None:
        return ",".join(map(str, gpus))
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if max(gpus) >= len(names):
        raise InputError(
            f"CUDA_VISIBLE_DEVICES = {visible!r} leaves no GPU for a vLLM server; "
            "show more, start fewer servers, or set vllm.share_gpu"
        )
    return ",".join(names[index] for index in gpus)


def _interface(
    learner: LearnerSettings, cluster: ClusterSettings, needs: ServerRequirements, host: str
) -> dict[str, str]:
    """Ranks that meet on loopback keep NCCL there too, and a broadcast needs both sides on one network."""
    several = learner.world_size > 1
    if not (needs.nccl and several and cluster.host.startswith(("127.", "localhost"))):
        return {}
    if host:
        raise InputError(
            f"cluster.host = {cluster.host!r}, which {host} cannot reach; give this machine's address"
        )
    return {"NCCL_SOCKET_IFNAME": "lo"}


def _command(vllm: VllmSettings, model: ModelSettings, needs: ServerRequirements, lag: int) -> list[str]:
    options: dict[str, object] = {
        "served-model-name": MODEL,
        "dtype": model.dtype,
        "max-model-len": needs.context,
        "tensor-parallel-size": vllm.tensor_parallel,
        "gpu-memory-utilization": vllm.gpu_memory,
        "logprobs-mode": "processed_logprobs",  # After temperature, like the learner's.
        "generation-config": "vllm",  # Or the model's own sampling defaults would apply.
    }
    flags = ["enable-prefix-caching", "disable-uvicorn-access-log"]
    flags += ["language-model-only"] * needs.wrapped
    flags += ["enable-sleep-mode"] * (needs.training and vllm.share_gpu and model.device != "cpu")
    # On a CPU, vLLM 0.32 dies if the prompt of a request with a seed is read in parts.
    flags += ["no-enable-chunked-prefill"] * (model.device == "cpu")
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
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return [*vllm.command, "serve", needs.model, *words, *(f"--{flag}" for flag in flags), *vllm.arguments]


def _environment(vllm: VllmSettings, needs: ServerRequirements) -> dict[str, str]:
    env = dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1")
    env["VLLM_HOST_IP"] = "127.0.0.1"  # For the sockets between a server's own processes.
    # A launcher such as ssh passes on no environment.
    env |= {name: os.environ[name] for name in ("HF_HOME", "HF_HUB_OFFLINE") if name in os.environ}
    if needs.lora_rank:
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    # These routes can call into the workers, so they exist only where they are needed.
    if needs.training and (vllm.share_gpu or not needs.lora_rank):
        env["VLLM_SERVER_DEV_MODE"] = "1"
    return env
