"""The recipe's tables `[model]`, `[sampling]` and `[vllm]`.

They say which model is used, how it is sampled, and which vLLM servers may serve it. `section.py` explains
the fields' annotations.
"""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, PositiveFloat, PositiveInt, ValidationInfo

from shellcamp.core.errors import suggest
from shellcamp.recipe.section import MAY_CHANGE, AnyCase, Count, Flag, OnlyWith, Section

MOST_CACHE_TOKENS = 32768
"""The largest cache that the sampler takes by default."""
_FAMILIES = ("auto", "template", "qwen3", "qwen3.5", "llama-3")


def _check_family(family: str) -> str:
    if family not in _FAMILIES:
        raise ValueError(f"no such family; {suggest(family, _FAMILIES)}")
    return family


_OWN_PARAMETERS = {
    "model": "set model.name",
    "messages": "the agent writes them",
    "tools": "the agent offers them",
    "stream": "replies are read whole",
    "n": "set eval.attempts",
    "max_tokens": "set sampling.max_tokens",
    "max_completion_tokens": "set sampling.max_tokens",
}
"""The parameters of a request that `model.extra_body` may not hold, each with the reason or the fix."""


def _check_extra_body(body: dict[str, Any], settings: ValidationInfo) -> dict[str, Any]:
    if body and not settings.data.get("base_url"):
        raise ValueError("only a chat server takes it; give --base-url, or remove it")
    for name, fix in _OWN_PARAMETERS.items():
        if name in body:
            raise ValueError(f"it cannot hold {name}; {fix}")
    return body


Family = Annotated[str, AnyCase, AfterValidator(_check_family)]

_LOADED_HERE = OnlyWith("a model without `model.base_url`", lambda recipe: not recipe.model.base_url)
_READ_HERE = OnlyWith(
    "a model without `model.base_url`, or a checkpoint's folder",
    lambda recipe: not recipe.model.base_url or os.path.isdir(os.path.expanduser(recipe.model.name)),
)
_SAMPLED_HERE = OnlyWith(
    "the local sampler, so neither `[vllm]` nor `model.base_url`",
    lambda recipe: not (recipe.vllm or recipe.model.base_url),
)
_ON_A_CHAT_SERVER = OnlyWith("`model.base_url`", lambda recipe: recipe.model.base_url, "in_overrides")
_ON_ANY_SERVER = OnlyWith(
    "`model.base_url` or `[vllm]`", lambda recipe: recipe.model.base_url or recipe.vllm, "in_overrides"
)
_STARTED_BY_US = OnlyWith("`[vllm]` without `vllm.urls`", lambda recipe: recipe.vllm and not recipe.vllm.urls)
_WITH_WHOLE_WEIGHTS = OnlyWith("`learner.lora_rank = 0`", lambda recipe: recipe.learner.lora_rank == 0)


