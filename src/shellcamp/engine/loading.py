"""Load a model by name or from a folder, and find out what its architecture allows."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError

from shellcamp.engine.attention import TREE_ATTENTION
from shellcamp.engine.chat import Chat, from_pretrained, load_chat, load_error
from shellcamp.engine.devices import choose_device, choose_dtype
from shellcamp.engine.head import use_fp32_head
from shellcamp.engine.hybrid import accept_mixers
from shellcamp.engine.linear import speed_up_linears
from shellcamp.engine.memory import discard
from shellcamp.engine.merging import apply_adapters
from shellcamp.engine.shards import UnknownLayout, WeightFiles, build_on_meta
from shellcamp.engine.weights import write_model
from shellcamp.recipe import ModelSettings
from shellcamp.store.lineage import layers_of, locate

TREE_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
"""The architectures whose layers mix tokens through plain causal attention alone, so a prefix tree is exact.

In any other architecture, sequences share nothing.
"""
HYBRID_ARCHITECTURES = ("qwen3_5_text", "qwen3_5_moe_text")
"""The architectures of Qwen3.5's text models, dense and with experts."""
_LARGE_FROM = 1 << 26
"""A model is large if its layers times the square of its width reach this, as at about a billion weights.

For fp32 arithmetic on a CPU, such a model is *compact*: its layers' matrices stay in the bf16 that they were
published in, and are widened for each product. That halves its memory and changes no result.
"""

Use = Literal["training", "sampling", "one_episode", "sharding"]
"""What a model is loaded for.

For `training`, a checkpoint's adapters are merged in, so that the result is a plain model. For `sampling`
alone, a CPU keeps the adapter apart, because merging in bf16 would round it. For `one_episode` it also
leaves the layers' matrices in their files, since copying them would take longer than the episode.

For `sharding`, the model has no weights yet, and each rank reads its own part. If its adapters must be merged
first, or its architecture has no fast path here, it is loaded whole on the CPU instead.
"""

Packing = Literal["tree", "end_to_end", "alone"]
"""How sequences share a row: with their common prefixes there once, whole and one after another, or not."""


@dataclass(frozen=True)
class LocalModel:
    """A model whose weights are in this process."""

    network: Any
    """A transformers causal language model."""
    chat: Chat
    files: WeightFiles | None = None
    """Where the weights are still to be read from, if the network is on the meta device."""
    is_mapped: bool = False
    """Whether the layers' matrices are still mapped from their files, and are to be used where they lie."""


def load_model(settings: ModelSettings, use: Use = "training") -> LocalModel:
    """Load a model onto its device, frozen. `Use` tells how the result depends on what it is for."""
    dtype = getattr(torch, choose_dtype(settings))
    device = "cpu" if use == "sharding" else choose_device(settings)
    chat = load_chat(settings)
    runs_on_cpu = device == "cpu" and use != "sharding"
    files = None
    if use == "sharding" and (built := _build_without_weights(settings, dtype)):
        network, files = built
    else:
        network = _load_base(settings, dtype, may_compact=runs_on_cpu)
    keep_last = runs_on_cpu and use != "training" and takes_trees(network)
    is_mapped = keep_last and use == "one_episode"
    if runs_on_cpu:
        _copy_out_of_files(network, dtype, copy_matrices=not is_mapped)
    network = apply_adapters(network, settings.name, keep_last=keep_last)
    if use != "sharding":
        network.to(device)
    network.eval().requires_grad_(False)
    use_fp32_head(network)
    if runs_on_cpu:
        speed_up_linears(network)
    if takes_trees(network):
        network.set_attn_implementation(TREE_ATTENTION)
    if is_hybrid(network):
        accept_mixers(network)
    return LocalModel(network, chat, files, is_mapped)


