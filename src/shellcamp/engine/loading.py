"""Load a model by name or from a folder, and find out what its architecture allows."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.settings import ModelSettings
from shellcamp.engine import attention
from shellcamp.engine.chat import Chat, base_of, load_chat, locate, unloadable

# Every layer of these mixes tokens through plain causal attention alone, so a tree is exact.
# Any other architecture takes the flat path: one sequence at a time, with its own attention.
TREE_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class LocalModel:
    network: Any
    """A transformers causal language model."""
    chat: Chat


def load_model(settings: ModelSettings) -> LocalModel:
    """An adapter is merged into its base, so the result is always a plain model."""
    device = settings.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device != "cpu" and not torch.cuda.is_available():
        raise InputError(f"model.device = {device!r}, but PyTorch sees no GPU; use 'cpu' or 'auto'")
    transformers.logging.disable_progress_bar()
    name, chat = locate(settings.name), load_chat(settings)
    try:
        network = _load_network(name, getattr(torch, settings.dtype))
    except (OSError, ValueError) as error:
        raise unloadable(name, error) from error
    network.to(device).eval().requires_grad_(False)
    if _tree_is_exact(network.config):
        network.set_attn_implementation(attention.NAME)
    return LocalModel(network, chat)


def _load_network(name: str, dtype: torch.dtype) -> Any:
    if base := base_of(name):
        from peft import PeftModel  # Slow to import, and most evaluations do without.

        return PeftModel.from_pretrained(_load_network(base, dtype), name).merge_and_unload()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def _tree_is_exact(config: Any) -> bool:
    # These scalings depend on the longest position in the call, which a tree would share.
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        config.model_type in TREE_ARCHITECTURES
        and not getattr(config, "sliding_window", None)
        and rope not in ("dynamic", "longrope")
    )


def takes_trees(network: Any) -> bool:
    return bool(network.config._attn_implementation == attention.NAME)


def hidden_states(network: Any, ids: Tensor, **options: Any) -> Tensor:
    """The last hidden state of each token of one row."""
    with attention.without_cudnn():
        states: Tensor = network.base_model(input_ids=ids[None], use_cache=False, **options).last_hidden_state
    return states[0]


def logits_of(network: Any, hidden: Tensor) -> Tensor:
    logits: Tensor = network.get_output_embeddings()(hidden).float()
    if cap := getattr(network.config.get_text_config(), "final_logit_softcapping", None):
        return torch.tanh(logits / cap) * float(cap)
    return logits


@torch.no_grad()
def check_head(network: Any) -> None:
    """The learner applies the head itself, which is wrong for a model that does more to its logits."""
    ids = torch.arange(4, device=network.device)
    theirs = network(input_ids=ids[None], use_cache=False).logits[0].float()
    if not torch.allclose(logits_of(network, hidden_states(network, ids)), theirs, rtol=0.02, atol=1e-3):
        raise ShellcampError(f"cannot train a {network.config.model_type!r} model: it rescales its logits")
