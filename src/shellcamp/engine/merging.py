"""Put a checkpoint's adapters onto its base model."""

import warnings
from typing import Any

import torch
from torch import nn

from shellcamp.engine.chat import load_error
from shellcamp.engine.linear import round_to_bfloat16, widen_linears
from shellcamp.engine.weights import MULTIMODAL_TO_TEXT, is_from_multimodal
from shellcamp.store.lineage import layers_of, locate

_UNUSUAL_OPTIONS = (
    "use_dora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "target_parameters",
)


def apply_adapters(network: Any, checkpoint: str, *, keep_last: bool = False) -> Any:
    """Merge the adapters of a checkpoint into `network`, which is its base model, and return the result.

    With `keep_last`, the topmost adapter stays apart in peft's layers, if it is one that a learner wrote.
    """
    name = locate(checkpoint)
    _, topmost_first = layers_of(name)
    for adapter in reversed(topmost_first):
        from peft import PeftModel  # It is slow to import, and most evaluations do without it.

        renames = MULTIMODAL_TO_TEXT if is_from_multimodal(network) else None
        try:
            adapted = PeftModel.from_pretrained(network, str(adapter), key_mapping=renames)
        except (OSError, ValueError) as error:
            raise load_error(name, error) from error
        if keep_last and adapter == topmost_first[0] and _is_like_ours(adapted):
            network = adapted.get_base_model()
        else:
            widen_linears(network)
            network = _merge(adapted)
    network.name_or_path = name  # peft records this as the base of any adapter that is added.
    return network


def _is_like_ours(adapted: Any) -> bool:
    """Tell whether a peft model has one plain LoRA on all linear layers of its body, and nothing else."""
    config = adapted.peft_config["default"]
    if config.peft_type != "LORA" or any(getattr(config, key) for key in _UNUSUAL_OPTIONS):
        return False
    network = adapted.get_base_model()
    in_body = [name for name, layer in network.base_model.named_modules() if type(layer) is nn.Linear]
    is_everywhere = all(name.endswith("base_layer") or ".lora_" in name for name in in_body)
    outside = (network.get_input_embeddings(), network.get_output_embeddings())
    is_outside = any(hasattr(layer, "base_layer") or hasattr(layer, "token_adapter") for layer in outside)
    return is_everywhere and not is_outside


@torch.no_grad()
def _merge(adapted: Any) -> Any:
    """Merge a peft model's adapter, and return the plain model. The same adapter gives the same weights."""
    generator = torch.Generator().manual_seed(0)
    for layer in adapted.modules():
        linear = getattr(layer, "base_layer", None)
        if isinstance(linear, nn.Linear) and linear.weight.dtype == torch.bfloat16:
            linear.float()
            layer.merge()
            linear.weight.data = round_to_bfloat16(linear.weight.data, generator)
            linear.bfloat16()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        return adapted.merge_and_unload()
