"""Rough bytes on each GPU, from a model's shape alone."""

from shellcamp.recipe import Recipe, VllmSettings
from shellcamp.runs.shapes import Shape

CARD = 80 * 10**9
_RUNTIME = 2 * 10**9  # CUDA's context and the kernels' work space; in the learner, also a chunk of logits.
_TRAINED = 16  # A float32 weight, its gradient and Adam's two moments.


def _size(recipe: Recipe) -> int:
    return 2 if recipe.model.dtype == "bfloat16" else 4


def learner_bytes(recipe: Recipe, shape: Shape, context: int) -> dict[str, int]:
    """On one rank, for an episode of `context` tokens, which is never split between ranks."""
    learner, size, layers = recipe.learner, _size(recipe), shape.num_hidden_layers
    world = learner.world_size
    widths = max(shape.mixer_widths) + 3 * shape.mlp_width(active=True)
    if learner.lora_rank:
        adapter = learner.lora_rank * layers * (widths + 8 * shape.hidden_size)
        state = size * shape.parameters + _TRAINED * adapter
    else:
        # Narrower weights have a float32 master, beside themselves and their own gradients.
        state = (_TRAINED + 2 * size * (size < 4)) * shape.parameters
    # A rank gathers the embeddings and two layers at a time. The head works in float32.
    gathered = size * (shape.parameters - shape.body + 2 * shape.body // layers) if world > 1 else 0
    head = shape.head * (4 if learner.lora_rank else 8)
    # For each token, a layer keeps its projections, about as much again between them, and its norms.
    layer = 2 * widths + 8 * shape.hidden_size
    kept = layers * shape.hidden_size + layer if learner.activation_checkpointing else layers * layer
    return {
        "weights_and_optimizer": state // world + gathered + head,
        "activations": size * kept * max(context, learner.micro_batch_tokens),
        "runtime": _RUNTIME,
    }


def server_bytes(recipe: Recipe, vllm: VllmSettings, shape: Shape, context: int) -> dict[str, int]:
    """The least that vLLM needs, with a cache for one episode. It fills the rest of its share with more."""
    heads = shape.num_key_value_heads or shape.num_attention_heads
    return {
        "weights": _size(recipe) * shape.parameters // vllm.tensor_parallel,
        "cache": _size(recipe) * shape.cached * context // min(vllm.tensor_parallel, heads),
        "runtime": _RUNTIME,
    }


def local_sampler_bytes(recipe: Recipe, shape: Shape) -> dict[str, int]:
    """Beside the first rank. It has weights of its own unless it can use the learner's."""
    apart = recipe.learner.world_size > 1 or bool(recipe.rl and recipe.rl.lag)
    return {
        "weights": _size(recipe) * shape.parameters * apart,
        "cache": _size(recipe) * shape.cached * recipe.model.cache_tokens,
    }
