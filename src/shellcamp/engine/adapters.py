"""Write LoRA adapters as files that peft and vLLM apply just as the learner does.

Neither library follows an adapter that was trained on top of another adapter, so such a chain is stacked
into one adapter of a higher rank. Neither complains of tensors whose names match no layer, so the names must
be exactly those that they look for. In a multimodal model, such as Qwen3.5, the text model's names have a
longer prefix than when that text model is loaded alone.

An adapter's update is `scale * B @ A`, where A is [rank, inputs] and B is [outputs, rank].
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
from shellcamp.engine.weights import ADAPTER_WEIGHTS, PEFT_PREFIX, save_adapter_tensors
from shellcamp.store.lineage import ADAPTER_CONFIG, layers_of

_UNSTACKABLE_OPTIONS = (
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
)
_MERGE_IT = "merge it into its base, with peft's merge_and_unload"


@dataclass(frozen=True)
class _LoraAdapter:
    """One LoRA adapter, whose tensors have the names of the text model."""

    rank: int
    scale: float
    tensors: Mapping[str, Tensor]

    @staticmethod
    def read(folder: Path) -> "_LoraAdapter":
        """Read an adapter in order to stack it, and refuse one that is more than a plain LoRA."""
        config = _read_config(folder)
        tensors = _read_tensors(folder)
        obstacles = [key for key in _UNSTACKABLE_OPTIONS if config.get(key)]
        obstacles += [name for name in tensors if not name.endswith((".lora_A.weight", ".lora_B.weight"))]
        if obstacles:
            raise InputError(
                f"{folder}: an adapter with {obstacles[0]} cannot be stacked with another; {_MERGE_IT}"
            )
        return _LoraAdapter(config["r"], _scale(config), tensors)

    def config(self) -> dict[str, Any]:
        """Return the keys of peft's config that follow from the tensors and the scale."""
        targets = sorted({_layer_kind(name) for name in self.tensors})
        alpha = self.scale * self.rank
        return {
            "r": self.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "target_modules": targets,
        }


