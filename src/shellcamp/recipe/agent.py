"""The agent, and how it is evaluated."""

import json
import re
import shlex
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from shellcamp.core.task import Kind
from shellcamp.recipe.model import SamplingSettings
from shellcamp.recipe.section import AnyCase, Section


def _keys_of_a_kind(table: dict[str, Any]) -> dict[str, Any]:
    if "kinds" in table:
        raise ValueError("a kind has no kinds of its own")
    return AgentSettings.model_validate(table).model_dump(exclude_unset=True)


def _as_bash(value: object) -> object:
    """A list of words is quoted, also one that `--set` has passed on as text."""
    if isinstance(value, str) and value.startswith('["'):
        with suppress(ValueError):
            value = json.loads(value)
    return shlex.join(map(str, value)) if isinstance(value, list | tuple) else value


Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]


class AgentSettings(Section):
    name: Annotated[str, AnyCase] = "bash"
    format: Annotated[Literal["auto", "tools", "fenced"], AnyCase] = "auto"
    system: str | None = None
    submit: Annotated[str, Field(pattern=r"^\S(.*\S)?$")] = "submit"
    max_turns: PositiveInt = 64
    max_tokens: PositiveInt | None = None
    max_format_errors: PositiveInt = 3
    max_output: Annotated[int, Field(ge=20)] = 10_000
    timeout: PositiveFloat | None = None
    command_timeout: PositiveFloat = 120
    functions: tuple[Annotated[str, AnyCase], ...] | None = None
    """What the code agent adds to a task's tools. By default only `read_file`, for questions."""
    compact_after: PositiveInt | None = None
    """Characters of history, beyond which the code agent has it summarised."""
    search_url: str = ""
    search_key_env: str = ""
    fetch_hosts: tuple[str, ...] = ()
    """Hosts that `fetch_page` may reach although their addresses are not public."""
    command: Annotated[str, BeforeValidator(_as_bash), Field(pattern=r"^[^\x00]*$")] = ""
    """What the agent `command` runs in the sandbox."""
    files: Names = ()
    """Files and folders of the host that it gets a copy of."""
    packages: Names = ()
    """Requirements that pip installs for an outside agent."""
    python: str = ""
    """In their place: a virtual environment of the host, or its interpreter."""
    options: dict[str, Any] = {}
    """Terminus-2's own."""
    kinds: dict[Annotated[Kind, AnyCase], Annotated[dict[str, Any], AfterValidator(_keys_of_a_kind)]] = {}
    """For each kind of task, the keys that differ."""

    def for_kind(self, kind: str) -> Self:
        """Return these settings with the table of one kind of task applied."""
        own = next((keys for name, keys in self.kinds.items() if name == kind), {})
        return self.model_copy(update=own | {"kinds": {}})

    def overridden(self, keys: dict[str, Any]) -> Self:
        """A kind's table is changed key by key, not replaced."""
        kinds = {kind: self.kinds.get(kind, {}) | own for kind, own in keys.get("kinds", {}).items()}
        return self.model_copy(update=keys | {"kinds": self.kinds | kinds})


def _some_keys_of(section: type[Section]) -> AfterValidator:
    return AfterValidator(lambda table: section.model_validate(table).model_dump(exclude_unset=True))


AgentKeys = Annotated[dict[str, Any], _some_keys_of(AgentSettings)]
SamplingKeys = Annotated[dict[str, Any], _some_keys_of(SamplingSettings)]


def _set_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise ValueError("a set's name becomes a folder's; use up to 64 letters, digits, - and _")
    if name in ("train", "dev", "held_out", "unseen", "eval"):
        raise ValueError("the run has a set of this name already; choose another")
    return name


class HeldOutSettings(Section):
    """A named held-out set. What it does not set comes from `[eval]` and `[tasks]`."""

    path: Annotated[str, Field(pattern=r"\S")]
    """A folder of tasks, a question file or a benchmark."""
    select: Names = ()
    """Globs of task names. With any, only the tasks that match one are evaluated."""
    limit: PositiveInt | None = None
    """The most tasks to evaluate, in place of `tasks.limit`."""
    attempts: PositiveInt | None = None
    """Rollouts for each task, in place of `eval.attempts`."""
    agent: AgentKeys = {}
    """Keys that override `[agent]` and `[eval.agent]`."""
    sampling: SamplingKeys = {}
    """Keys that override `[sampling]` and `[eval.sampling]`."""


class EvalSettings(Section):
    attempts: PositiveInt = 1
    """Rollouts for each held-out task."""
    agent: AgentKeys = {}
    """Keys that override `[agent]` in evaluations."""
    sampling: SamplingKeys = {}
    """Keys that override `[sampling]` in evaluations."""
    sets: dict[Annotated[str, AfterValidator(_set_name)], HeldOutSettings] = {}
    """Held-out sets by name, each with its own score and gate."""
