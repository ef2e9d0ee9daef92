"""Adapter files that peft and vLLM apply just as the learner does.

Neither follows an adapter that lies on another, so a chain is stacked into one adapter of a higher rank.
Neither complains of tensors whose names match no layer, so the names must be those that they look for.
"""

import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text
from shellcamp.engine.weights import ADAPTER, save_adapter_tensors
from shellcamp.store.lineage import ADAPTER_CONFIG, layers_of

_PEFT = "base_model.model."
_UNSTACKABLE = (
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
)
_MERGE_IT = "merge it into its base, with peft's merge_and_unload"


@dataclass(frozen=True)
class _Lora:
    """One LoRA adapter, under the names of the text model."""

    rank: int
    scale: float
    tensors: Mapping[str, Tensor]

    @staticmethod
    def read(folder: Path) -> "_Lora":
        config = _config(folder)
        tensors = _tensors(folder)
        odd = [key for key in _UNSTACKABLE if config.get(key)]
        if odd := odd + [name for name in tensors if not name.endswith((".lora_A.weight", ".lora_B.weight"))]:
            raise InputError(
                f"{folder}: an adapter with {odd[0]} cannot be stacked with another; {_MERGE_IT}"
            )
        return _Lora(config["r"], _scale(config), tensors)

    def config(self) -> dict[str, Any]:
        targets = sorted({name.split(".")[-3] for name in self.tensors})
        alpha = self.scale * self.rank
        return {
            "r": self.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "target_modules": targets,
        }


class AdapterFiles:
    """Writes and reads the adapter that a learner trains, together with any adapters that it lies on."""

    def __init__(self, config: Any, wrapped: bool) -> None:
        """`config` is peft's. `wrapped` says that the model is the text model out of a multimodal one."""
        self._config, self._wrapped = config, wrapped
        self._whole, below = layers_of(config.base_model_name_or_path or "")
        self._below = [_Lora.read(folder) for folder in below]

    def write(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        config = copy.copy(self._config)
        config.inference_mode = True
        if self._below:
            stack = _stack([*self._below, _Lora(config.r, config.lora_alpha / config.r, tensors)])
            tensors, config.base_model_name_or_path = stack.tensors, self._whole
            for key, value in stack.config().items():
                setattr(config, key, value)
        if self._wrapped:  # The text model alone looks for one name, and the multimodal model for the other.
            tensors = {served_name(name, True): tensor.clone() for name, tensor in tensors.items()} | dict(
                tensors
            )
        config.save_pretrained(folder)
        save_adapter_tensors(tensors, folder)

    def read(self, folder: Path) -> dict[str, Tensor]:
        """Return the learner's own tensors, which are the last ranks of a stack."""
        tensors, own = _tensors(folder), self._config.r
        stacked = own + sum(adapter.rank for adapter in self._below)
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and tensor.shape[axis := _rank_axis(name)] == stacked:
                tensors[name] = tensor.narrow(axis, stacked - own, own)
        return tensors


def rank_of(adapters: Sequence[Path]) -> int:
    configs = map(_config, adapters)
    return sum(max([config["r"], *(config.get("rank_pattern") or {}).values()]) for config in configs)


def served_name(name: str, wrapped: bool) -> str:
    """Rename a tensor for vLLM, which holds a whole multimodal model and not just its text model."""
    peft = _PEFT if name.startswith(_PEFT) else ""
    rest = name.removeprefix(_PEFT)
    if (
        wrapped
        and rest.startswith("model.")
        and not rest.startswith(("model.language_model.", "model.visual."))
    ):
        return f"{peft}model.language_model.{rest.removeprefix('model.')}"
    return name


def write_adapter(adapters: Sequence[Path], folder: Path, wrapped: bool) -> None:
    """Write one adapter for vLLM that does what all of these do together."""
    if len(adapters) > 1:
        stack = _stack([_Lora.read(adapter) for adapter in adapters])
        config, tensors = {"peft_type": "LORA", **stack.config()}, stack.tensors
    else:
        config, tensors = _config(adapters[0]), _tensors(adapters[0])
    _save(folder, config, {served_name(name, wrapped): tensor for name, tensor in tensors.items()})


def canaries(adapter: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield copies of `adapter`: one that does nothing, then one that upsets each kind of layer."""
    config, tensors = _config(adapter), load_file(adapter / ADAPTER)
    kinds = {name: name.partition(".lora_")[0].rpartition(".")[2] for name in tensors}
    generator = torch.Generator().manual_seed(0)
    for index, kind in enumerate(["", *sorted(set(kinds.values()))]):
        noisy = {}
        for name, tensor in tensors.items():
            size = tensor.shape[-1] ** -0.5 / (_scale(config) if ".lora_B." in name else 1)
            noise = torch.randn(tensor.shape, generator=generator) * size * (kinds[name] == kind)
            noisy[name] = noise.to(tensor.dtype)
        _save(folder / str(index), config, noisy)
        yield kind, folder / str(index)


def _rank_axis(name: str) -> int:
    """Return the axis of the rank: A is [rank, inputs], and B is [outputs, rank]."""
    return 1 if name.endswith("_B.weight") else 0


def _stack(adapters: Sequence[_Lora]) -> _Lora:
    """Join adapters along the rank, which adds their products. The last one keeps its numbers."""
    scale = adapters[-1].scale
    shapes = {name: tensor.shape for adapter in adapters for name, tensor in adapter.tensors.items()}
    stacked = {}
    for name, shape in shapes.items():
        axis, pieces = _rank_axis(name), []
        for adapter in adapters:
            zeros = torch.zeros((shape[0], adapter.rank) if axis else (adapter.rank, shape[1]))
            piece = adapter.tensors.get(name, zeros).float()
            pieces.append(piece * (adapter.scale / scale) if axis else piece)
        stacked[name] = torch.cat(pieces, axis)
    return _Lora(sum(adapter.rank for adapter in adapters), scale, stacked)


def _scale(config: dict[str, Any]) -> float:
    return float(config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]))


def _config(adapter: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(read_text(adapter / ADAPTER_CONFIG))
    if config.get("peft_type", "LORA") != "LORA" or not (adapter / ADAPTER).is_file():
        raise InputError(f"{adapter}: is no LoRA adapter in {ADAPTER}; {_MERGE_IT}")
    return config


def _tensors(adapter: Path) -> dict[str, Tensor]:
    """Read an adapter's tensors under the names of the text model."""
    stored = load_file(adapter / ADAPTER)
    return {name.replace(".model.language_model.", ".model."): tensor for name, tensor in stored.items()}


def _save(folder: Path, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    save_adapter_tensors(tensors, folder)
