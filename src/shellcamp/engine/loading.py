"""Load a model by name or from a folder, and find out what its architecture allows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.engine.attention import TREE_ATTENTION, without_cudnn
from shellcamp.engine.chat import Chat, from_pretrained, load_chat, load_error
from shellcamp.engine.head import Head, use_fp32_head
from shellcamp.engine.weights import MULTIMODAL_TO_TEXT, is_from_multimodal, write_model
from shellcamp.recipe import ModelSettings
from shellcamp.store.lineage import layers_of, locate

TREE_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
"""The architectures whose layers mix tokens through plain causal attention alone, so a prefix tree is exact.

Any other architecture runs one sequence at a time, with no state shared between sequences.
"""
HYBRID_ARCHITECTURE = "qwen3_5_text"
"""The architecture of Qwen3.5's text model, which `hybrid.py` runs."""


@dataclass(frozen=True)
class LocalModel:
    """A model whose weights are in this process."""

    network: Any
    """A transformers causal language model."""
    chat: Chat


def choose_device(settings: ModelSettings) -> str:
    """Resolve `model.device`. The value `auto` takes a GPU if PyTorch sees one."""
    device = settings.device
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and not torch.cuda.is_available():
        raise InputError(f"model.device = {device!r}, but PyTorch sees no GPU; use 'cpu' or 'auto'")
    return device


def load_model(settings: ModelSettings) -> LocalModel:
    """Load a model onto its device, frozen. Adapters are merged in, so the result is always a plain model."""
    device = choose_device(settings)
    chat = load_chat(settings)
    network = _load_network(settings)
    network.to(device).eval().requires_grad_(False)
    use_fp32_head(network)
    if takes_trees(network) or architecture_of(network) == HYBRID_ARCHITECTURE:
        network.set_attn_implementation(TREE_ATTENTION)
    return LocalModel(network, chat)


def write_merged(settings: ModelSettings, folder: Path) -> None:
    """Load a checkpoint and write it as a whole model, which needs neither peft nor a base."""
    chat = load_chat(settings)
    network = _load_network(settings)
    persistent = network.state_dict()
    tensors = [*network.named_parameters(), *network.named_buffers()]  # Tied weights come once.
    write_model(network, {name: tensor.detach() for name, tensor in tensors if name in persistent}, folder)
    chat.save(folder)


def _load_network(settings: ModelSettings) -> Any:
    """Load the base model on the CPU as transformers has it, and merge each adapter into it."""
    transformers.logging.disable_progress_bar()
    name = locate(settings.name)
    try:
        base, adapters = layers_of(name)
        network = from_pretrained(
            transformers.AutoModelForCausalLM, base, settings, dtype=getattr(torch, settings.dtype)
        )
        for adapter in reversed(adapters):
            from peft import PeftModel  # It is slow to import, and most evaluations do without it.

            renames = MULTIMODAL_TO_TEXT if is_from_multimodal(network) else None
            network = PeftModel.from_pretrained(network, str(adapter), key_mapping=renames).merge_and_unload()
    except (OSError, ValueError) as error:
        raise load_error(name, error) from error
    network.name_or_path = name  # peft records this as the base of any adapter that is added.
    return network


def architecture_of(network: Any) -> str | None:
    """Return the name of the network's architecture, or None if the model brings its own code.

    Such code may keep a known name and compute something else, which the fast paths would skip.
    """
    return None if network.is_remote_code() else str(network.config.model_type)


def takes_trees(network: Any) -> bool:
    """Tell whether the network gives exact results on sequences that are packed as a prefix tree.

    A prefix tree holds the common start of several sequences only once (see `attention.py`).
    """
    config = network.config
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        architecture_of(network) in TREE_ARCHITECTURES
        and not getattr(config, "sliding_window", None)
        # These scalings depend on the longest position in the call, which a tree's sequences would share.
        and rope_type not in ("dynamic", "longrope")
    )


def hidden_states(network: Any, ids: Tensor, **options: Any) -> Tensor:
    """Run the network without its head on `ids` [tokens], and return the states as [tokens, hidden]."""
    with without_cudnn():
        states: Tensor = network.base_model(input_ids=ids[None], use_cache=False, **options).last_hidden_state
    return states[0]


@torch.no_grad()
def check_head(network: Any) -> None:
    """Refuse a model that does more to its logits than `Head` does, since the learner applies `Head`."""
    ids = torch.arange(4, device=network.device)
    theirs = network(input_ids=ids[None], use_cache=False).logits[0].float()
    ours = torch.cat(list(Head(network, temperature=1).logits(hidden_states(network, ids))), 1)
    if not torch.allclose(ours, theirs, rtol=0.02, atol=1e-3):
        raise ShellcampError(f"cannot train a {network.config.model_type!r} model: it rescales its logits")
