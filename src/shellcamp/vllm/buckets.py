"""Pack weights into buckets, so that one NCCL broadcast carries many tensors.

A bucket is its tensors' bytes, one after another. A server is told their names, dtypes and shapes, and from
those works out where each begins, in one of two ways:

- Up to vLLM 0.34, tensors lie end to end, and a buffer ends with the tensor that overfills it.
- From 0.35, each starts at a multiple of 16 bytes, and one that overfills the buffer is cut in two.

Nothing would notice a disagreement, so a bucket is made such that both ways read it alike. Each is announced
in a request of its own and fits the server's buffer, and only its last tensor may end off a multiple of 16.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shellcamp.core.errors import ShellcampError

BUCKET_BYTES = 1 << 30
"""The most in a bucket, unless one tensor is larger. It is the default size of vLLM's own buffers."""
_ALIGNMENT = 16

WeightSpec = tuple[str, str, tuple[int, ...]]
"""A tensor's name, dtype and shape."""


@dataclass
class Bucket:
    """The tensors of one broadcast, and their `size` in bytes."""

    weights: list[WeightSpec] = field(default_factory=list)
    size: int = 0

    def announcement(self) -> dict[str, object]:
        """Return the `update_info` that makes a server receive this bucket."""
        names, dtypes, shapes = zip(*self.weights, strict=True)
        return {"names": names, "dtype_names": dtypes, "shapes": shapes}

    def pack(self, tensors: Iterator[Tensor], device: torch.device) -> Tensor:
        """Take this bucket's tensors from `tensors`, and return their bytes. None is kept after its copy."""
        packed = torch.empty(self.size, dtype=torch.uint8, device=device)
        start = 0
        for name, dtype, shape in self.weights:
            tensor = next(tensors, None)
            # NCCL would not notice a mismatch, and the server would load garbage.
            if tensor is None or (tensor.dtype, tuple(tensor.shape)) != (getattr(torch, dtype), tuple(shape)):
                raise ShellcampError(f"{name} was announced as {dtype} {shape}, but is not")
            packed[start : start + tensor.nbytes].view(tensor.dtype).view(shape).copy_(tensor)
            start += tensor.nbytes
        return packed


def into_buckets(weights: Sequence[WeightSpec]) -> list[Bucket]:
    """Divide the weights into buckets, keeping their order."""
    buckets: list[Bucket] = []
    for weight in weights:
        _, dtype, shape = weight
        size = math.prod(shape) * getattr(torch, dtype).itemsize
        if not buckets or buckets[-1].size % _ALIGNMENT or buckets[-1].size + size > BUCKET_BYTES:
            buckets.append(Bucket())
        buckets[-1].weights.append(weight)
        buckets[-1].size += size
    return buckets


def buffer_size(buckets: Sequence[Bucket]) -> int:
    """Return the size of buffer with which a server receives each of these buckets in one piece."""
    return _ALIGNMENT * math.ceil(max(bucket.size for bucket in buckets) / _ALIGNMENT)
