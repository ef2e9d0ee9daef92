"""Bindings to the few NCCL calls that a broadcast of weights needs.

`torch.distributed` is of no use here, because vLLM's workers join a bare communicator and no process group.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from shellcamp.core.errors import ShellcampError

# These are values of ncclDataType_t and ncclRedOp_t.
_DATA_TYPES = {torch.uint8: 1, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_SUM = 0
_OUR_RANK = 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class Communicator:
    """Rank 0 of an NCCL communicator, on `device` if that is a GPU, and otherwise on the current GPU."""

    def __init__(self, device: torch.device) -> None:
        try:
            self._library: Any = ctypes.CDLL("libnccl.so.2")  # This finds the copy that PyTorch has loaded.
        except OSError as error:
            raise ShellcampError(f"this PyTorch has no NCCL ({error})") from error
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._device = device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
        self._id = _UniqueId()
        self._handle = ctypes.c_void_p()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))
        self.unique_id = bytes(self._id)
        """What the other ranks need in order to join."""

    def join(self, world_size: int) -> None:
        """Join the communicator, and block until all its ranks have."""
        with torch.cuda.device(self._device):
            self._call("ncclCommInitRank", ctypes.byref(self._handle), world_size, self._id, _OUR_RANK)
        # After joining, vLLM's workers sum one number over all ranks, and they wait for ours.
        self._collective("ncclAllReduce", torch.zeros(1, dtype=torch.float32), _SUM)

    def broadcast(self, tensor: Tensor) -> None:
        """Send a tensor to all other ranks, and block until it is sent."""
        self._collective("ncclBroadcast", tensor, _OUR_RANK)

    def abort(self) -> None:
        """Destroy the communicator. Any thread may call this, and it frees a thread that is blocked in it."""
        handle = self._handle
        self._handle = ctypes.c_void_p()
        if handle:
            self._library.ncclCommAbort(handle)

    def _collective(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        """Run an all-reduce or a broadcast in place. Their arguments differ only in `operation_or_root`."""
        with torch.cuda.device(self._device):
            tensor = tensor.to(self._device).contiguous()
            stream = torch.cuda.current_stream()
            data = ctypes.c_void_p(tensor.data_ptr())
            self._call(
                name,
                data,
                data,
                ctypes.c_size_t(tensor.numel()),
                _DATA_TYPES[tensor.dtype],
                operation_or_root,
                self._handle,
                ctypes.c_void_p(stream.cuda_stream),
            )
            stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise ShellcampError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")
