"""Decide when a GPU runs Triton kernels: flash-linear-attention's (fla), and those that PyTorch compiles.

The `gpu` extra installs them. Without it, and on short inputs, the same work runs as plain operations.
"""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

FEWEST_KERNEL_TOKENS = 1024
"""Shorter inputs use plain operations, so a small run never waits for a compiler.

fla also tunes each kernel on its first input and keeps that choice on disk, so that input must not be tiny.
"""


@cache
def kernels_error() -> str:
    """Return why fla's kernels cannot be imported, or an empty text if they can."""
    try:
        import_module("fla.modules.causal_conv1d")
        import_module("fla.ops.gated_delta_rule")
    except Exception as error:  # A mismatch with Triton or CUDA can raise almost anything.
        return f"{type(error).__name__}: {error}"
    return ""


def uses_kernels(tensor: Tensor) -> bool:
    """Tell whether Triton kernels should work on this tensor, whose first axis is that of the tokens."""
    return tensor.is_cuda and len(tensor) >= FEWEST_KERNEL_TOKENS and not kernels_error()


def send(array: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to a device. Unlike a plain `to`, this does not wait for a GPU's queued work."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@cache
def compile_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function's compiled form. This is put off until it is needed, since it imports much."""
    return torch.compile(function)


def fused(function: F) -> F:
    """Compile a function into few kernels, for the calls whose first argument `uses_kernels`.

    Every argument with several axes must have the tokens first. One compilation then serves all lengths.
    """

    @wraps(function)
    def run(*arguments: Any) -> Any:
        if not uses_kernels(arguments[0]):
            return function(*arguments)
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compile_once(function)(*arguments)

    return cast(F, run)
