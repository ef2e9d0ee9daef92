"""The keys of a campaign file, and how one is loaded. docs/campaigns.md is the user's guide to them.

A campaign runs training trials towards a goal. A gate is a hurdle that a trial must clear. The development
and held-out gates are called proxy gates, since their tasks stand in for the goal's benchmark.
"""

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
"""The folder of the campaigns that ship with the package."""
_TABLES_OF_RECIPE_KEYS = ("set", "vary")
_SIZE_WITH_UNIT = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([mb])\s*", re.IGNORECASE)
_PERCENTAGE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*%\s*")


def _parse_size(value: object) -> object:
    """Read a size such as "135M" or "2B" as a number of parameters."""
    if not isinstance(value, str):
        return value
    found = _SIZE_WITH_UNIT.fullmatch(value)
    if not found:
        raise ValueError('write it as a number of parameters, or like "135M" or "2B"')
    return round(float(found[1]) * {"m": 1e6, "b": 1e9}[found[2].lower()])


def _parse_share(value: object) -> object:
    """Read "40%" or 40 as the share 0.4, since leaderboards speak in percent and reports in shares."""
    if isinstance(value, str) and (found := _PERCENTAGE.fullmatch(value)):
        return float(found[1]) / 100
    if value == 1:
        raise ValueError('no score is above 1; write "1%" if you mean that')
    return value / 100 if isinstance(value, int | float) and value > 1 else value


def _flatten_table(table: object) -> object:
    """Flatten a nested table to dotted keys.

    An empty table is kept as a key if its presence turns a part of the recipe on, as `[set.vllm]` does.
    """
    if not isinstance(table, dict):
        return table
    switches: dict[str, Any] = {
        key: {} for key in table if table[key] == {} and find_setting(key).is_optional_table
    }
    return switches | flatten(table)


class Goal(Section):
    """What a campaign aims for: a model of at most some size that scores above a threshold on a benchmark."""

    model_size: Annotated[PositiveInt, BeforeValidator(_parse_size)]
    """The most parameters that the model may have."""
    benchmark: Annotated[str, Field(pattern=r"\S")]
    """The benchmark, as `name@version`."""
    threshold: Annotated[float, Field(ge=0, lt=1), BeforeValidator(_parse_share)]
    """The score to exceed, with errors counted as zero."""

    def __str__(self) -> str:
        size = f"{self.model_size / 1e9:g}B" if self.model_size >= 1e9 else f"{self.model_size / 1e6:g}M"
        return f"a model of at most {size} parameters above {self.threshold * 100:g}% on {self.benchmark}"


class BudgetSettings(Section):
    """What a campaign may spend, over all its starts."""

    trials: PositiveInt = 10
    """The most trials that train. Scoring the base model does not count."""
    minutes: PositiveFloat | None = None
    """The most minutes. When they are spent, the running trial is stopped and stays open."""


class ProxyGate(Section):
    """The development gate or the held-out gate, whose tasks stand in for the benchmark."""

    tasks: str = ""
    """The gate's tasks, as a path or as the name of one of the recipe's `[eval.sets]`. By default they come
    from the recipe, as `gate_tasks.py` finds them."""
    per_family: PositiveInt | None = None
    """The number of tasks of each family, if they are generated. The default is `tasks.generate.held_out`."""
    attempts: PositiveInt | None = None
    """The number of rollouts for each task, in place of `eval.attempts`."""


class BenchmarkGate(Section):
    """The last gate, which evaluates a promoted trial on the goal's benchmark."""

    enabled: bool = True
    """Whether the benchmark is run. Without it, the goal cannot be met."""
    attempts: PositiveInt | None = None
    """The number of rollouts for each task, in place of `eval.attempts`."""


