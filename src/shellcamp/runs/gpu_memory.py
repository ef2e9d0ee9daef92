"""Estimate roughly how many bytes each GPU needs, from a model's shape alone.

The shape is the sizes in the model's config.json (see `shapes.py`). Each estimate maps a use of memory, such
as `weights` or `cache`, to its bytes. A rank is one of the learner's processes, and has one GPU.
"""

from shellcamp.recipe import Recipe, VllmSettings
from shellcamp.runs.shapes import Shape

CARD = 80 * 10**9
"""The bytes of an 80 GB GPU. A dry run warns of a learner or a server that would need more."""
_RUNTIME = 2 * 10**9
"""The bytes of CUDA's context and the kernels' work space, and in the learner of one chunk of logits."""
_FLOAT32 = 4
_TRAINED = 4 * _FLOAT32
"""The bytes of a trained parameter: its weight, its gradient and Adam's two moments."""


def _bytes_per_number(recipe: Recipe) -> int:
    return 2 if recipe.model.dtype == "bfloat16" else _FLOAT32


def learner_bytes(recipe: Recipe, shape: Shape, context: int) -> dict[str, int]:
    """Estimate what one rank needs for an episode of `context` tokens, which is never split between ranks."""
    learner = recipe.learner
    size = _bytes_per_number(recipe)
    layers = shape.num_hidden_layers
    widths = max(shape.mixer_widths) + 3 * shape.mlp_width(active=True)
    if learner.lora_rank:
        adapter = learner.lora_rank * layers * (widths + 8 * shape.hidden_size)
        state = size * shape.parameters + _TRAINED * adapter
    else:
        state = _TRAINED * shape.parameters
        if size < _FLOAT32:  # The bfloat16 weights and gradients come on top of a float32 copy.
            state += 2 * size * shape.parameters
    gathered = 0
    if learner.world_size > 1:  # A rank gathers the embeddings, and two layers at a time.
        gathered = size * (shape.parameters - shape.body + 2 * shape.body // layers)
    # The head works in float32, and has a gradient too if it is trained.
    head = shape.head * (_FLOAT32 if learner.lora_rank else 2 * _FLOAT32)
    # For each token, a layer keeps its projections, about as much again between them, and its norms.
    layer = 2 * widths + 8 * shape.hidden_size
    kept = layers * shape.hidden_size + layer if learner.activation_checkpointing else layers * layer
    return {
        "weights_and_optimizer": state // learner.world_size + gathered + head,
        "activations": size * kept * max(context, learner.micro_batch_tokens),
        "runtime": _RUNTIME,
    }


def server_bytes(recipe: Recipe, vllm: VllmSettings, shape: Shape, context: int) -> dict[str, int]:
    """Estimate the least that a vLLM server needs on each GPU, to cache one episode of `context` tokens.

    The server will really take all that `vllm.gpu_memory` allows it.
    """
    size = _bytes_per_number(recipe)
    heads = shape.num_key_value_heads or shape.num_attention_heads
    return {
        "weights": size * shape.parameters // vllm.tensor_parallel,
        "cache": size * shape.cached * context // min(vllm.tensor_parallel, heads),
        "runtime": _RUNTIME,
    }


def local_sampler_bytes(recipe: Recipe, shape: Shape) -> dict[str, int]:
    """Estimate what the local sampler adds to the first rank's GPU.

    It needs its own copy of the weights only if the learner has several ranks, or if RL has a lag.
    """
    size = _bytes_per_number(recipe)
    has_own_weights = recipe.learner.world_size > 1 or bool(recipe.rl and recipe.rl.lag)
    return {
        "weights": size * shape.parameters if has_own_weights else 0,
        "cache": size * shape.cached * recipe.model.cache_tokens,
    }


def local_teacher_bytes(teacher: Recipe, shape: Shape, *, attempts: bool) -> dict[str, int]:
    """Estimate what a teacher in the run's process adds. It has a cache only if it `attempts` tasks."""
    cache = local_sampler_bytes(teacher, shape)["cache"] if attempts else 0
    return {"weights": _bytes_per_number(teacher) * shape.parameters, "cache": cache}