class ModelSettings(Section):
    """The model that is evaluated or trained."""

    name: Annotated[str, Flag.PATH] = ""
    """A name on the hub, a folder, a checkpoint, or the model's name on the chat server. A run or a stage
    stands for its result. A folder is known by its weights, so it may move."""
    context: Annotated[PositiveInt | None, Flag.MAY_VARY] = None
    """The most tokens in an episode. By default it is the model's own limit, up to 32768, and with a chat
    server there is no limit of ours."""
    thinking: Annotated[bool | None, Flag.MAY_VARY] = None
    """Whether the model reasons before it replies. By default its chat template decides.
    See docs/models.md#thinking."""
    keep_thinking: Annotated[bool | None, Flag.MAY_VARY] = None
    """Whether earlier reasoning stays in the context. By default it does."""
    family: Family = "auto"
    """How messages are rendered: `auto`, `template`, `qwen3`, `qwen3.5` or `llama-3`.
    See docs/models.md#families."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], AnyCase, _LOADED_HERE] = "auto"
    """The precision of the arithmetic: `float32` or `bfloat16`. `auto` takes `bfloat16` where the device is
    faster in it, and a stored run keeps the precision that it began in. See docs/learner.md#precision."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), AnyCase, MAY_CHANGE, _LOADED_HERE] = (
        "auto"
    )
    """Where the model runs: `auto`, `cpu`, `cuda` or `cuda:N`."""
    trust_remote_code: Annotated[bool, _READ_HERE] = False
    """Whether to run the Python code that comes with a model. It runs outside any sandbox, so read it first.
    See docs/models.md#models-with-their-own-code."""
    cache_tokens: Annotated[PositiveInt | None, MAY_CHANGE, _SAMPLED_HERE] = None
    """The size of the sampler's cache. A request reserves its prompt plus `sampling.max_tokens`. By default
    it is what fits in half of the free memory, up to 32768."""
    base_url: Annotated[str, MAY_CHANGE, Flag.URL] = ""
    """The address of an OpenAI-compatible chat server. Its model can be evaluated, and cannot be trained."""
    api_key_env: Annotated[str, MAY_CHANGE, _ON_A_CHAT_SERVER] = "OPENAI_API_KEY"
    """The environment variable that holds the chat server's key. The key is never stored."""
    retries: Annotated[Count, MAY_CHANGE, _ON_A_CHAT_SERVER] = 5
    """How many further tries a request gets. See docs/models.md#whose-fault-a-failure-is."""
    timeout: Annotated[PositiveFloat, MAY_CHANGE, _ON_ANY_SERVER] = 600
    """The seconds within which a server must have sent its whole answer to one try."""
    extra_body: Annotated[dict[str, JsonValue], AfterValidator(_check_extra_body)] = {}
    """A table of further parameters for each request to a chat server, such as `top_k` or
    `reasoning_effort`. See docs/models.md#parameters."""


class SamplingSettings(Section):
    """How a reply is drawn from the model."""

    temperature: Annotated[float, Field(ge=0)] = 1.0
    """The sampling temperature. RL needs one above 0."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the probability from which a token is drawn. RL needs 1."""
    max_tokens: PositiveInt = 2048
    """The most tokens in one reply."""


class VllmSettings(Section):
    """The vLLM servers that sample in place of the local sampler."""

    urls: tuple[str, ...] = ()
    """Servers that are running already. With these, none is started."""
    command: Annotated[tuple[str, ...], Field(min_length=1), _STARTED_BY_US] = ("vllm",)
    """The program that starts a server, as a list of words."""
    arguments: Annotated[tuple[str, ...], _STARTED_BY_US] = ()
    """Words that are added to `vllm serve`. They come after ours, and so override them."""
    servers: Annotated[PositiveInt, _STARTED_BY_US] = 1
    """The number of servers on each node."""
    nodes: Annotated[PositiveInt, _STARTED_BY_US] = 1
    """The number of nodes that run servers."""
    hosts: tuple[str, ...] = ()
    """One host for each node, reached by `cluster.launcher`. Without them, all servers run here."""
    tensor_parallel: Annotated[PositiveInt, _STARTED_BY_US] = 1
    """The number of GPUs of each server."""
    gpu_memory: Annotated[float, Field(gt=0, le=1), _STARTED_BY_US] = 0.85
    """The share of each GPU's memory that a server takes."""
    share_gpu: bool = False
    """Whether the servers and the learner take turns on the same GPUs. Then `rl.lag` must be 0."""
    transfer: Annotated[Literal["auto", "nccl", "files"], AnyCase, _WITH_WHOLE_WEIGHTS] = "auto"
    """How whole weights reach the servers: `nccl` or `files`. `auto` is NCCL if the learner has GPUs of its
    own, and the servers have its version of NCCL. Adapters always go as files."""
    tolerance: PositiveFloat | None = None
    """The largest mean log-prob gap between a server and the learner. By default it is 0.005 for float32
    and 0.15 for bfloat16. See docs/scaling-out.md#the-probe."""
