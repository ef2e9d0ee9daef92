"""Find a model's sizes from what is on this machine. No weights are downloaded, and torch is not needed."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel, PositiveInt

from shellcamp.core.errors import InputError
from shellcamp.recipe import Recipe
from shellcamp.store.lineage import layers_of, read_model_config

_DEFAULT_CONTEXT = 32768
"""The context of a recipe that sets none, unless the model's own is shorter."""
_QWEN35 = {
    "vocab_size": 248320,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_SMOLLM2 = {"vocab_size": 49152, "max_position_embeddings": 8192}
_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 262144}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "tie_word_embeddings")
_HEADS = ("num_attention_heads", "num_key_value_heads")
SHIPPED: dict[str, dict[str, Any]] = {
    name: dict(zip(_SIZES + _HEADS, values, strict=True)) | rest
    for name, values, rest in (
        ("Qwen/Qwen3.5-2B", (24, 2048, 6144, True, 8, 2), _QWEN35 | {"linear_num_value_heads": 16}),
        ("Qwen/Qwen3.5-9B", (32, 4096, 12288, False, 16, 4), _QWEN35 | {"linear_num_value_heads": 32}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", (30, 576, 1536, True, 9, 3), _SMOLLM2),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", (32, 960, 2560, True, 15, 5), _SMOLLM2),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", (24, 2048, 8192, True, 32, 32), _SMOLLM2),
        ("Qwen/Qwen3-0.6B", (28, 1024, 3072, True, 16, 8), _QWEN3 | {"max_position_embeddings": 40960}),
        ("Qwen/Qwen3-4B-Instruct-2507", (36, 2560, 9728, True, 32, 8), _QWEN3),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", (48, 2048, 6144, False, 32, 4), _QWEN3 | _EXPERTS),
    )
}
"""The sizes of the shipped recipes' models by hub name, each with the keys of its config.json."""


class Shape(BaseModel):
    """The sizes of a text model, as its config.json names them. Norms and biases are too small to count."""

    model_type: str = ""
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: int = 0
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = False
    num_experts: int = 0
    num_local_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0
    layer_types: list[str] | None = None
    full_attention_interval: PositiveInt = 1
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0

    @property
    def attention_layers(self) -> int:
        """The number of layers with full attention. The others are recurrent."""
        if self.layer_types:
            return sum(kind != "linear_attention" for kind in self.layer_types)
        return self.num_hidden_layers // self.full_attention_interval

    @property
    def needs_fla(self) -> bool:
        """Whether its recurrent layers need the kernels of flash-linear-attention, as Qwen3.5's do."""
        if self.model_type:
            return self.model_type.startswith("qwen3_5")
        return bool(self.linear_num_value_heads)  # `SHIPPED` gives only sizes.

    @property
    def query_width(self) -> int:
        """The summed width of the queries of an attention layer's heads."""
        return self.num_attention_heads * self._head_size

    @property
    def _head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def _keys_and_values(self) -> int:
        return 2 * (self.num_key_value_heads or self.num_attention_heads) * self._head_size

    @property
    def cached(self) -> int:
        """How many numbers a sampler's cache keeps for each token."""
        return self.attention_layers * self._keys_and_values

    @property
    def mixer_widths(self) -> tuple[int, int]:
        """The summed widths of the projections of an attention layer, and those of a recurrent layer.

        A mixer is the part of a layer that mixes tokens, as opposed to its MLP. Its width times `hidden_size`
        is the number of its parameters.
        """
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = self.linear_num_value_heads * self.linear_value_head_dim
        queries = self.query_width
        gate = queries if values else 0  # Hybrid models gate their attention's output.
        attention = 2 * queries + gate + self._keys_and_values
        recurrent = 2 * (keys + self.linear_num_value_heads) + 3 * values
        return attention, recurrent

    def mlp_width(self, *, active: bool) -> int:
        """Return the width of a layer's MLP, with all its experts or only those `active` for one token."""
        experts = self.num_experts or self.num_local_experts
        if not experts:
            return self.intermediate_size or 4 * self.hidden_size
        per_expert = self.moe_intermediate_size or self.intermediate_size
        counted = self.num_experts_per_tok if active else experts
        return per_expert * counted + self.shared_expert_intermediate_size

    @property
    def head(self) -> int:
        """The number of parameters in the output head. The embeddings have as many."""
        return self.vocab_size * self.hidden_size

    @property
    def body(self) -> int:
        """The number of parameters in the layers."""
        attention, recurrent = self.mixer_widths
        layers = self.num_hidden_layers
        mixers = self.attention_layers * attention + (layers - self.attention_layers) * recurrent
        return self.hidden_size * (mixers + 3 * layers * self.mlp_width(active=False))

    @property
    def parameters(self) -> int:
        """The number of parameters in the whole model."""
        return self.body + self.head * (1 if self.tie_word_embeddings else 2)

    @property
    def active_parameters(self) -> int:
        """The number of parameters by which one token is multiplied: the head's, and those of its experts."""
        idle_width = self.mlp_width(active=False) - self.mlp_width(active=True)
        return self.head + self.body - 3 * self.num_hidden_layers * self.hidden_size * idle_width


def context_of(recipe: Recipe, shape: Shape | None) -> int:
    """Return the most tokens in an episode, and refuse a `model.context` that the model cannot take."""
    model = recipe.model
    longest = shape.max_position_embeddings if shape else None
    if model.context and longest and model.context > longest:
        raise InputError(
            f"model.context = {model.context}, but {model.name} takes at most {longest}; lower it"
        )
    return model.context or min(longest or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)


def find_shape(name: str, *, download: bool = False) -> Shape | None:
    """Find a model's sizes in its folder, the Hugging Face cache or `SHIPPED`, or else return None.

    For an adapter, the sizes are those of its base model. With `download`, the hub is asked for its config.
    """
    with suppress(InputError):  # Loading the model will report a broken adapter.
        name, _ = layers_of(name)
    shipped = {key.lower(): value for key, value in SHIPPED.items()}
    config = read_model_config(name, download=download) or shipped.get(name.lower(), {})
    with suppress(ValueError, TypeError):
        merged = config | (config.get("text_config") or {})
        return Shape.model_validate({key: value for key, value in merged.items() if value is not None})
    return None
