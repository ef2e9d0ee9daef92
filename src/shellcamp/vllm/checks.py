"""Check a recipe's `[vllm]` table before anything starts. No message repeats a value that may be a secret."""

import re

import httpx

from shellcamp.core.errors import InputError
from shellcamp.recipe import Recipe, VllmSettings

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM accepts for `--max-lora-rank`."""

_SECRET = re.compile(r"--api[-_]key|--hf[-_]token|[A-Z0-9_]*(_KEY|_TOKEN|_SECRET|PASSWORD)(?==)")
"""Matches the name in an option that takes a secret, or in an assignment such as `HF_TOKEN=...`."""
_RESERVED_OPTION = re.compile(
    r"--(host|port|uds|model|served[-_]model[-_]name|api[-_]server[-_]count)(?==|$)"
)
"""Matches an option that decides where and under which name a server answers, alone or before `=`."""
_PARALLEL_OPTION = re.compile(r"(-[tpd]p|--(tensor|pipeline|data)[-_]parallel[-_]size)(?==|$)")
"""Matches an option that makes a server take more GPUs, alone or before `=`."""
_HOST = re.compile(r"\w[\w.-]*(@\w[\w.-]*)?", re.ASCII)
"""Matches HOST or USER@HOST."""


def check(recipe: Recipe) -> None:
    """Refuse a `[vllm]` table that is wrong in itself, or that does not fit the recipe's training."""
    vllm = recipe.vllm
    if not vllm:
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
    """Refuse a `[vllm]` table that is wrong in itself. An evaluation needs only this check."""
    if len({root_url(url) for url in vllm.urls}) < len(vllm.urls):
        raise InputError("vllm.urls names a server twice; remove one")
    if vllm.urls and vllm.hosts:
        raise InputError("vllm.urls names running servers, and vllm.hosts where to start some; remove one")
    if vllm.hosts and len(vllm.hosts) != vllm.nodes:
        raise InputError(f"vllm.hosts has {len(vllm.hosts)} names, but vllm.nodes = {vllm.nodes}; match them")
    for host in vllm.hosts:
        if not _HOST.fullmatch(host):
            raise InputError(f"vllm.hosts: {host!r} is no host; give a name or an IPv4 address")
    for word in (*vllm.command, *vllm.arguments):
        if found := _SECRET.match(word):
            raise InputError(
                f"vllm: {found[0]} would be stored with the run; remove it, and export the secret instead"
            )
    for word in vllm.arguments:
        if found := _RESERVED_OPTION.match(word):
            raise InputError(f"vllm.arguments: shellcamp sets {found[0]} itself; remove it")
        if found := _PARALLEL_OPTION.match(word):
            raise InputError(
                f"vllm.arguments: {found[0]} takes GPUs; use vllm.tensor_parallel or vllm.servers"
            )


def root_url(url: str) -> str:
    """Check a server's URL and return it without `/v1`, since the routes for weights are not below that."""
    if "@" in url or "?" in url:
        raise InputError("vllm.urls would be stored with its password or query; put a key in $VLLM_API_KEY")
    try:
        parsed = httpx.URL(url.strip())
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 65536:
            return str(parsed).rstrip("/").removesuffix("/v1")
    except httpx.InvalidURL:
        pass
    raise InputError(f"vllm.urls: {url!r} is no URL; write it as http://HOST:PORT")
