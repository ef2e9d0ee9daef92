"""Find the model that `do` is to use, with the prompt and the limits that it was trained with."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shellcamp.agents.shell import ShellAgent
from shellcamp.core.errors import InputError
from shellcamp.export.agent_settings import (
    SETTINGS_FILE,
    is_settings_file,
    read_settings,
    refuse_unsafe_settings,
    shell_agent_of,
    trained_settings,
)
from shellcamp.recipe import AgentSettings, Recipe
from shellcamp.recipe.loading import read_recipe
from shellcamp.runs.recipes import load_for_evaluation
from shellcamp.store.lineage import checkpoint_named_by, run_of_checkpoint
from shellcamp.store.runs import read_manifest

_USED_TABLES = ("seed", "model", "sampling", "agent", "sandbox")
_UNUSED_KEYS = ("sandbox.allow_env", "sandbox.offline_verifiers")


def load_settings(model: str, source: str | None, overrides: Mapping[str, Any]) -> Recipe:
    """Return the recipe for a request. Its `agent` is the one for a shell, and it starts no servers.

    `model` is a run, a stage, a checkpoint, an export, a name on the hub or a name on a chat server. The
    recipe `source`, if there is one, takes the place of the model's own settings. `overrides` win over both.
    An export's `agent.toml` as the `source` counts as the model's own settings.
    """
    for key in overrides:
        if key.partition(".")[0] not in _USED_TABLES or key in _UNUSED_KEYS:
            raise InputError(f"{key}: has no effect on `do`; leave it out")
    if not model.strip():
        raise InputError("--model is empty; give a run, a checkpoint, an export or a model's name")
    model = checkpoint_named_by(model)
    given = {**overrides, "model.name": model}
    refuse_unsafe_settings(source, overrides)
    if not source or is_settings_file(source):
        if source:
            own, source = read_settings(Path(source).expanduser()), None
        else:
            own = _own_settings(model, is_served="model.base_url" in overrides)
        if read_recipe(None, own | given).agent.name != own.get("agent.name"):  # They are another agent's.
            own = {key: value for key, value in own.items() if not key.startswith("agent.")}
        # Training may give commands only seconds in order to go faster, which is too short for real files.
        if own.get("agent.command_timeout", 0) < AgentSettings().command_timeout:
            own.pop("agent.command_timeout", None)
        given = own | given
    recipe = load_for_evaluation(source, given, purpose="agents")
    agent = recipe.agent_for("terminal")
    shell_agent_class(agent)
    return recipe.model_copy(update={"agent": agent, "vllm": None})


def shell_agent_class(settings: AgentSettings) -> type[ShellAgent]:
    """Return the class of the agent that the settings name, or refuse an agent that is no shell agent."""
    agent_class = shell_agent_of(settings)
    if not agent_class:
        raise InputError(
            f"the model's agent is {settings.name!r}, and `do` runs only `bash` and `tmax`; "
            "give --set agent.name=bash"
        )
    return agent_class


def _own_settings(model: str, *, is_served: bool) -> dict[str, Any]:
    """Return the settings that came with a model. A model that shellcamp did not train has none."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if run := run_of_checkpoint(model):
            return trained_settings(read_manifest(run))
        return read_settings(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).is_file() else {}
    if not is_served:
        # Only an export that was uploaded has the file. Loading the model reports a wrong name.
        with suppress(ImportError, OSError, ValueError):
            from huggingface_hub import hf_hub_download

            return read_settings(Path(hf_hub_download(model, SETTINGS_FILE)))
    return {}