class AdapterFiles:
    """Writes and reads the adapter that a learner trains, together with any adapters that it lies on."""

    def __init__(self, config: Any, multimodal: bool) -> None:
        """`config` is peft's. `multimodal` says that the network is the text model of a multimodal one."""
        self._config = config
        self._multimodal = multimodal
        self._base, below = layers_of(config.base_model_name_or_path or "")
        self._below = [_LoraAdapter.read(folder) for folder in below]

    def write(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        """Write the learner's tensors and the adapters below them as one adapter on the base model."""
        config = copy.copy(self._config)
        config.inference_mode = True
        if self._below:
            stack = _stack([*self._below, _LoraAdapter(config.r, config.lora_alpha / config.r, tensors)])
            tensors = stack.tensors
            config.base_model_name_or_path = self._base
            for key, value in stack.config().items():
                setattr(config, key, value)
        if self._multimodal:
            # The text model alone looks for one name and the multimodal model for the other, so both go in.
            renamed = {served_name(name, multimodal=True): tensor.clone() for name, tensor in tensors.items()}
            tensors = renamed | dict(tensors)
        config.save_pretrained(folder)
        save_adapter_tensors(tensors, folder)

    def read(self, folder: Path) -> dict[str, Tensor]:
        """Read what `write` wrote, and return the learner's own tensors.

        If other adapters were stacked with them, they are the last entries along LoRA's rank axis.
        """
        tensors = _read_tensors(folder)
        own_rank = self._config.r
        stacked_rank = own_rank + sum(adapter.rank for adapter in self._below)
        for name, tensor in tensors.items():
            axis = _rank_axis(name)
            if tensor.ndim == 2 and tensor.shape[axis] == stacked_rank:
                tensors[name] = tensor.narrow(axis, stacked_rank - own_rank, own_rank)
        return tensors


def rank_of(adapters: Sequence[Path]) -> int:
    """Return the rank of these adapters once they are stacked. Each counts with its layer of highest rank."""
    total = 0
    for adapter in adapters:
        config = _read_config(adapter)
        layer_ranks = config.get("rank_pattern") or {}
        total += max([config["r"], *layer_ranks.values()])
    return total


def served_name(name: str, multimodal: bool) -> str:
    """Rename a tensor for vLLM, which holds a whole multimodal model and not just its text model."""
    prefix = PEFT_PREFIX if name.startswith(PEFT_PREFIX) else ""
    rest = name.removeprefix(PEFT_PREFIX)
    already_renamed = rest.startswith(("model.language_model.", "model.visual."))
    if multimodal and rest.startswith("model.") and not already_renamed:
        return f"{prefix}model.language_model.{rest.removeprefix('model.')}"
    return name


def write_adapter(adapters: Sequence[Path], folder: Path, multimodal: bool) -> None:
    """Write one adapter for vLLM that does what all of these do together.

    `multimodal` says that vLLM holds a multimodal model, whose text layers have longer names.
    """
    if len(adapters) > 1:
        stack = _stack([_LoraAdapter.read(adapter) for adapter in adapters])
        config = {"peft_type": "LORA", **stack.config()}
        tensors = stack.tensors
    else:
        config = _read_config(adapters[0])
        tensors = _read_tensors(adapters[0])
    _save(folder, config, {served_name(name, multimodal): tensor for name, tensor in tensors.items()})


def write_canaries(adapter: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Write canaries, which are test adapters that show whether a server applies each kind of layer.

    Each has the shape of `adapter` and lies below `folder`. It is yielded as (kind of layer, its own folder).

    The first is all zeros, and its kind is empty. Each further one has loud noise in one kind of layer, such
    as `q_proj`, so a server that applies those layers must give other log-probs with it.
    """
    config = _read_config(adapter)
    tensors = load_file(adapter / ADAPTER_WEIGHTS)
    kinds = {name: _layer_kind(name) for name in tensors}
    generator = torch.Generator().manual_seed(0)
    for index, kind in enumerate(["", *sorted(set(kinds.values()))]):
        noisy = {}
        for name, tensor in tensors.items():
            deviation = tensor.shape[-1] ** -0.5 / (_scale(config) if ".lora_B." in name else 1)
            noise = torch.randn(tensor.shape, generator=generator) * deviation
            noisy[name] = noise.to(tensor.dtype) if kinds[name] == kind else torch.zeros_like(tensor)
        _save(folder / str(index), config, noisy)
        yield kind, folder / str(index)


def _layer_kind(name: str) -> str:
    """Return the kind of layer that a tensor adapts, such as `q_proj` for `...q_proj.lora_A.weight`."""
    return name.partition(".lora_")[0].rpartition(".")[2]


def _is_b_factor(name: str) -> bool:
    return name.endswith("_B.weight")


def _rank_axis(name: str) -> int:
    return 1 if _is_b_factor(name) else 0


def _stack(adapters: Sequence[_LoraAdapter]) -> _LoraAdapter:
    """Join adapters along the rank, which adds their updates.

    The result has the last adapter's scale, so that adapter's numbers stay as they are. An adapter that
    leaves a layer alone adds zeros there.
    """
    scale = adapters[-1].scale
    shapes: dict[str, torch.Size] = {}
    for adapter in adapters:
        shapes |= {name: tensor.shape for name, tensor in adapter.tensors.items()}
    stacked = {}
    for name, shape in shapes.items():
        pieces = []
        for adapter in adapters:
            if _is_b_factor(name):
                piece = adapter.tensors.get(name, torch.zeros(shape[0], adapter.rank))
                pieces.append(piece.float() * (adapter.scale / scale))
            else:
                piece = adapter.tensors.get(name, torch.zeros(adapter.rank, shape[1]))
                pieces.append(piece.float())
        stacked[name] = torch.cat(pieces, _rank_axis(name))
    return _LoraAdapter(sum(adapter.rank for adapter in adapters), scale, stacked)


def _scale(config: dict[str, Any]) -> float:
    divisor = math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]
    return float(config["lora_alpha"] / divisor)


def _read_config(adapter: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(read_text(adapter / ADAPTER_CONFIG))
    if config.get("peft_type", "LORA") != "LORA" or not (adapter / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{adapter}: is no LoRA adapter in {ADAPTER_WEIGHTS}; {_MERGE_IT}")
    return config


def _read_tensors(adapter: Path) -> dict[str, Tensor]:
    """Read an adapter's tensors under the names of the text model."""
    stored = load_file(adapter / ADAPTER_WEIGHTS)
    return {name.replace(".model.language_model.", ".model."): tensor for name, tensor in stored.items()}


def _save(folder: Path, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    save_adapter_tensors(tensors, folder)
