"""Write weights under the names of the checkpoint that they came from, which is what a server expects.

transformers renames some weights as it loads them, and it fuses a layer's experts into one tensor. So the
names in memory are not always those on disk.
"""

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
from transformers.dynamic_module_utils import custom_object_save

from shellcamp.store.lineage import ADAPTER_CONFIG

ADAPTER_WEIGHTS = "adapter_model.safetensors"
"""The file in which peft keeps an adapter's tensors."""
PEFT_PREFIX = "base_model.model."
"""What peft puts before each name in that file."""
MULTIMODAL_TO_TEXT = {r"^model\.language_model\.": "model."}
"""The renaming with which peft loads an adapter for a multimodal model onto its text model alone."""


def as_in_checkpoint(network: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give the network's tensors the names of its checkpoint, and split fused experts up again."""
    return dict(revert_weight_conversion(network, dict(tensors)))


def is_from_multimodal(network: Any) -> bool:
    """Tell whether the network is the text model of a larger one, such as Qwen3.5 with its vision tower."""
    names = as_in_checkpoint(network, {"model.embed_tokens.weight": torch.empty(0)})
    return any(name.startswith("model.language_model.") for name in names)


def adapter_name(parameter: str) -> str:
    """Return the name under which peft saves the adapter's parameter of this name."""
    return PEFT_PREFIX + parameter.replace(".default.", ".")


def save_adapter_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Write an adapter's tensors beside its config, which must be there already."""
    save_file(dict(tensors), folder / ADAPTER_WEIGHTS, {"format": "pt"})
    _give_ordinary_modes(folder / ADAPTER_CONFIG)


def write_model(network: Any, tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Write a whole model with the network's config and these tensors.

    This stands in for `save_pretrained`, which would expect every rank to call it.
    """
    config = copy.deepcopy(network.config)
    config.architectures = [type(network).__name__]
    config.dtype = network.dtype
    if network.is_remote_code():  # The model's own code goes with its weights.
        folder.mkdir(parents=True, exist_ok=True)
        custom_object_save(network, folder, config=config)
    config.save_pretrained(folder)
    network.generation_config.to_json_file(folder / "generation_config.json")
    # Split experts are views of one tensor, which safetensors would take for tied weights. They are among
    # the tensors that got a new name, so those are copied.
    separate = {
        name: tensor if name in tensors else tensor.clone()
        for name, tensor in as_in_checkpoint(network, tensors).items()
    }
    save_torch_state_dict(separate, folder, metadata={"format": "pt"})
    _give_ordinary_modes(folder / "config.json")


def _give_ordinary_modes(config: Path) -> None:
    """Give the weights the mode of their config, since safetensors lets only a file's owner read it."""
    for weights in config.parent.glob("*.safetensors"):
        shutil.copymode(config, weights)
