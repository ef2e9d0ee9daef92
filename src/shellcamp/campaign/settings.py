"""A campaign file. docs/campaigns.md explains each key."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.files import read_toml
from shellcamp.core.trials import Stage
from shellcamp.core.validation import invalid_values
from shellcamp.recipe.keys import all_keys, find_setting, flatten
from shellcamp.recipe.loading import assign
from shellcamp.recipe.section import MAY_CHANGE, AnyCase, Section

SHIPPED = Path(__file__).with_name("shipped")
_BY_RECIPE_KEY = ("set", "vary")


def _size(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([mb])\s*", value, re.I)):
        raise ValueError('write it as a number of parameters, or like "135M" or "2B"')
    return round(float(found[1]) * {"m": 1e6, "b": 1e9}[found[2].lower()])


def _share(value: object) -> object:
    """Leaderboards speak in percent, and reports in shares."""
    if isinstance(value, str) and (found := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", value)):
        return float(found[1]) / 100
    if value == 1:
        raise ValueError('no score is above 1; write "1%" if you mean that')
    return value / 100 if isinstance(value, int | float) and value > 1 else value


def _flat(table: object) -> object:
    """An empty table is kept where it turns a part on, as [set.vllm] does."""
    if not isinstance(table, dict):
        return table
    switches: dict[str, Any] = {
        key: {} for key in table if table[key] == {} and find_setting(key).is_optional_table
    }
    return switches | flatten(table)


class Goal(Section):
    model_size: Annotated[PositiveInt, BeforeValidator(_size)]
    benchmark: Annotated[str, Field(pattern=r"\S")]
    threshold: Annotated[float, Field(ge=0, lt=1), BeforeValidator(_share)]

    def __str__(self) -> str:
        size = f"{self.model_size / 1e9:g}B" if self.model_size >= 1e9 else f"{self.model_size / 1e6:g}M"
        return f"a model of at most {size} parameters above {self.threshold * 100:g}% on {self.benchmark}"


class Budget(Section):
    trials: PositiveInt = 10
    minutes: PositiveFloat | None = None


class Proxy(Section):
    tasks: str = ""
    per_family: PositiveInt | None = None
    attempts: PositiveInt | None = None


class Benchmark(Section):
    enabled: bool = True
    attempts: PositiveInt | None = None


class Gates(Section):
    smoke: Annotated[bool, MAY_CHANGE] = True
    dev: Annotated[Proxy, MAY_CHANGE] = Proxy()
    held_out: Annotated[Proxy, MAY_CHANGE] = Proxy()
    benchmark: Annotated[Benchmark, MAY_CHANGE] = Benchmark()
    alpha: Annotated[float, Field(gt=0, le=0.1)] = 0.05
    max_errors: Annotated[float, Field(ge=0, lt=1), MAY_CHANGE] = 0.1


class Planner(Section):
    model: str = ""
    base_url: str = ""
    api_key_env: str = "OPENAI_API_KEY"
    tokens: PositiveInt | None = None


class Campaign(Section):
    """A campaign file. Once a score is known, only the keys that are marked so may change."""

    recipe: Annotated[str, MAY_CHANGE]
    goal: Goal
    stages: Annotated[
        tuple[Annotated[Stage, AnyCase], ...],
        AfterValidator(lambda given: tuple(dict.fromkeys(given))),
        MAY_CHANGE,
    ] = ()
    images: Annotated[tuple[str, ...], MAY_CHANGE] = ()
    set: Annotated[dict[str, Any], BeforeValidator(_flat), MAY_CHANGE] = {}
    vary: Annotated[
        dict[str, Annotated[list[JsonValue], Field(min_length=1)]], BeforeValidator(_flat), MAY_CHANGE
    ] = {}
    budget: Annotated[Budget, MAY_CHANGE] = Budget()
    gates: Gates = Gates()
    planner: Annotated[Planner, MAY_CHANGE] = Planner()


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def load_campaign(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Campaign:
    """`source` is a TOML file or a shipped campaign's name. `overrides` maps dotted keys to values."""
    file = Path(source).expanduser()
    if not file.is_file():
        if str(source).lower() not in (known := shipped()):
            raise InputError(
                f"{source}: neither a file nor a campaign that ships; {suggest(str(source), known)}"
            )
        file = known[str(source).lower()]
    data = read_toml(file)
    for key, value in (overrides or {}).items():
        table, _, rest = key.partition(".")
        if table in _BY_RECIPE_KEY and rest and isinstance(given := _flat(data.get(table, {})), dict):
            data[table] = given | {rest: value}
        else:
            assign(data, key, copy.deepcopy(value))
    try:
        campaign = Campaign.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{source}: {_explain(error)}") from error
    if bool(campaign.planner.model) != bool(campaign.planner.base_url):
        raise InputError(f"{source}: a model plans only with both planner.model and planner.base_url")
    beside = file.parent / campaign.recipe
    return campaign.model_copy(update={"recipe": str(beside)}) if beside.is_file() else campaign


def _explain(error: ValidationError) -> str:
    invalid = invalid_values(error)[0]
    if invalid.is_unknown:
        table = invalid.key.rpartition(".")[0]
        siblings = [key for key, _, _ in all_keys(Campaign) if key.rpartition(".")[0] == table]
        hint = "" if table else "; a recipe's keys go in [set], or as --set set.KEY=VALUE"
        return f"{invalid.message()}{hint}; {suggest(invalid.key, siblings)}"
    if invalid.is_missing:
        return f"{invalid.message()}; see docs/campaigns.md"
    if invalid.key.startswith("vary."):
        return invalid.message("give a list of the values that a trial may take")
    return invalid.message()
