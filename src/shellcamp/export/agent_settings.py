"""The settings with which a trained model acts: its prompt, its agent's limits and its sampling.

A run has them in its manifest, and an exported model in `agent.toml`, which is a recipe. They are passed
around by dotted key, such as `{"agent.max_turns": 3}`. Only the keys listed here are written or read, so an
export gives away no address or command of its run, and a downloaded one cannot ask for any.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from shellcamp.agents.shell import ShellAgent
from shellcamp.agents.spec import spec_of
from shellcamp.agents.table import AGENTS
from shellcamp.core.errors import InputError
from shellcamp.core.files import read_toml
from shellcamp.recipe import AgentSettings, Recipe, SamplingSettings
from shellcamp.recipe.keys import flatten
from shellcamp.recipe.loading import assign, for_evaluation, read_recipe
from shellcamp.store.runs import Manifest

SETTINGS_FILE = "agent.toml"
_KEYS_OF_EVERY_AGENT = frozenset({"name", "max_turns", "max_tokens"})
_AGENT_KEYS = _KEYS_OF_EVERY_AGENT | {
    "format",
    "system",
    "submit",
    "submit_on_failure",
    "max_format_errors",
    "max_output",
    "command_timeout",
    "compact",
    "compact_after",
}
_KEYS = {
    "model.context",
    *(f"agent.{key}" for key in _AGENT_KEYS),
    *(f"sampling.{key}" for key in SamplingSettings.model_fields),
}
_TABLES = {key.partition(".")[0] for key in _KEYS}
_HEADER = (
    "# The settings that this model was trained with. `shellcamp do` reads them, and so does --recipe.\n"
)


def trained_settings(manifest: Manifest) -> dict[str, Any]:
    """Return a run's settings for terminal tasks or, if it had none, for its most frequent kind of task.

    They are those of its evaluations. If those had another agent or prompt, the agent is that of training.
    """
    kinds = Counter(task.kind for task in manifest.tasks.values())
    kind = kinds.most_common(1)[0][0] if kinds and not kinds["terminal"] else "terminal"
    stored = {
        key: value
        for key, value in manifest.settings.items()
        if value is not None and key.removeprefix("eval.").replace(f".kinds.{kind}.", ".") in _KEYS
    }
    recipe = read_recipe(None, stored)
    trained, agent = recipe.agent_for(kind), recipe.agent_for(kind, "eval")
    if (agent.name, agent.system) != (trained.name, trained.system):
        agent = trained
    return _portable(for_evaluation(recipe).model_copy(update={"agent": agent}))


def read_settings(file: Path) -> dict[str, Any]:
    """Read an export's `agent.toml`."""
    return _portable(read_recipe(file, None))


def is_settings_file(source: str | Path) -> bool:
    """Tell whether a recipe is an export's. Only the name counts, since a download chooses all the rest."""
    file = Path(source).expanduser()
    return file.name.lower() == SETTINGS_FILE and file.is_file()


def refuse_unsafe_settings(source: str | Path | None, overrides: Mapping[str, Any]) -> None:
    """Refuse an `agent.toml` that is given as a recipe, if it sets an unlisted key or names code to import.

    Any other recipe is the user's own, and passes. So does an agent that the user names in `overrides`.
    """
    if not source or not is_settings_file(source):
        return
    file = Path(source).expanduser()
    for table, values in read_toml(file).items():
        # Even an empty table may turn something on, as `[vllm]` does.
        keys = [f"{table}.{name}" for name in values] if values and isinstance(values, dict) else [table]
        if unlisted := [key for key in keys if key not in _KEYS and key not in _TABLES]:
            raise InputError(
                f"{source}: sets {unlisted[0]!r}, but a file named {SETTINGS_FILE} may have come with "
                "a model, and may hold only its prompt, limits and sampling; if you trust the file, rename it"
            )
    name = read_recipe(file, None).agent.name
    if name not in AGENTS and "agent.name" not in overrides:
        raise InputError(
            f"{source}: the agent {name!r} is not built in, and its code would run on this machine; "
            "if you trust it, name it yourself with --set agent.name=MODULE:ATTRIBUTE"
        )


def settings_text(settings: Mapping[str, Any]) -> str:
    """Write settings as the text of `agent.toml`."""
    tables: dict[str, Any] = {}
    for key, value in sorted(settings.items()):
        assign(tables, key, value)
    return _HEADER + tomli_w.dumps(tables)


def shell_agent_of(settings: AgentSettings) -> type[ShellAgent] | None:
    """Return the class of the agent that the settings name, if it is one of the shell agents."""
    make = spec_of(settings).make
    return make if isinstance(make, type) and issubclass(make, ShellAgent) else None


def _portable(recipe: Recipe) -> dict[str, Any]:
    """Return those of the listed keys that the recipe sets and that its agent reads."""
    unread = {f"agent.{key}" for key in _AGENT_KEYS - _KEYS_OF_EVERY_AGENT - spec_of(recipe.agent).keys}
    given = flatten(recipe.model_dump(mode="json", exclude_unset=True, exclude_none=True))
    settings = {key: value for key, value in given.items() if key in _KEYS - unread}
    # The user's own agent may be named by the path of its file, of which only the last part is kept.
    return settings | {"agent.name": Path(recipe.agent.name).name}
