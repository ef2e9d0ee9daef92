"""Replay decoding steps as CUDA graphs.

A decoding step has hundreds of kernels, which take longer to launch than to run. A graph launches them all at
once, but only for the shapes and addresses that it was recorded with. Graphs are not recorded ahead of time
for a list of batch sizes, as is usual. Each is recorded when its shapes first occur.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def round_to_bucket(number: int) -> int:
    """Round up to one of 1, 2, 3, 4, 6, 8, 12 and so on, so that few shapes occur."""
    step = 1 << max(0, (number - 1).bit_length() - 2)  # This is a quarter of the next power of two.
    return math.ceil(number / step) * step


class CudaGraphs:
    """Records a function once for each shape of its inputs, and replays it after that."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._recorded: dict[tuple[torch.Size, ...], tuple[Any, tuple[Tensor, ...]]] = {}
        """By the shapes of its inputs, each graph and the tensors from which it reads them."""

    def run(self, function: Callable[..., None], *inputs: Tensor) -> None:
        """Run `function`, which must be the same at every call and write to tensors that outlive it."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._recorded:
            self._recorded[shapes] = self._run_and_record(function, inputs), inputs
            return
        graph, static_inputs = self._recorded[shapes]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay()

    def _run_and_record(self, function: Callable[..., None], inputs: tuple[Tensor, ...]) -> Any:
        graph = torch.cuda.CUDAGraph()
        main_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main_stream)
        with torch.cuda.stream(self._stream):
            function(*inputs)  # Recording runs nothing, and libraries cannot set themselves up during it.
            # `torch.cuda.graph` would also empty the memory cache that the learner reuses.
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                function(*inputs)
            finally:
                graph.capture_end()
        main_stream.wait_stream(self._stream)
        return graph
