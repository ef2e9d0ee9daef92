"""The few NCCL calls of a broadcast. vLLM's workers join a bare communicator, not a torch process group."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from shellcamp.core.errors import ShellcampError

_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # ncclDataType_t
_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class Communicator:
    """As rank 0, on `device` if that is a GPU, else on the current one."""

    def __init__(self, device: torch.device) -> None:
        try:
            self._library: Any = ctypes.CDLL("libnccl.so.2")  # The one that PyTorch has loaded.
        except OSError as error:
            raise ShellcampError(f"this PyTorch has no NCCL ({error})") from error
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._device = device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
        self._id, self._handle = _UniqueId(), ctypes.c_void_p()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))
        self.unique_id = bytes(self._id)

    def join(self, world_size: int) -> None:
        """Blocks until all have. Each of vLLM's workers then sums one number, and waits for ours."""
        with torch.cuda.device(self._device):
            self._call("ncclCommInitRank", ctypes.byref(self._handle), world_size, self._id, 0)
        self._collective("ncclAllReduce", torch.zeros(1, dtype=torch.float32), _SUM)

    def broadcast(self, tensor: Tensor) -> None:
        """Blocks until it is sent."""
        self._collective("ncclBroadcast", tensor, 0)

    def abort(self) -> None:
        """From any thread. It frees one that is blocked."""
        handle, self._handle = self._handle, ctypes.c_void_p()
        if handle:
            self._library.ncclCommAbort(handle)

    def _collective(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        with torch.cuda.device(self._device):
            tensor = tensor.to(self._device).contiguous()
            stream = torch.cuda.current_stream()
            data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
            where = self._handle, ctypes.c_void_p(stream.cuda_stream)
            self._call(name, data, data, count, _TYPES[tensor.dtype], operation_or_root, *where)
            stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise ShellcampError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")
