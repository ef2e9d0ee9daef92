"""Weights are packed so that every vLLM reads the same tensors from a bucket."""

import pytest
import torch
import transformers

from shellcamp.core.errors import ShellcampError
from shellcamp.engine.weights import as_in_checkpoint
from shellcamp.runs.shapes import SHIPPED
from shellcamp.vllm import buckets
from shellcamp.vllm.buckets import buffer_size, into_buckets
from tests.support.fake_vllm import unpack

pytestmark = pytest.mark.heavy

CPU = torch.device("cpu")


def described(tensors):
    return [
        (name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        for name, tensor in tensors.items()
    ]


@pytest.mark.parametrize("alignment", [1, 16])
def test_both_of_vllms_layouts_read_back_what_was_packed(monkeypatch, alignment):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 256)
    tensors = {
        "first": torch.randn(4, 8).bfloat16(),
        "odd": torch.randn(3).bfloat16(),
        "wider": torch.randn(4),
        "transposed": torch.randn(4, 2).T,
        "scalar": torch.randn(()),
        "oversized": torch.randn(101),
        "exact": torch.randn(64),
        "last": torch.randn(8).half(),
    }
    planned, values, received = into_buckets(described(tensors)), iter(tensors.values()), {}
    assert [len(bucket.weights) for bucket in planned] == [2, 3, 1, 1, 1]
    for bucket in planned:
        received.update(
            unpack(bucket.pack(values, CPU), bucket.announcement(), buffer_size(planned), alignment)
        )
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("given", [[], [torch.zeros(3, 2)], [torch.zeros(2, 3, dtype=torch.int32)]])
def test_a_tensor_that_is_not_as_announced_is_refused(given):
    (bucket,) = into_buckets([("weight", "float32", (2, 3))])
    with pytest.raises(ShellcampError, match=r"weight was announced as float32 \(2, 3\)"):
        bucket.pack(iter(given), CPU)


def test_the_30b_mixture_takes_58_broadcasts():
    config = transformers.Qwen3MoeConfig(**SHIPPED["Qwen/Qwen3-30B-A3B-Instruct-2507"])
    with torch.device("meta"):
        network = transformers.Qwen3MoeForCausalLM(config).bfloat16()
    weights = described(as_in_checkpoint(network, dict(network.named_parameters())))
    planned = into_buckets(weights)
    assert (len(weights), len(planned)) == (18_867, 58)
    assert buffer_size(planned) <= 1 << 30
