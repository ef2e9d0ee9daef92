"""Weights under the names of the checkpoint that they came from, which is what a server expects."""

import copy
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from shellcamp.store.lineage import ADAPTER_CONFIG

ADAPTER = "adapter_model.safetensors"
_TEXT, _WRAPPED = "model.", "model.language_model."
UNWRAP = {r"^model\.language_model\.": _TEXT}
"""For peft, to load an adapter for a model with a vision tower onto its text model alone."""


def published(network: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """transformers renames some weights as it loads them, and fuses the experts."""
    return dict(revert_weight_conversion(network, dict(tensors)))


def is_wrapped(network: Any) -> bool:
    """Whether it is the text model out of a larger one, such as Qwen3.5 with its vision tower."""
    names = published(network, {f"{_TEXT}embed_tokens.weight": torch.empty(0)})
    return any(name.startswith(_WRAPPED) for name in names)


def adapter_name(parameter: str) -> str:
    return "base_model.model." + parameter.replace(".default.", ".")


def save_adapter_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Write an adapter's tensors beside its config, which must be there already."""
    save_file(dict(tensors), folder / ADAPTER, {"format": "pt"})
    _give_ordinary_modes(folder / ADAPTER_CONFIG)


def _give_ordinary_modes(config: Path) -> None:
    """Give the weights the mode of their config, since safetensors lets only a file's owner read it."""
    for weights in config.parent.glob("*.safetensors"):
        shutil.copymode(config, weights)


def write_model(network: Any, tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Not `save_pretrained`, which would expect every rank to call it."""
    config = copy.deepcopy(network.config)
    config.architectures, config.dtype = [type(network).__name__], network.dtype
    config.save_pretrained(folder)
    network.generation_config.to_json_file(folder / "generation_config.json")
    # The experts are views of one tensor, which safetensors would take for tied weights.
    whole = published(network, tensors)
    apart = {name: each if name in tensors else each.clone() for name, each in whole.items()}
    save_torch_state_dict(apart, folder, metadata={"format": "pt"})
    _give_ordinary_modes(folder / "config.json")
