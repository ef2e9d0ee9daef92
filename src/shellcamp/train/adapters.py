"""Adapter files in the form that vLLM applies as the learner does."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from shellcamp.core.errors import InputError
from shellcamp.engine.chat import base_of, locate

_CONFIG, _WEIGHTS, _PEFT = "adapter_config.json", "adapter_model.safetensors", "base_model.model."


def layers_of(name: str) -> tuple[str, list[Path]]:
    """The whole model under `name`, and the adapters that lie on it."""
    name, adapters = locate(name), []
    while base := base_of(name):
        if Path(name) in adapters:
            raise InputError(f"{name}/{_CONFIG} names itself as its base; correct base_model_name_or_path")
        adapters.append(Path(name))
        name = locate(base)
    return name, adapters


def rank_of(adapters: Sequence[Path]) -> int:
    return sum(max([c["r"], *(c.get("rank_pattern") or {}).values()]) for c in map(_config, adapters))


def served_name(name: str, wrapped: bool) -> str:
    """The learner holds only the language model of a multimodal checkpoint, and vLLM holds it all.

    vLLM takes an adapter with the learner's names without a word, and applies none of it.
    """
    peft, rest = _PEFT * name.startswith(_PEFT), name.removeprefix(_PEFT)
    if (
        wrapped
        and rest.startswith("model.")
        and not rest.startswith(("model.language_model.", "model.visual."))
    ):
        return f"{peft}model.language_model.{rest.removeprefix('model.')}"
    return name


def write_adapter(adapters: Sequence[Path], folder: Path, wrapped: bool) -> None:
    """One adapter that does what all of these do together, since a request can name only one."""
    parts = [(each, _tensors(each, wrapped)) for each in adapters]
    config, tensors = _stack(parts) if len(parts) > 1 else (_config(adapters[0]), parts[0][1])
    _save(folder, config, tensors)


def canaries(adapter: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Copies of `adapter`: one that does nothing, then for each kind of layer one that upsets only that."""
    config, tensors = _config(adapter), load_file(adapter / _WEIGHTS)
    kinds = {name: name.partition(".lora_")[0].rpartition(".")[2] for name in tensors}
    generator = torch.Generator().manual_seed(0)
    for index, kind in enumerate(["", *sorted(set(kinds.values()))]):
        noisy = {}
        for name, each in tensors.items():
            size = each.shape[-1] ** -0.5 / (_scale(config) if ".lora_B." in name else 1)
            noise = torch.randn(each.shape, generator=generator) * size * (kinds[name] == kind)
            noisy[name] = noise.to(each.dtype)
        _save(folder / str(index), config, noisy)
        yield kind, folder / str(index)


def _stack(parts: list[tuple[Path, dict[str, Tensor]]]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Side by side along the rank, which adds their products."""
    shapes = {name: each.shape for _, tensors in parts for name, each in tensors.items()}
    pieces: dict[str, list[Tensor]] = {name: [] for name in shapes}
    for folder, tensors in parts:
        config = _config(folder)
        odd = [key for key in ("rank_pattern", "alpha_pattern", "target_parameters") if config.get(key)]
        if odd := odd + [name for name in tensors if not name.endswith(("_A.weight", "_B.weight"))]:
            raise InputError(f"{folder}: vLLM cannot stack an adapter with {odd[0]}; merge it into its base")
        for name, (rows, columns) in shapes.items():
            down = name.endswith("_A.weight")
            nothing = torch.zeros((config["r"], columns) if down else (rows, config["r"]))
            pieces[name].append(tensors.get(name, nothing).float() * (1 if down else _scale(config)))
    rank = rank_of([folder for folder, _ in parts])
    targets = sorted({name.split(".")[-3] for name in shapes})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    return config, {name: torch.cat(each, int(name.endswith("_B.weight"))) for name, each in pieces.items()}


def _scale(config: dict[str, Any]) -> float:
    return float(config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]))


def _config(adapter: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((adapter / _CONFIG).read_text("utf-8-sig"))
    if "r" not in config or not (adapter / _WEIGHTS).is_file():
        raise InputError(f"{adapter}: vLLM needs a LoRA adapter in {_WEIGHTS}; merge this one into its base")
    return config


def _tensors(adapter: Path, wrapped: bool) -> dict[str, Tensor]:
    return {served_name(name, wrapped): each for name, each in load_file(adapter / _WEIGHTS).items()}


def _save(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _CONFIG).write_text(json.dumps(config))
    save_file(tensors, folder / _WEIGHTS)
