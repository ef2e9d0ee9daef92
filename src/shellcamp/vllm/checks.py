"""What can be told about a recipe's `[vllm]` table before anything starts."""

import re

import httpx

from shellcamp.core.errors import InputError
from shellcamp.recipe import Recipe, VllmSettings

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # The sizes that vLLM takes for its adapter slots.
_SECRET = re.compile(r"--api[-_]key|--hf[-_]token|[A-Z0-9_]*(_KEY|_TOKEN|_SECRET|PASSWORD)(?==)")
_OURS = re.compile(r"--(host|port|uds|model|served[-_]model[-_]name|api[-_]server[-_]count)(?==|$)")
_PARALLEL = re.compile(r"(-[tpd]p|--(tensor|pipeline|data)[-_]parallel[-_]size)(?==|$)")


def check(recipe: Recipe) -> None:
    """For a run. No message repeats a value that may hold a secret."""
    if not (vllm := recipe.vllm):
        return
    check_servers(vllm)
    rank = recipe.learner.lora_rank
    if vllm.share_gpu and recipe.rl and recipe.rl.lag:
        raise InputError(
            f"rl.lag = {recipe.rl.lag} samples while the learner steps, but with vllm.share_gpu they take "
            "turns; set rl.lag = 0, or give the servers their own GPUs"
        )
    if vllm.transfer == "nccl" and (rank or vllm.share_gpu or recipe.model.device == "cpu"):
        raise InputError(
            "vllm.transfer = 'nccl' needs learner.lora_rank = 0 and a learner on GPUs of its own; use 'auto'"
        )
    if rank > LORA_RANKS[-1]:
        raise InputError(f"learner.lora_rank = {rank}, but vLLM takes at most {LORA_RANKS[-1]}; lower it")


def check_servers(vllm: VllmSettings) -> None:
    """For an evaluation too."""
    if len({root_url(url) for url in vllm.urls}) < len(vllm.urls):
        raise InputError("vllm.urls names a server twice; remove one")
    if vllm.urls and vllm.hosts:
        raise InputError("vllm.urls names running servers, and vllm.hosts where to start some; remove one")
    if vllm.hosts and len(vllm.hosts) != vllm.nodes:
        raise InputError(f"vllm.hosts has {len(vllm.hosts)} names, but vllm.nodes = {vllm.nodes}; match them")
    for host in vllm.hosts:
        if not re.fullmatch(r"\w[\w.-]*(@\w[\w.-]*)?", host, re.A):
            raise InputError(f"vllm.hosts: {host!r} is no host; give a name or an IPv4 address")
    for word in (*vllm.command, *vllm.arguments):
        if found := _SECRET.match(word):
            raise InputError(
                f"vllm: {found[0]} would be stored with the run; remove it, and export the secret instead"
            )
    for word in vllm.arguments:
        if found := _OURS.match(word):
            raise InputError(f"vllm.arguments: shellcamp sets {found[0]} itself; remove it")
        if found := _PARALLEL.match(word):
            raise InputError(
                f"vllm.arguments: {found[0]} takes GPUs; use vllm.tensor_parallel or vllm.servers"
            )


def root_url(url: str) -> str:
    """Without `/v1`, since the routes for weights lie beside it."""
    if "@" in url or "?" in url:
        raise InputError("vllm.urls would be stored with its password or query; put a key in $VLLM_API_KEY")
    try:
        parsed = httpx.URL(url.strip())
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 65536:
            return str(parsed).rstrip("/").removesuffix("/v1")
    except httpx.InvalidURL:
        pass
    raise InputError(f"vllm.urls: {url!r} is no URL; write it as http://HOST:PORT")
