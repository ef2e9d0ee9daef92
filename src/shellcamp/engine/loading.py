"""Load a model by name or from a folder, and find out what its architecture allows."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from shellcamp.core.errors import ShellcampError
from shellcamp.engine.attention import TREE_ATTENTION, AttentionPlan, CausalAttention, without_cudnn
from shellcamp.engine.chat import Chat, from_pretrained, load_chat, load_error
from shellcamp.engine.devices import choose_device, choose_dtype
from shellcamp.engine.fused import FusedBody
from shellcamp.engine.head import Head, use_fp32_head
from shellcamp.engine.joined import LearnerLinear
from shellcamp.engine.linear import speed_up_linears
from shellcamp.engine.memory import discard
from shellcamp.engine.merging import apply_adapters
from shellcamp.engine.weights import write_model
from shellcamp.recipe import ModelSettings
from shellcamp.store.lineage import layers_of, locate

TREE_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
"""The architectures whose layers mix tokens through plain causal attention alone, so a prefix tree is exact.

Any other architecture runs one sequence at a time, with no state shared between sequences.
"""
HYBRID_ARCHITECTURE = "qwen3_5_text"
"""The architecture of Qwen3.5's text model, which `hybrid.py` runs."""
_LARGE_FROM = 1 << 26
"""A model is large if its layers times the square of its width reach this, as at about a billion weights.

For fp32 arithmetic on a CPU, such a model is *compact*: its layers' matrices stay in the bf16 that they were
published in, and are widened for each product. That halves its memory and changes no result.
"""

Use = Literal["training", "sampling", "sharding"]
"""What a model is loaded for.

For `training`, a checkpoint's adapters are merged in, so that the result is a plain model. For `sampling`
alone, a CPU keeps the adapter apart, because merging in bf16 would round it. For `sharding`, the model is
merged and stays on the CPU, mapped from its files, until a rank takes its part.
"""


@dataclass(frozen=True)
class LocalModel:
    """A model whose weights are in this process."""

    network: Any
    """A transformers causal language model."""
    chat: Chat


def load_model(settings: ModelSettings, use: Use = "training") -> LocalModel:
    """Load a model onto its device, frozen. `Use` tells how the result depends on what it is for."""
    dtype = getattr(torch, choose_dtype(settings))
    device = "cpu" if use == "sharding" else choose_device(settings)
    chat = load_chat(settings)
    runs_on_cpu = device == "cpu" and use != "sharding"
    network = _load_base(settings, dtype, may_compact=runs_on_cpu)
    if runs_on_cpu:
        _copy_out_of_files(network, dtype)
    keep_last = runs_on_cpu and use == "sampling" and takes_trees(network)
    network = apply_adapters(network, settings.name, keep_last=keep_last)
    network.to(device).eval().requires_grad_(False)
    use_fp32_head(network)
    if runs_on_cpu:
        speed_up_linears(network)
    if takes_trees(network) or architecture_of(network) == HYBRID_ARCHITECTURE:
        network.set_attn_implementation(TREE_ATTENTION)
    return LocalModel(network, chat)


def write_merged(settings: ModelSettings, folder: Path) -> None:
    """Load a checkpoint and write it as a whole model, which needs neither peft nor a base."""
    chat = load_chat(settings)
    network = apply_adapters(_load_base(settings, getattr(torch, choose_dtype(settings))), settings.name)
    persistent = network.state_dict()
    tensors = [*network.named_parameters(), *network.named_buffers()]  # Tied weights come once.
    write_model(network, {name: tensor.detach() for name, tensor in tensors if name in persistent}, folder)
    chat.save(folder)


def _load_base(settings: ModelSettings, dtype: torch.dtype, *, may_compact: bool = False) -> Any:
    """Load the base model on the CPU, as transformers has it.

    With `may_compact`, a large model that was published in bf16 comes in bf16, whatever `dtype` is.
    """
    transformers.logging.disable_progress_bar()
    name = locate(settings.name)
    base, _ = layers_of(name)
    try:
        config = from_pretrained(transformers.AutoConfig, base, settings)
        if may_compact and config.dtype == torch.bfloat16 and config.model_type in TREE_ARCHITECTURES:
            dtype = torch.bfloat16 if is_large(config) else dtype
        return from_pretrained(transformers.AutoModelForCausalLM, base, settings, dtype=dtype)
    except (OSError, ValueError) as error:
        raise load_error(name, error) from error


def _copy_out_of_files(network: Any, dtype: torch.dtype) -> None:
    """Give each weight memory of its own. If the network is compact, widen all but its layers' matrices.

    transformers maps the weights from their files. Those pages would stay resident beside each joined or
    packed weight that is made from them, so they are given back one weight at a time.
    """
    is_compact = network.dtype != dtype
    matrices = {layer.weight for layer in network.base_model.modules() if isinstance(layer, torch.nn.Linear)}
    users = Counter(parameter.data_ptr() for parameter in network.parameters())
    for parameter in network.parameters():
        mapped = parameter.data
        parameter.data = mapped.to(
            dtype if is_compact and parameter not in matrices else mapped.dtype, copy=True
        )
        if mapped.is_contiguous() and users[mapped.data_ptr()] == 1:
            discard(mapped)


def is_large(config: Any) -> bool:
    """Tell whether a model of a tree architecture is so large that its memory counts for more than speed."""
    return bool(config.num_hidden_layers * config.hidden_size**2 >= _LARGE_FROM)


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


def fuse_for_training(network: Any, checkpoint_from: int) -> None:
    """Make `hidden_states` run the fused forward pass. The network takes trees, and is frozen on a CPU."""
    network.fused_body = FusedBody(network, LearnerLinear, checkpoint_from)


def hidden_states(
    network: Any,
    ids: Tensor,
    *,
    position_ids: Tensor | None = None,
    tree: AttentionPlan | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """Run the network without its head on `ids` [tokens], and return the states as [tokens, hidden].

    The ids are one plain sequence, unless they come with `position_ids` [1, tokens] and a `tree`. With
    `rows`, only those tokens' states are returned.
    """
    if body := getattr(network, "fused_body", None):
        plan = tree or CausalAttention()
        positions = torch.arange(len(ids)) if position_ids is None else position_ids[0]
        fused: Tensor = body(ids, positions, lambda _, *inputs: plan.attend(*inputs), rows)
        return fused
    options = {"position_ids": position_ids, "tree": tree} if tree else {}
    with without_cudnn():
        output = network.base_model(input_ids=ids[None], use_cache=False, **options)
    states: Tensor = output.last_hidden_state[0]
    return states if rows is None else states[rows]


@torch.no_grad()
def check_head(network: Any) -> None:
    """Refuse a model that does more to its logits than `Head` does, since the learner applies `Head`."""
    ids = torch.arange(4, device=network.device)
    theirs = network(input_ids=ids[None], use_cache=False).logits[0].float()
    ours = torch.cat(list(Head(network, temperature=1).logits(hidden_states(network, ids))), 1)
    if not torch.allclose(ours, theirs, rtol=0.02, atol=1e-3):
        raise ShellcampError(f"cannot train a {network.config.model_type!r} model: it rescales its logits")
