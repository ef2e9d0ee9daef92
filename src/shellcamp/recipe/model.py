"""Which model, and how it is sampled."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, PositiveFloat, PositiveInt, ValidationInfo

from shellcamp.core.errors import suggest
from shellcamp.recipe.section import AnyCase, Count, Section

_FAMILIES = ("auto", "template", "qwen3", "qwen3.5", "llama-3")


def _known(family: str) -> str:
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


def _for_a_server(body: dict[str, Any], settings: ValidationInfo) -> dict[str, Any]:
    if body and not settings.data.get("base_url"):
        raise ValueError("only a chat server takes it; give --base-url, or remove it")
    for name, fix in _OWN_PARAMETERS.items():
        if name in body:
            raise ValueError(f"it cannot hold {name}; {fix}")
    return body


Family = Annotated[str, AnyCase, AfterValidator(_known)]


class ModelSettings(Section):
    name: str = ""
    context: PositiveInt | None = None
    thinking: bool | None = None
    keep_thinking: bool | None = None
    family: Family = "auto"
    dtype: Annotated[Literal["float32", "bfloat16"], AnyCase] = "float32"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), AnyCase] = "auto"
    cache_tokens: PositiveInt = 32768
    base_url: str = ""
    api_key_env: str = "OPENAI_API_KEY"
    retries: Count = 5
    timeout: PositiveFloat = 600
    """The seconds within which a chat server must have sent its whole answer to one try."""
    extra_body: Annotated[dict[str, JsonValue], AfterValidator(_for_a_server)] = {}
    """Further parameters for each request to a chat server, such as `top_k` or `reasoning_effort`."""


class SamplingSettings(Section):
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_tokens: PositiveInt = 2048
