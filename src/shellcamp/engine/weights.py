"""Write weights under the names of the checkpoint that they came from, which is what a server expects.

transformers renames some weights as it loads them, and it fuses a layer's experts into one tensor. So the
names in memory are not always those on disk.
"""

import copy
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from shellcamp.store.lineage import ADAPTER_CONFIG

ADAPTER_WEIGHTS = "adapter_model.safetensors"
"""The file in which peft keeps an adapter's tensors."""
MODEL_WEIGHTS = "model.safetensors"
"""The file of a whole model that needs only one."""
MODEL_INDEX = "model.safetensors.index.json"
"""The file that says in which of several files each tensor of a whole model is."""
FILE_BYTES = 4 << 30
"""The most bytes in one such file, unless a single tensor has more. Only so many are in memory at a time."""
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


def write_model(network: Any, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write a whole model with the network's config and these tensors, which are taken one at a time.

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
    files: list[Path] = []
    file_of: dict[str, int] = {}
    total_bytes = 0
    for batch in _fill_files(network, tensors):
        file_of |= dict.fromkeys(batch, len(files))
        total_bytes += sum(tensor.nbytes for tensor in batch.values())
        files.append(folder / f"part-{len(files)}.safetensors")
        save_file(batch, files[-1], {"format": "pt"})
        batch.clear()
    if len(files) == 1:
        files[0].rename(folder / MODEL_WEIGHTS)
    else:
        names = [f"model-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1)]
        for file, name in zip(files, names, strict=True):
            file.rename(folder / name)
        weight_map = {tensor: names[number] for tensor, number in file_of.items()}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / MODEL_INDEX).write_text(json.dumps(index, indent=2))
    _give_ordinary_modes(folder / "config.json")


def _fill_files(network: Any, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yield each file's tensors in main memory, under the names of the checkpoint."""
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if batch and size + tensor.nbytes > FILE_BYTES:
            yield batch
            batch, size = {}, 0
        size += tensor.nbytes
        parts = as_in_checkpoint(network, {name: tensor})
        # Split experts are views of one tensor, which safetensors would take for tied weights.
        batch |= {key: part.to("cpu", copy=len(parts) > 1).contiguous() for key, part in parts.items()}
    yield batch


def _give_ordinary_modes(config: Path) -> None:
    """Give the weights the mode of their config, since safetensors lets only a file's owner read it."""
    for weights in config.parent.glob("*.safetensors"):
        shutil.copymode(config, weights)
