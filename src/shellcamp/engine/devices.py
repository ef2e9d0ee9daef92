"""Resolve `auto` in `model.device` and `model.dtype` to what suits this machine."""

from typing import Literal

import torch

from shellcamp.core.errors import InputError
from shellcamp.engine.linear import cpu_has_bfloat16
from shellcamp.recipe import ModelSettings
from shellcamp.store.lineage import layers_of, read_model_config


def choose_device(settings: ModelSettings) -> str:
    """Resolve `model.device`. The value `auto` takes a GPU if PyTorch sees one."""
    device = settings.device
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and not torch.cuda.is_available():
        raise InputError(f"model.device = {device!r}, but PyTorch sees no GPU; use 'cpu' or 'auto'")
    return device


def choose_dtype(settings: ModelSettings) -> Literal["float32", "bfloat16"]:
    """Resolve `model.dtype`. The value `auto` takes bfloat16 where the device computes faster in it.

    A model with weights in float32 stays in it, since rounding could erase what was trained into them.
    """
    if settings.dtype != "auto":
        return settings.dtype
    if _is_stored_in_float32(settings.name):
        return "float32"
    if settings.device != "cpu" and torch.cuda.is_available():
        is_faster = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # A GPU that is named but not seen is on another machine, and every recent one is faster.
        is_faster = settings.device.startswith("cuda") or cpu_has_bfloat16()
    return "bfloat16" if is_faster else "float32"


def _is_stored_in_float32(name: str) -> bool:
    """Tell whether the whole model under a checkpoint's adapters has its weights in float32."""
    base, _ = layers_of(name)
    config = read_model_config(base, download=True) if base else {}
    # transformers wrote `torch_dtype` until its version 4.56.
    return "float32" in (config.get("dtype"), config.get("torch_dtype"))