def write_merged(settings: ModelSettings, folder: Path) -> None:
    """Load a checkpoint and write it as a whole model, which needs neither peft nor a base."""
    chat = load_chat(settings)
    network = apply_adapters(_load_base(settings, getattr(torch, choose_dtype(settings))), settings.name)
    persistent = network.state_dict()
    tensors = [*network.named_parameters(), *network.named_buffers()]  # Tied weights come once.
    write_model(network, ((name, tensor.detach()) for name, tensor in tensors if name in persistent), folder)
    chat.save(folder)


def _load_base(settings: ModelSettings, dtype: torch.dtype, *, may_compact: bool = False) -> Any:
    """Load the base model on the CPU, as transformers has it.

    With `may_compact`, a large model that was published in bf16 comes in bf16, whatever `dtype` is.
    """
    transformers.logging.disable_progress_bar()
    name = locate(settings.name)
    base, _ = layers_of(name)
    if may_compact and _can_be_compact(settings):
        dtype = torch.bfloat16
    try:
        return from_pretrained(transformers.AutoModelForCausalLM, base, settings, dtype=dtype)
    except (OSError, ValueError) as error:
        raise load_error(name, error) from error


def _can_be_compact(settings: ModelSettings) -> bool:
    """Tell whether the base model is large, of a tree architecture, and was published in bf16."""
    name = locate(settings.name)
    base, _ = layers_of(name)
    try:
        config = from_pretrained(transformers.AutoConfig, base, settings)
    except (OSError, ValueError) as error:
        raise load_error(name, error) from error
    return config.dtype == torch.bfloat16 and config.model_type in TREE_ARCHITECTURES and is_large(config)


def bytes_per_frozen_weight(settings: ModelSettings, use: Use) -> int:
    """Return the size in which `load_model` will store most of a model's weights on a CPU."""
    _, adapters = layers_of(settings.name)
    merges_an_adapter = len(adapters) > (0 if use == "training" else 1)
    dtype: torch.dtype = getattr(torch, choose_dtype(settings))
    if dtype != torch.bfloat16 and not merges_an_adapter and _can_be_compact(settings):
        dtype = torch.bfloat16
    return dtype.itemsize


def _build_without_weights(settings: ModelSettings, dtype: torch.dtype) -> tuple[Any, WeightFiles] | None:
    """Build the network on the meta device, or return None if its weights cannot be read in parts."""
    name = locate(settings.name)
    base, adapters = layers_of(name)
    if adapters or settings.trust_remote_code:
        return None
    config = from_pretrained(transformers.AutoConfig, base, settings)
    is_known = config.get_text_config().model_type in TREE_ARCHITECTURES + HYBRID_ARCHITECTURES
    if not is_known or hasattr(config, "quantization_config"):
        return None
    transformers.logging.disable_progress_bar()
    try:
        return build_on_meta(base, config, dtype)
    except UnknownLayout:
        return None
    except (OSError, ValueError, SafetensorError) as error:
        raise load_error(name, error) from error


def _copy_out_of_files(network: Any, dtype: torch.dtype, *, copy_matrices: bool) -> None:
    """Give each weight memory of its own. If the network is compact, widen all but its layers' matrices.

    transformers maps the weights from their files. Those pages would stay resident beside each joined or
    packed weight that is made from them, so they are given back one weight at a time.
    """
    is_compact = network.dtype != dtype
    matrices = {layer.weight for layer in network.base_model.modules() if isinstance(layer, torch.nn.Linear)}
    users = Counter(parameter.data_ptr() for parameter in network.parameters())
    for parameter in network.parameters():
        if parameter in matrices and not copy_matrices:
            continue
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


def is_hybrid(network: Any) -> bool:
    """Tell whether `hybrid.py` runs the network."""
    return architecture_of(network) in HYBRID_ARCHITECTURES and network.config.hidden_act == "silu"


def packing_of(network: Any) -> Packing:
    """Return how the learner may put several sequences into one row for this network."""
    if takes_trees(network):
        return "tree"
    return "end_to_end" if is_hybrid(network) else "alone"