class GateSettings(Section):
    """The gates that a trial goes through, in their order."""

    smoke: Annotated[bool, MAY_CHANGE] = True
    """Whether each trial first runs as `run --smoke` does."""
    dev: Annotated[ProxyGate, MAY_CHANGE] = ProxyGate()
    held_out: Annotated[ProxyGate, MAY_CHANGE] = ProxyGate()
    benchmark: Annotated[BenchmarkGate, MAY_CHANGE] = BenchmarkGate()
    alpha: Annotated[float, Field(gt=0, le=0.1)] = 0.05
    """The chance that the campaign ever promotes a trial that is no better."""
    max_errors: Annotated[float, Field(ge=0, lt=1), MAY_CHANGE] = 0.1
    """The share of rollouts without a verdict above which the campaign stops."""


class PlannerSettings(Section):
    """The chat model that plans trials. Without one, the rules do."""

    model: str = ""
    """The model's name on its server."""
    base_url: str = ""
    """The address of the model's OpenAI-compatible chat server."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the server's key."""
    tokens: PositiveInt | None = None
    """The most tokens that the model may spend. After that, the rules plan."""


class Campaign(Section):
    """A campaign file. Once a score is stored, only the keys annotated with `MAY_CHANGE` may change."""

    recipe: Annotated[str, MAY_CHANGE]
    """The recipe that all trials start from: a file, or the name of one that ships."""
    goal: Goal
    stages: Annotated[
        tuple[Annotated[Stage, AnyCase], ...],
        AfterValidator(lambda given: tuple(dict.fromkeys(given))),
        MAY_CHANGE,
    ] = ()
    """The stages that a trial may train. By default they are those that the recipe has."""
    images: Annotated[tuple[str, ...], MAY_CHANGE] = ()
    """Images to pull at each start, so that a missing registry shows before any task is fetched."""
    set: Annotated[dict[str, Any], BeforeValidator(_flatten_table), MAY_CHANGE] = {}
    """Changes to the recipe that hold for all trials, by dotted key."""
    vary: Annotated[
        dict[str, Annotated[list[JsonValue], Field(min_length=1)]],
        BeforeValidator(_flatten_table),
        MAY_CHANGE,
    ] = {}
    """The recipe's keys that a trial may change, each with the values that it may take."""
    budget: Annotated[BudgetSettings, MAY_CHANGE] = BudgetSettings()
    gates: GateSettings = GateSettings()
    planner: Annotated[PlannerSettings, MAY_CHANGE] = PlannerSettings()


def shipped() -> dict[str, Path]:
    """Return the file of each campaign that ships, by its name."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def load_campaign(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Campaign:
    """Load a TOML file, or the shipped campaign of this name. `overrides` maps dotted keys to values."""
    file = Path(source).expanduser()
    if not file.is_file():
        known = shipped()
        if str(source).lower() not in known:
            raise InputError(
                f"{source}: neither a file nor a campaign that ships; {suggest(str(source), known)}"
            )
        file = known[str(source).lower()]
    data = read_toml(file)
    for key, value in (overrides or {}).items():
        _override(data, key, value)
    try:
        campaign = Campaign.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{source}: {_explain(error)}") from error
    if bool(campaign.planner.model) != bool(campaign.planner.base_url):
        raise InputError(f"{source}: a model plans only with both planner.model and planner.base_url")
    # A recipe's file is looked for beside the campaign's first.
    beside = file.parent / campaign.recipe
    return campaign.model_copy(update={"recipe": str(beside)}) if beside.is_file() else campaign


def _override(data: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in a campaign's data.

    `[set]` and `[vary]` are flat tables of dotted recipe keys. So `set.rl.steps` sets their entry "rl.steps",
    and makes no nested table.
    """
    table, _, recipe_key = key.partition(".")
    if table in _TABLES_OF_RECIPE_KEYS and recipe_key:
        given = _flatten_table(data.get(table, {}))
        if isinstance(given, dict):
            data[table] = given | {recipe_key: value}
            return
    assign(data, key, copy.deepcopy(value))


def _explain(error: ValidationError) -> str:
    """Describe the first thing that is wrong with a campaign, and how to fix it."""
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
