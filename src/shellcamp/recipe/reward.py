"""The recipe's table `[reward]`, which changes what training pays and never an evaluation's score.

A rubric is a weighted sum of parts, such as correctness and format. The judge is a model that scores how the
agent behaved. `section.py` explains the fields' annotations.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, StringConstraints

from shellcamp.recipe.section import MAY_CHANGE, AnyCase, Count, Flag, Section, Weight

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _check_names(table: Any) -> Any:
    """Check the names in a table and put them in lower case. They become parts of the names of metrics."""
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
    """One part of a rubric."""

    weight: float
    """The weight of the part in the rubric's sum."""
    function: Annotated[str, Flag.CODE] = ""
    """Your own function, as `module:attribute`. Without it, the part's name is that of a built-in one.
    See docs/extending.md#your-own-reward."""


def _number_as_weight(value: Any) -> Any:
    return value if isinstance(value, dict | PartSettings) else {"weight": value}


Part = Annotated[PartSettings, BeforeValidator(_number_as_weight)]
Behaviours = Annotated[dict[str, Text], BeforeValidator(_check_names), AfterValidator(_not_empty)]


class JudgeSettings(Section):
    """A model on a chat server that scores how the agent behaved."""

    model: Text
    """The judge's name on its server."""
    base_url: Annotated[Text, MAY_CHANGE, Flag.URL]
    """The address of the judge's OpenAI-compatible chat server."""
    alpha: Weight = 0
    """The weight of the judge's bonus. With 0, its scores are only logged."""
    behaviours: Behaviours | None = None
    """A table of `name = "description"`, which replaces the default behaviours."""
    max_characters: Annotated[int, Field(ge=2000)] = 40_000
    """The most characters of a transcript that the judge reads. The longest messages lose their middles
    first, and then the rollout loses its own."""
    max_tokens: PositiveInt = 4096
    """The most tokens in the judge's reply."""
    temperature: Weight = 0
    """The judge's sampling temperature."""
    thinking: bool | None = None
    """Whether the judge reasons before it replies. By default its server decides."""
    api_key_env: Annotated[str, MAY_CHANGE] = "OPENAI_API_KEY"
    """The environment variable that holds the key of the judge's server."""
    concurrency: Annotated[PositiveInt, MAY_CHANGE] = 16
    """The most calls to the judge at once."""
    retries: Annotated[Count, MAY_CHANGE] = 2
    """How many further tries a request to the judge gets."""
    timeout: Annotated[PositiveFloat, MAY_CHANGE] = 120
    """The most seconds for one request to the judge."""


class RewardSettings(Section):
    """A rubric over the task's reward, and a judge's bonus."""

    preset: Annotated[Literal["", "atropos"], AnyCase] = ""
    """A ready set of parts with a floor. The only one is `atropos`.
    See docs/rewards.md#the-atropos-preset."""
    parts: Annotated[dict[str, Part], BeforeValidator(_check_names)] = {}
    """The parts of the rubric by name. Each is a weight, or a table of `weight` and `function`.
    See docs/rewards.md#parts."""
    floor: float | None = None
    """The least that the rubric gives. By default it is the preset's floor, or there is none."""
    judge: JudgeSettings | None = None
    """A table that adds a judge of the agent's behaviour. See docs/rewards.md#the-behaviour-judge."""
