"""The rubric and the behaviour judge. They shape the training reward, and nothing else."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, StringConstraints

from shellcamp.recipe.section import AnyCase, Count, Section, Weight

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _named(table: Any) -> Any:
    """The names go into those of metrics."""
    if not isinstance(table, dict):
        return table
    named = {str(name).strip().lower(): value for name, value in table.items()}
    if len(named) < len(table):
        raise ValueError("two names differ only in letter case; drop one")
    for name in named:
        if ":" in name:
            raise ValueError(f'give it a name, as in mine = {{ weight = 0.1, function = "{name}" }}')
        if not (name.isascii() and name.replace("-", "_").isidentifier()):
            raise ValueError(f"{name!r} is no name; start with a letter, and use letters, digits, - and _")
    return named


def _not_empty(table: dict[str, str]) -> dict[str, str]:
    if not table:
        raise ValueError("name a behaviour, or leave the table out for the defaults")
    return table


class PartSettings(Section):
    weight: float
    function: str = ""
    """`module:attribute`. Without it, the part's name is that of a built-in one."""


Part = Annotated[
    PartSettings, BeforeValidator(lambda v: v if isinstance(v, dict | PartSettings) else {"weight": v})
]
Behaviours = Annotated[dict[str, Text], BeforeValidator(_named), AfterValidator(_not_empty)]


class JudgeSettings(Section):
    model: Text
    base_url: Text
    alpha: Weight = 0
    behaviours: Behaviours | None = None
    max_characters: Annotated[int, Field(ge=2000)] = 40_000
    max_tokens: PositiveInt = 4096
    temperature: Weight = 0
    thinking: bool | None = None
    api_key_env: str = "OPENAI_API_KEY"
    concurrency: PositiveInt = 16
    retries: Count = 2
    timeout: PositiveFloat = 120


class RewardSettings(Section):
    preset: Annotated[Literal["", "atropos"], AnyCase] = ""
    parts: Annotated[dict[str, Part], BeforeValidator(_named)] = {}
    floor: float | None = None
    judge: JudgeSettings | None = None
