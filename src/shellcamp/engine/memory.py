"""Fit the sampler's cache and the learner's micro-batches to the memory that is free, and waste little of it.

The sizes here are rough, and each takes only a part of what is free. `runs/memory.py` makes the estimates by
which a run is refused before any model is loaded.
"""

import ctypes
import mmap
import os
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shellcamp.core.host import free_memory
from shellcamp.engine.delta_rule import CHUNK_TOKENS
from shellcamp.engine.kernels import kernels_error
from shellcamp.recipe.model import MOST_CACHE_TOKENS
from shellcamp.recipe.training import MOST_MICRO_BATCH_TOKENS

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_MICRO_BATCH_MULTIPLE = 128
_FEWEST_MICRO_BATCH_TOKENS = {"cpu": 128, "cuda": 1024}
_ACTIVATIONS_SHARE = {"cpu": 0.5, "cuda": 0.6}
"""The rest is left for the logits, for the backward pass and for errors of the estimate."""
_MOST_CPU_ACTIVATIONS = 1536 * 2**20
"""The most bytes of a micro-batch's activations on a CPU. A large model is fast even with few tokens."""
IDLE_CACHE_BYTES = 1 << 30
"""On a CPU, finished requests fill the cache only up to this size. Running ones may take all of it."""


def free_bytes(device: torch.device) -> int:
    """Return the bytes that tensors could still take on a device."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return free_memory()


def _widths(network: Any) -> tuple[int, int, int, int]:
    """Return a model's number of layers, and the widths of its hidden state, its keys and its MLP."""
    config = network.config.get_text_config()
    hidden = config.hidden_size
    heads = getattr(config, "num_attention_heads", 1)
    depth = getattr(config, "head_dim", None) or hidden // heads
    keys = (getattr(config, "num_key_value_heads", None) or heads) * depth
    return config.num_hidden_layers, hidden, keys, getattr(config, "intermediate_size", None) or 4 * hidden


def cache_bytes_per_token(network: Any) -> int:
    """Return what the sampler's cache holds for one token: its keys, its values and its last hidden state."""
    layers, hidden, keys, _ = _widths(network)
    size: int = network.dtype.itemsize
    return size * (2 * layers * keys + hidden)


def activation_bytes_per_token(network: Any) -> int:
    """Estimate what a forward pass keeps of one token for the backward pass, without checkpointing."""
    layers, hidden, _, mlp = _widths(network)
    size: int = network.dtype.itemsize
    return size * layers * (14 * hidden + 3 * mlp) + _fallback_bytes_per_token(network)


def _fallback_bytes_per_token(network: Any) -> int:
    """Estimate what the recurrent layers keep in addition, where fla's kernels do not run them."""
    config = network.config.get_text_config()
    if not hasattr(config, "linear_value_head_dim"):  # The model has no recurrent layers.
        return 0
    if network.device.type == "cuda" and not kernels_error():
        return 0
    depth = config.linear_value_head_dim
    per_head = 14 * depth + 3 * depth**2 // CHUNK_TOKENS + 6 * CHUNK_TOKENS
    heads: int = config.layer_types.count("linear_attention") * config.linear_num_value_heads
    return int(torch.float32.itemsize * heads * per_head)


def default_cache_tokens(network: Any) -> int:
    """Return the size of a cache that takes at most half of the free memory."""
    return min(MOST_CACHE_TOKENS, free_bytes(network.device) // 2 // cache_bytes_per_token(network))


def _is_sharded(network: Any) -> bool:
    return isinstance(next(network.parameters()), DTensor)


def _room_for_activations(network: Any, reserved: int) -> int:
    """Return the bytes that stay free once the learner has taken `reserved` more, and the sampler its own."""
    if network.device.type == "cuda" and not _is_sharded(network):
        # There the sampler merges a copy of the weights, and fills its cache.
        reserved += sum(parameter.nbytes for parameter in network.parameters())
        reserved += MOST_CACHE_TOKENS * cache_bytes_per_token(network)
    return max(0, free_bytes(network.device) - reserved)


def default_micro_batch_tokens(network: Any, reserved: int) -> int:
    """Return the size of a micro-batch: the most that needs no checkpointing, and on a CPU half of that.

    `reserved` is the bytes of the gradients and of the optimizer's state, which do not exist yet.
    """
    device = network.device.type
    fitting = most_tokens_without_checkpointing(network, reserved)
    if device == "cpu":
        fitting = min(fitting // 2, _MOST_CPU_ACTIVATIONS // activation_bytes_per_token(network))
    fitting -= fitting % _MICRO_BATCH_MULTIPLE
    return max(_FEWEST_MICRO_BATCH_TOKENS[device], min(fitting, MOST_MICRO_BATCH_TOKENS[device]))


def most_tokens_without_checkpointing(network: Any, reserved: int) -> int:
    """Return the length of a sequence whose activations would take their share of the memory left."""
    room = _room_for_activations(network, reserved) * _ACTIVATIONS_SHARE[network.device.type]
    return int(room // activation_bytes_per_token(network))


def use_expandable_segments() -> None:
    """Let the GPU's allocator grow its segments, unless the user has configured it.

    Every micro-batch has another length, so fixed segments fill up with gaps, until a step that would fit
    runs out of memory. This is not done through the environment, because vLLM's servers would inherit that.
    """
    if not any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def return_freed_memory() -> None:
    """Give the holes between live tensors back to the system. glibc would keep them resident."""
    with suppress(AttributeError):  # Another C library may have no such function.
        ctypes.CDLL(None).malloc_trim(0)


def discard(tensor: Tensor) -> None:
    """Give the memory of a contiguous CPU tensor back to the system. Its content is undefined afterwards."""
    assert tensor.is_cpu and tensor.is_contiguous()
    # Only whole pages go, since the first and the last one may hold other data too.
    start = (tensor.data_ptr() + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
