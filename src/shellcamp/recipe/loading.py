"""Read a recipe, apply overrides, and say plainly what is wrong with it."""

import copy
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.files import read_toml
from shellcamp.core.validation import invalid_values
from shellcamp.recipe import ModelSettings, Recipe, VllmSettings
from shellcamp.recipe.keys import all_keys, find_setting, has_named_tables, table_of

SHIPPED = Path(__file__).with_name("shipped")
_WRONG_TYPE = {
    "tuple_type": 'must be a list, such as ["a", "b"]',
    "dict_type": "must be a table; set a key inside it",
    "model_type": "must be a table; set a key inside it",
}
"""Messages in TOML's words, in place of those of pydantic's that name Python's types."""


def read_recipe(source: str | Path | None, overrides: Mapping[str, Any] | None) -> Recipe:
    """Read and validate a recipe as it is written. `load_recipe` then adds its agents' defaults.

    `source` is a file, the name of a shipped recipe, or None for an empty recipe. `overrides` has values by
    dotted key, such as `{"rl.steps": 10}`, which win over the file's.
    """
    data = read_toml(_locate(source)) if source else {}
    for key, value in (overrides or {}).items():
        # TOML has no null, so `false` takes a table away.
        removed = value is False and find_setting(key).is_optional_table
        assign(data, key, None if removed else copy.deepcopy(value))
    try:
        return Recipe.model_validate(data)
    except ValidationError as error:
        invalid = invalid_values(error)[0]
        key = invalid.key
        where = "" if is_overridden(key, overrides or ()) or not source else f"{source}: "
        if invalid.is_unknown:
            key = next((name for name in overrides or () if name.startswith(f"{key}.")), key)
            raise InputError(f"{where}unknown key {key!r}; {_suggest_key(key)}") from error
        if invalid.is_missing:
            raise InputError(f"{where}{invalid.message()}; set it, or drop its table") from error
        raise InputError(where + invalid.message(_WRONG_TYPE.get(invalid.error_type, ""))) from error


def is_overridden(key: str, overrides: Iterable[str]) -> bool:
    """Tell whether one of these overrides sets the key, a table around it, or a key inside it."""
    # Keys are compared in lower case, since a kind of task or a rubric's part may have any letter case.
    key = f"{key.lower()}."
    names = [f"{name.lower()}." for name in overrides]
    return any(name.startswith(key) or key.startswith(name) for name in names)


def for_evaluation(recipe: Recipe, name: str = "") -> Recipe:
    """Move `eval.agent` and `eval.sampling` into the tables that they override.

    If `name` is one of `[eval.sets]`, that set's own settings are applied on top.
    """
    sampling, attempts = recipe.eval.sampling, recipe.eval.attempts
    if named := recipe.eval.sets.get(name):
        sampling = sampling | named.sampling
        attempts = named.attempts or attempts
    rest = {"agent": {}, "sampling": {}, "sets": {}, "attempts": attempts}
    return recipe.model_copy(
        update={
            "agent": recipe.agent_table(name if named else "eval"),
            "sampling": recipe.sampling.model_copy(update=sampling),
            "eval": recipe.eval.model_copy(update=rest),
        }
    )


def for_teacher(recipe: Recipe) -> Recipe:
    """Return a recipe that trains nothing, and whose `[model]`, `[vllm]` and `[sampling]` are the teacher's.

    Without a teacher, or if that is the student itself, the model and its servers stay as they are.
    """
    teacher = recipe.teacher
    changes: dict[str, Any] = dict.fromkeys(("teacher", "sft", "distill", "rl"))
    if teacher:
        changes["sampling"] = recipe.sampling.model_copy(update=teacher.sampling)
    if teacher and not teacher.is_student:
        inherited = recipe.model.model_dump(include={"device"})
        changes["model"] = ModelSettings.model_validate(inherited | teacher.model)
        changes["vllm"] = None if teacher.vllm is None else VllmSettings.model_validate(teacher.vllm)
    return recipe.model_copy(update=changes)


def teacher_servers(recipe: Recipe) -> VllmSettings | None:
    """Return the settings of the teacher's own vLLM servers, if it has any and a stage uses it."""
    is_used = recipe.distill or (recipe.rl and recipe.rl.distill)
    has_servers = recipe.teacher and recipe.teacher.vllm is not None
    return for_teacher(recipe).vllm if is_used and has_servers else None


def set_named_by(recipe: Recipe, tasks: str | Path) -> str:
    """Return the name of the first of `[eval.sets]` whose path is `tasks`, or "" if there is none."""
    wanted = Path(tasks).expanduser().resolve()
    paths = {name: Path(named.path).expanduser().resolve() for name, named in recipe.eval.sets.items()}
    return next((name for name, path in paths.items() if path == wanted), "")


def parse_override(text: str) -> tuple[str, Any]:
    """Split `key=value`, where the value is TOML, or else plain text."""
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"--set {text!r}: write it as key=value, such as rl.steps=10")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except tomllib.TOMLDecodeError:
        return key, raw
    setting = find_setting(key)
    wants_text = setting.is_field and setting.fields[-1].annotation in (str, str | None)
    return key, raw if wants_text and not isinstance(value, str) else value


def shipped() -> dict[str, Path]:
    """Return the file of each recipe that ships in the package, by its name."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def _locate(source: str | Path) -> Path:
    """Return the file that `source` names. A file of the user's wins over a shipped recipe of that name."""
    known = shipped()
    if (path := Path(source).expanduser()).is_file():
        return path
    if str(source).lower() in known:
        return known[str(source).lower()]
    raise InputError(f"{source}: neither a file nor a recipe that ships; {suggest(str(source), known)}")


def assign(data: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in nested tables, and make the tables that are missing."""
    # An image's name may hold dots of its own.
    parts = key.split(".", 2) if key.startswith("sandbox.images.") else key.split(".")
    if hit := re.fullmatch(r"sandbox\.image_settings\.(.+)\.(workdir|env(?:\.\w+)?)", key):
        parts = ["sandbox", "image_settings", hit[1], *hit[2].split(".")]
    *tables, last = parts
    if "agent.kinds." in key:  # A kind may be written in any letter case.
        tables = [name.lower() for name in tables]
    for name in tables:
        data = data.setdefault(name, {})
        if not isinstance(data, dict):
            raise InputError(f"cannot set {key}: {name} is {data!r}, not a table")
    data[last] = value


def _suggest_key(key: str) -> str:
    """Suggest what an unknown key was meant to be: the same name in another table, or a similar name."""
    prefix, dot, name = key.rpartition(".")
    known = [dotted for dotted, _, _ in all_keys()]
    around = find_setting(prefix)
    table = table_of(around.fields[-1]) if around.fields and not around.is_unknown else None
    if prefix and not table:
        return suggest(key, known)
    misplaced = [other for other in known if other.endswith(f".{name}") and ".NAME." not in other]
    if misplaced and not any(map(has_named_tables, around.fields)):
        return f"did you mean {' or '.join(map(repr, misplaced))}?"
    return suggest(key, [prefix + dot + sibling for sibling in (table or Recipe).model_fields])
