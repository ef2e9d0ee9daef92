"""What this processor can do at best, and how much of it a model's matrix products need."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shellcamp.engine.linear import pack_weight, product, suits_onednn


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """Return the shortest time of several runs."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def peak_flops(dtype: torch.dtype) -> float:
    """Return the speed of the best square product that any of PyTorch's libraries and layouts reaches."""
    speeds = []
    for size in (1024, 2048):
        square = torch.randn(size, size).to(dtype)
        ways = [partial(product, square, square), partial(torch.nn.functional.linear, square, square)]
        if suits_onednn(square):
            ways.append(partial(product, square, pack_weight(square)))
        speeds += [2 * size**3 / seconds(way, 5) for way in ways]
    return max(speeds)


def memory_speed() -> float:
    """Return the bytes a second at which all cores together read a gigabyte."""
    numbers = torch.ones(1 << 28)
    return numbers.nbytes / min(seconds(numbers.sum, 5), seconds(partial(torch.dot, numbers, numbers), 5))


def layer_weights(network: Any) -> int:
    """Count the weights of the matrices in a dense model's layers, without adapters."""
    config = network.config
    depth = network.base_model.layers[0].self_attn.head_dim
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
    return config.num_hidden_layers * config.hidden_size * (heads * depth + 3 * config.intermediate_size)


def attention_flops(network: Any, pairs: int) -> int:
    """Return the FLOPs of a forward pass through attention, for so many pairs of a query and a key."""
    config = network.config
    width = config.num_attention_heads * network.base_model.layers[0].self_attn.head_dim
    return 4 * config.num_hidden_layers * width * pairs
