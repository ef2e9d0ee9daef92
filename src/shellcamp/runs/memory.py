"""Estimate roughly how much memory a run needs, from a model's shape alone.

The shape is the sizes in the model's config.json (see `shapes.py`). Each estimate maps a use of memory, such
as `weights` or `cache`, to its bytes. A rank is one of the learner's processes, and has one GPU.

A dry run shows the estimates for GPUs. A run on a CPU is refused if the least that it needs is not free.
"""

from shellcamp.core.errors import NotEnoughMemory
from shellcamp.core.host import free_memory
from shellcamp.recipe import Recipe, VllmSettings
from shellcamp.recipe.loading import for_teacher
from shellcamp.recipe.model import MOST_CACHE_TOKENS
from shellcamp.runs.shapes import Shape, find_shape

CARD = 80 * 10**9
"""The bytes of an 80 GB GPU. A dry run warns of a learner or a server that would need more."""
_RUNTIME = 2 * 10**9
"""The bytes of CUDA's context and the kernels' work space, and in the learner of one chunk of logits."""
_CPU_RUNTIME = 5 * 10**8
"""The bytes that PyTorch and transformers take once they are loaded."""
_BFLOAT16 = 2
_FLOAT32 = 4
_TRAINED = 4 * _FLOAT32
"""The bytes of a trained parameter: its weight, its gradient and Adam's two moments."""


def bytes_per_number(recipe: Recipe) -> int:
    """Return the size of a number. `auto` counts as bfloat16, which every recent GPU is faster in."""
    return _FLOAT32 if recipe.model.dtype == "float32" else _BFLOAT16


def learner_bytes(recipe: Recipe, shape: Shape, context: int) -> dict[str, int]:
    """Estimate what one rank needs for an episode of `context` tokens, if every layer checkpoints."""
    learner = recipe.learner
    tokens = max(context, learner.micro_batch_tokens or 0) // learner.sequence_parallel
    trained = _TRAINED - (2 * _FLOAT32 if learner.offload_optimizer else 0)
    size = bytes_per_number(recipe)
    layers = shape.num_hidden_layers
    widths = max(shape.mixer_widths) + 3 * shape.mlp_width(active=True)
    if learner.lora_rank:
        adapter = learner.lora_rank * layers * (widths + 8 * shape.hidden_size)
        state = size * shape.parameters + trained * adapter
    else:
        state = trained * shape.parameters
        if size < _FLOAT32:  # The bfloat16 weights and gradients come on top of a float32 copy.
            state += 2 * size * shape.parameters
    gathered = 0
    if learner.world_size > 1:  # A rank gathers the embeddings, and two layers at a time.
        gathered = size * (shape.parameters - shape.body + 2 * shape.body // layers)
    # The head works in float32, and has a gradient too if it is trained.
    head = shape.head * (_FLOAT32 if learner.lora_rank else 2 * _FLOAT32)
    # For each token, a layer keeps its projections, about as much again between them, and its norms.
    layer = 2 * widths + 8 * shape.hidden_size
    kept = layers * shape.hidden_size + layer
    return {
        "weights_and_optimizer": state // learner.world_size + gathered + head,
        "activations": size * kept * tokens,
        "runtime": _RUNTIME,
    }


def server_bytes(recipe: Recipe, vllm: VllmSettings, shape: Shape, context: int) -> dict[str, int]:
    """Estimate the least that a vLLM server needs on each GPU, to cache one episode of `context` tokens.

    The server will really take all that `vllm.gpu_memory` allows it.
    """
    size = bytes_per_number(recipe)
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
    size = bytes_per_number(recipe)
    has_own_weights = recipe.learner.world_size > 1 or bool(recipe.rl and recipe.rl.lag)
    return {
        "weights": size * shape.parameters if has_own_weights else 0,
        "cache": size * shape.cached * (recipe.model.cache_tokens or MOST_CACHE_TOKENS),
    }


def local_teacher_bytes(teacher: Recipe, shape: Shape, *, attempts: bool) -> dict[str, int]:
    """Estimate what a teacher in the run's process adds. It has a cache only if it `attempts` tasks."""
    cache = local_sampler_bytes(teacher, shape)["cache"] if attempts else 0
    return {"weights": bytes_per_number(teacher) * shape.parameters, "cache": cache}


def refuse_what_cannot_fit(recipe: Recipe) -> None:
    """Raise NotEnoughMemory if a run on this machine's CPU needs more memory than is free, at the very least.

    A GPU reports its own lack of memory, but here the kernel would kill the run without a word.
    """
    from shellcamp.engine.devices import choose_device  # This imports torch.

    if recipe.learner.hosts or recipe.model.device.startswith("cuda"):
        return
    if choose_device(recipe.model) != "cpu" or not (shape := find_shape(recipe.model.name, download=True)):
        return
    needs = _least_cpu_bytes(recipe, shape)
    needed, free = _CPU_RUNTIME + sum(needs.values()), free_memory()
    if needed > free:
        # The weights come last, since a smaller model is the greatest change.
        enough = [remedy for remedy, size in needs.items() if size > needed - free]
        remedy = enough[0] if enough else max(needs, key=lambda remedy: needs[remedy])
        raise NotEnoughMemory(
            f"training {recipe.model.name} needs at least {needed / 1e9:.1f} GB of memory, and "
            f"{free / 1e9:.1f} GB are free; {remedy}"
        )


def _least_cpu_bytes(recipe: Recipe, shape: Shape) -> dict[str, int]:
    """Return the least bytes of each use of main memory, under the advice that would lower them.

    The context does not count, since the episodes may all be much shorter.
    """
    from shellcamp.engine.loading import bytes_per_frozen_weight  # This imports torch.

    needs = {}
    if tokens := recipe.learner.micro_batch_tokens:  # By default the learner picks a size that fits.
        of_one_rank = learner_bytes(recipe, shape, tokens)["activations"]
        needs["lower learner.micro_batch_tokens, or remove it"] = of_one_rank * recipe.learner.world_size
    if recipe.model.cache_tokens:
        needs["lower model.cache_tokens, or remove it"] = local_sampler_bytes(recipe, shape)["cache"]
    if not recipe.learner.lora_rank:
        needs["train an adapter, with learner.lora_rank = 16"] = _TRAINED * shape.parameters
    if recipe.teacher and not recipe.teacher.is_student:
        teacher = for_teacher(recipe)
        is_local = not (teacher.vllm or teacher.model.base_url)
        if is_local and (sizes := find_shape(teacher.model.name, download=True)):
            size = bytes_per_frozen_weight(teacher.model, "sampling")
            needs["choose a smaller teacher.model.name"] = size * sizes.parameters
    size = bytes_per_frozen_weight(recipe.model, "training") if recipe.learner.lora_rank else _BFLOAT16
    needs["choose a smaller model.name"] = size * shape.parameters
    return needs
