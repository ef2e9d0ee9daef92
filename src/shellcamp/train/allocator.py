"""Set up PyTorch's GPU allocator for a learner."""

import os

import torch

_USERS_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def use_expandable_segments() -> None:
    """Let the allocator grow its segments, unless the user has configured it.

    Every micro-batch has another length, so fixed segments fill up with gaps, until a step that would fit
    runs out of memory. This is not done through the environment, because vLLM's servers would inherit that.
    """
    if not any(os.environ.get(name) for name in _USERS_SETTINGS):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
