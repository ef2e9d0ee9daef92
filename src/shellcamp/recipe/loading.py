"""Read a recipe, apply overrides, and say plainly what is wrong with it."""

import copy
import re
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.files import read_toml
from shellcamp.core.task import Kind
from shellcamp.core.validation import invalid_values
from shellcamp.recipe import AgentSettings, Recipe, SamplingSettings, Section
from shellcamp.recipe.agent import HeldOutSettings
from shellcamp.recipe.reward import PartSettings
from shellcamp.recipe.tasks import OpenEnvFamily

SHIPPED = Path(__file__).with_name("shipped")
_WRONG_TYPE = {"tuple_type": 'must be a list, such as ["a", "b"]'} | dict.fromkeys(
    ("dict_type", "model_type"), "must be a table; set a key inside it"
)


def read_recipe(source: str | Path | None, overrides: Mapping[str, Any] | None) -> Recipe:
    """Read and validate a recipe as it is written. `load_recipe` then adds its agents' defaults."""
    data = read_toml(_locate(source)) if source else {}
    for key, value in (overrides or {}).items():
        # TOML has no null, so `false` takes a table away.
        assign(data, key, None if value is False and key in _OPTIONAL else copy.deepcopy(value))
    try:
        return Recipe.model_validate(data)
    except ValidationError as error:
        invalid = invalid_values(error)[0]
        key = invalid.key
        overridden = any(
            f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for name in overrides or ()
        )
        where = "" if overridden or not source else f"{source}: "
        if invalid.is_unknown:
            key = next((name for name in overrides or () if name.startswith(f"{key}.")), key)
            raise InputError(f"{where}unknown key {key!r}; {_nearest(key)}") from error
        if invalid.is_missing:
            raise InputError(f"{where}{invalid.message()}; set it, or drop its table") from error
        raise InputError(where + invalid.message(_WRONG_TYPE.get(invalid.error_type, ""))) from error


def for_evaluation(recipe: Recipe, name: str = "") -> Recipe:
    """Move `eval.agent` and `eval.sampling` into the tables that they override.

    If `name` is one of `[eval.sets]`, that set's own settings are applied on top.
    """
    sampling, attempts = recipe.eval.sampling, recipe.eval.attempts
    if named := recipe.eval.sets.get(name):
        sampling, attempts = sampling | named.sampling, named.attempts or attempts
    rest = {"agent": {}, "sampling": {}, "sets": {}, "attempts": attempts}
    return recipe.model_copy(
        update={
            "agent": recipe.agent_table(name if named else "eval"),
            "sampling": recipe.sampling.model_copy(update=sampling),
            "eval": recipe.eval.model_copy(update=rest),
        }
    )


def set_named_by(recipe: Recipe, tasks: str | Path) -> str:
    """Return the name of the first of `[eval.sets]` whose path is `tasks`, or "" if there is none."""
    wanted = Path(tasks).expanduser().resolve()
    paths = {name: Path(named.path).expanduser().resolve() for name, named in recipe.eval.sets.items()}
    return next((name for name, path in paths.items() if path == wanted), "")


def parse_override(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML, or else plain text."""
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"--set {text!r}: write it as key=value, such as rl.steps=10")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except tomllib.TOMLDecodeError:
        return key, raw
    wants_text = _KEYS.get(key) in (str, str | None)
    return key, raw if wants_text and not isinstance(value, str) else value


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def _locate(source: str | Path) -> Path:
    known = shipped()
    if (path := Path(source).expanduser()).is_file():
        return path
    if str(source).lower() in known:
        return known[str(source).lower()]
    raise InputError(f"{source}: neither a file nor a recipe that ships; {suggest(str(source), known)}")


def assign(data: dict[str, Any], key: str, value: Any) -> None:
    # An image's name may hold dots of its own.
    parts = key.split(".", 2) if key.startswith("sandbox.images.") else key.split(".")
    if hit := re.fullmatch(r"sandbox\.image_settings\.(.+)\.(workdir|env(?:\.\w+)?)", key):
        parts = ["sandbox", "image_settings", hit[1], *hit[2].split(".")]
    *tables, last = parts
    for name in map(str.lower, tables) if "agent.kinds." in key else tables:  # A kind may be in any case.
        data = data.setdefault(name, {})
        if not isinstance(data, dict):
            raise InputError(f"cannot set {key}: {name} is {data!r}, not a table")
    data[last] = value


def keys_of(section: type[Section], prefix: str = "") -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field.annotation
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys |= keys_of(kind, f"{prefix}{name}.")
    return keys


_OWN_KEYS = keys_of(Recipe)
_OPTIONAL = (
    "sft",
    "distill",
    "rl",
    "reward",
    "reward.judge",
    "vllm",
    "ray",
    "tasks.generate",
    "tasks.openenv",
)
_KEYS = _OWN_KEYS | keys_of(AgentSettings, "eval.agent.") | keys_of(SamplingSettings, "eval.sampling.")
for _kind in typing.get_args(Kind):
    for _table in (f"agent.kinds.{_kind}", f"eval.agent.kinds.{_kind}"):
        _KEYS |= {_table: dict} | keys_of(AgentSettings, f"{_table}.")


def _nearest(key: str) -> str:
    table, _, name = key.rpartition(".")
    if table.startswith("reward.parts."):
        return suggest(key, [f"{table}.{field}" for field in PartSettings.model_fields])
    if table.startswith("tasks.openenv.families."):
        return suggest(key, [f"{table}.{field}" for field in OpenEnvFamily.model_fields])
    if table.startswith("eval.sets."):
        own = ".".join(key.split(".")[:3]) + "."
        known = keys_of(HeldOutSettings, own) | keys_of(AgentSettings, f"{own}agent.")
        return suggest(key, known | keys_of(SamplingSettings, f"{own}sampling."))
    misplaced = [valid for valid in _OWN_KEYS if valid.endswith(f".{name}")]
    if misplaced and table in ("", *_KEYS):
        return f"did you mean {' or '.join(map(repr, misplaced))}?"
    siblings = [valid for valid in _KEYS if valid.rpartition(".")[0] == table]
    return suggest(key, siblings or _KEYS)
