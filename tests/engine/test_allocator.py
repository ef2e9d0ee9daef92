"""The learner's setting of PyTorch's GPU allocator, which a CPU build of PyTorch parses too."""

import os

import pytest
import torch

from shellcamp.engine.memory import use_expandable_segments

pytestmark = pytest.mark.heavy


@pytest.mark.skipif(
    not hasattr(torch._C, "_accelerator_getAllocatorSettings"), reason="torch 2.11 cannot report them"
)
@pytest.mark.parametrize("users", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_has_configured_the_allocator(monkeypatch, users):
    monkeypatch.setattr(os, "environ", {users: "max_split_size_mb:512"} if users else {})
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    use_expandable_segments()
    assert torch._C._accelerator_getAllocatorSettings() == f"expandable_segments:{not users}"
    assert len(os.environ) == bool(users)  # A vLLM server would inherit a new variable.
