"""Which model, and how it is sampled."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from shellcamp.core.errors import suggest
from shellcamp.core.settings.section import AnyCase, Count, Section

_FAMILIES = ("auto", "template", "qwen3", "qwen3.5", "llama-3")


def _known(family: str) -> str:
    if family not in _FAMILIES:
        raise ValueError(f"no such family; {suggest(family, _FAMILIES)}")
    return family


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


class SamplingSettings(Section):
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_tokens: PositiveInt = 2048
