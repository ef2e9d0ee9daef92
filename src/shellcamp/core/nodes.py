"""Start a learner's ranks or a vLLM server on a node, and choose the network interface that they use there.

A node is a machine that `cluster.launcher` reaches. A launcher such as ssh passes on no environment, so the
user's settings for NCCL, gloo and the model hub are sent along. Like all variables of a `Child`, they travel
on its standard input, so a token is on no command line.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from shellcamp.core.addresses import is_loopback
from shellcamp.core.children import Child

_FORWARDED = re.compile(
    r"(NCCL|TORCH_NCCL|GLOO|FI|HF)_\w+|HUGGING_FACE_HUB_TOKEN|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|TRITON_CACHE_DIR|VLLM_CACHE_ROOT|FLASHINFER_WORKSPACE_BASE|SHELLCAMP_NODE_CACHE",
    re.ASCII,
)
"""Matches the names of the variables that a node gets. `FI_` is for libfabric, which NCCL uses on AWS."""
_OF_ONE_MACHINE = ("NCCL_HOSTID",)
"""These stay behind. With the same id on two machines, NCCL would take them for one."""

# Triton, vLLM and FlashInfer compile into the home folder, which a cluster's nodes often share, and where
# they wait for each other's locks. Code is loaded from the new folder, so it must be this user's own.
_WITH_OWN_COMPILE_CACHE = """cache=${SHELLCAMP_NODE_CACHE:-/var/tmp}/shellcamp-compiled-$UID
if mkdir -p -m 700 -- "$cache" && [ -O "$cache" ] && [ ! -L "$cache" ]; then
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton} VLLM_CACHE_ROOT=${VLLM_CACHE_ROOT:-$cache/vllm}
  export FLASHINFER_WORKSPACE_BASE=${FLASHINFER_WORKSPACE_BASE:-$cache/flashinfer}
else
  echo "$cache is not a folder of this user's, so compiled kernels go to their usual places" >&2
fi
exec "$@"
"""


def start_on_node(
    argv: Sequence[str], log: Path, *, env: Mapping[str, str], host: str, launcher: Sequence[str]
) -> Child:
    """Start a program on `host`, with the user's variables, then `env`, and a compile cache on its own disk.

    An empty `host` is this machine, where the program simply inherits our environment.
    """
    if not host:
        return Child(argv, log, env=env)
    forwarded = {
        name: value
        for name, value in os.environ.items()
        if _FORWARDED.fullmatch(name) and name not in _OF_ONE_MACHINE
    }
    wrapped = ["bash", "--norc", "-c", _WITH_OWN_COMPILE_CACHE, "shellcamp", *argv]
    return Child(wrapped, log, env={**forwarded, **env}, host=host, launcher=launcher)


def interface_variables(address: str) -> dict[str, str]:
    """Return the variables that put gloo and NCCL on the interface that has this IP address of this machine.

    By itself, gloo listens where the machine's name resolves to, which is often loopback, and NCCL takes the
    first interface that it likes. An interface that the user has named is kept, except that a run on loopback
    stays on loopback.
    """
    if is_loopback(address):
        return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    interface = interface_with(address)
    if not interface:
        return {}
    # Without "=", NCCL takes the name as a prefix, so that eth1 would stand for eth10 too.
    chosen = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return {name: os.environ.get(name) or value for name, value in chosen.items()}


def interface_with(address: str) -> str | None:
    """Return the name of this machine's network interface that has an IP address, if one has it."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return interface
    return None
