"""CUDA graphs. A decoding step has hundreds of kernels, which take longer to launch than to run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def bucket(number: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12 and so on, so that few shapes occur."""
    step = 1 << max(0, (number - 1).bit_length() - 2)
    return -(-number // step) * step


class Graphs:
    """Records a function once for each shape of its inputs, and replays it after that."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._recorded: dict[tuple[torch.Size, ...], tuple[Any, tuple[Tensor, ...]]] = {}

    def run(self, function: Callable[..., None], *inputs: Tensor) -> None:
        """`function` must be the same at every call. It leaves its results in tensors that outlive it."""
        shapes = tuple(each.shape for each in inputs)
        if shapes not in self._recorded:
            self._recorded[shapes] = self._run_and_record(function, inputs), inputs
            return
        graph, places = self._recorded[shapes]
        for place, each in zip(places, inputs, strict=True):
            place.copy_(each)
        graph.replay()

    def _run_and_record(self, function: Callable[..., None], inputs: tuple[Tensor, ...]) -> Any:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            function(*inputs)  # Recording runs nothing, and libraries cannot set themselves up in it.
            # Not torch.cuda.graph, which would also empty the memory cache that the learner reuses.
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                function(*inputs)
            finally:
                graph.capture_end()
        main.wait_stream(self._stream)
        return graph
