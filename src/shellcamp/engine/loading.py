"""Load a model by name or from a folder, and find out what its architecture allows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.engine import attention
from shellcamp.engine.chat import Chat, load_chat, unloadable
from shellcamp.engine.head import Head, widen_head
from shellcamp.engine.weights import UNWRAP, is_wrapped, write_model
from shellcamp.recipe import ModelSettings
from shellcamp.store.lineage import layers_of, locate

# Every layer of these mixes tokens through plain causal attention alone, so a tree is exact.
# Any other architecture takes the flat path: one sequence at a time, with no state shared between them.
TREE_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
HYBRID = "qwen3_5_text"


@dataclass(frozen=True)
class LocalModel:
    network: Any
    """A transformers causal language model."""
    chat: Chat


def choose_device(settings: ModelSettings) -> str:
    device = settings.device
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and not torch.cuda.is_available():
        raise InputError(f"model.device = {device!r}, but PyTorch sees no GPU; use 'cpu' or 'auto'")
    return device


def load_model(settings: ModelSettings) -> LocalModel:
    """An adapter is merged into its base, so the result is always a plain model."""
    device = choose_device(settings)
    chat, network = load_chat(settings), load_network(settings)
    network.to(device).eval().requires_grad_(False)
    widen_head(network)
    if takes_trees(network) or network.config.model_type == HYBRID:
        network.set_attn_implementation(attention.NAME)
    return LocalModel(network, chat)


def load_network(settings: ModelSettings) -> Any:
    """On the CPU, and as transformers has it."""
    transformers.logging.disable_progress_bar()
    name = locate(settings.name)
    try:
        return _load_network(name, getattr(torch, settings.dtype))
    except (OSError, ValueError) as error:
        raise unloadable(name, error) from error


def _load_network(name: str, dtype: torch.dtype) -> Any:
    whole, adapters = layers_of(name)
    network = transformers.AutoModelForCausalLM.from_pretrained(whole, dtype=dtype)
    for adapter in reversed(adapters):
        from peft import PeftModel  # Slow to import, and most evaluations do without.

        renames = UNWRAP if is_wrapped(network) else None
        network = PeftModel.from_pretrained(network, str(adapter), key_mapping=renames).merge_and_unload()
    network.name_or_path = name  # A further adapter takes this as the model that it lies on.
    return network


def takes_trees(network: Any) -> bool:
    config = network.config
    # These scalings depend on the longest position in the call, which a tree would share.
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        config.model_type in TREE_ARCHITECTURES
        and not getattr(config, "sliding_window", None)
        and rope not in ("dynamic", "longrope")
    )


def hidden_states(network: Any, ids: Tensor, **options: Any) -> Tensor:
    """The last hidden state of each token of one row."""
    with attention.without_cudnn():
        states: Tensor = network.base_model(input_ids=ids[None], use_cache=False, **options).last_hidden_state
    return states[0]


@torch.no_grad()
def check_head(network: Any) -> None:
    """The learner applies the head itself, which is wrong for a model that does more to its logits."""
    ids = torch.arange(4, device=network.device)
    theirs = network(input_ids=ids[None], use_cache=False).logits[0].float()
    ours = torch.cat(list(Head(network, 1).logits(hidden_states(network, ids))), 1)
    if not torch.allclose(ours, theirs, rtol=0.02, atol=1e-3):
        raise ShellcampError(f"cannot train a {network.config.model_type!r} model: it rescales its logits")


def write_merged(settings: ModelSettings, folder: Path) -> None:
    chat, network = load_chat(settings), load_network(settings)
    stored = network.state_dict()
    tensors = [*network.named_parameters(), *network.named_buffers()]  # Tied weights come once.
    write_model(network, {name: each.detach() for name, each in tensors if name in stored}, folder)
    chat.save(folder)
