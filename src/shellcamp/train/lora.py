"""Add a new LoRA adapter to a network."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shellcamp.recipe import LearnerSettings


def add_adapter(network: Any, settings: LearnerSettings, seed: int) -> Any:
    """Add an adapter to each linear layer but the head, and return peft's config. Experts get none."""
    layers = {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not network.get_output_embeddings()
    }
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules={name.rpartition(".")[2] for name in layers},
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(seed)
    with _as_if_on_cpu([layer for layer in layers.values() if layer.weight.is_meta]):
        return peft.get_peft_model(network, config).eval().peft_config["default"]


@contextmanager
def _as_if_on_cpu(layers: Sequence[Any]) -> Iterator[None]:
    """Give layers on the meta device stand-in weights on the CPU, each with the memory of a single number.

    peft moves a new adapter to its layer's device, and on the meta device its first values would be lost.
    """
    weights = [layer.weight for layer in layers]
    for layer, weight in zip(layers, weights, strict=True):
        stand_in = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
        layer.weight = nn.Parameter(stand_in, requires_grad=False)
    try:
        yield
    finally:
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight = weight
