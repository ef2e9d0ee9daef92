"""The recipe's tables `[agent]` and `[eval]`: the agent, and how it is evaluated.

"Kind" here means a kind of task, such as "terminal". `section.py` explains the fields' annotations.
"""

import json
import re
import shlex
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from shellcamp.core.task import Kind
from shellcamp.recipe.model import SamplingSettings
from shellcamp.recipe.section import MAY_CHANGE, AnyCase, Flag, MayChange, Names, OverrideOf, Section


def _keys_of_a_kind(table: dict[str, Any]) -> dict[str, Any]:
    """Validate one kind's table as `[agent]`, and keep only the keys that it sets."""
    if "kinds" in table:
        raise ValueError("a kind has no kinds of its own")
    return AgentSettings.model_validate(table).model_dump(exclude_unset=True)


def _as_bash(value: object) -> object:
    """Join a list of words into one bash command. The list may come from `--set` as JSON text."""
    if isinstance(value, str) and value.startswith('["'):
        with suppress(ValueError):
            value = json.loads(value)
    return shlex.join(map(str, value)) if isinstance(value, list | tuple) else value


class AgentSettings(Section):
    """The agent, its budgets, and the keys that only some agents read."""

    name: Annotated[str, AnyCase, Flag.CODE] = "bash"
    """A built-in agent, or your own as `module:attribute`. See docs/agents.md."""
    format: Annotated[Literal["auto", "tools", "fenced"], AnyCase] = "auto"
    """Whether the model acts by tool calls (`tools`) or by code blocks (`fenced`). `auto` takes tool calls
    where the model has them."""
    system: str | None = None
    """A system prompt in place of the agent's own. With `""` there is none."""
    submit: Annotated[str, Field(pattern=r"^\S(.*\S)?$")] = "submit"
    """The command that ends an episode."""
    submit_on_failure: bool = True
    """Whether the agent `bash` submits even if the command before that line has failed. Otherwise the model
    sees the error, and can try again."""
    max_turns: PositiveInt = 64
    """The most replies in an episode."""
    max_tokens: PositiveInt | None = None
    """The most tokens in all replies of an episode."""
    max_format_errors: PositiveInt = 3
    """The number of unusable replies in a row that ends an episode."""
    max_output: Annotated[int, Field(ge=20)] = 10_000
    """The most characters of a command's output that the model sees. It gets the head and the tail."""
    timeout: PositiveFloat | None = None
    """The most seconds for the agent. By default it has the task's limit, which this key can only shorten."""
    command_timeout: PositiveFloat = 120
    """The most seconds for one command or call."""
    functions: Annotated[tuple[Annotated[str, AnyCase], ...] | None, Flag.CODE] = None
    """What the code agent adds to a task's tools: any of `read_file`, `llm`, `fetch_page`, `web_search` and
    `module:attribute`. By default it adds only `read_file`, for questions. See docs/agents.md."""
    compact: bool = False
    """Whether the model's own summary replaces the history when the context fills, so that the episode goes
    on. The agents `bash`, `tmax` and `code` read it. See docs/agents.md#long-episodes."""
    compact_after: PositiveInt | None = None
    """The characters of replies and observations beyond which the code agent has them summarised."""
    search_url: Annotated[str, MAY_CHANGE, Flag.URL] = ""
    """The search service of the function `web_search`. See docs/agents.md#the-web."""
    search_key_env: Annotated[str, MAY_CHANGE] = ""
    """The environment variable that holds the key of the search service."""
    fetch_hosts: tuple[str, ...] = ()
    """Hosts, as `NAME` or `NAME:PORT`, that the function `fetch_page` may reach although they are not
    public."""
    command: Annotated[str, BeforeValidator(_as_bash), Field(pattern=r"^[^\x00]*$")] = ""
    """What the agent `command` runs: bash, or a list of words. It runs in the task's directory as the task's
    user, with no input, once for each step. See docs/agents.md."""
    files: Annotated[Names, Flag.FILES] = ()
    """Files and folders of the host, at most 8 MiB, which an outside agent finds by name in
    `$SHELLCAMP_FILES`. Links and hidden files inside a folder are left out. An edit to one counts as a
    changed setting, so the files that your own code reads can be listed here too."""
    packages: Names = ()
    """The requirements of an outside agent. They are installed once on the host into the cache, by uv if it
    is there, else by pip."""
    python: str = ""
    """A virtual environment of the host, or its `bin/python`, in place of `agent.packages`."""
    options: dict[str, Any] = {}
    """A table of Terminus-2's own options. See docs/agents.md#settings-terminus-2."""
    kinds: Annotated[
        dict[Annotated[Kind, AnyCase], Annotated[dict[str, Any], AfterValidator(_keys_of_a_kind)]],
        OverrideOf("agent", by_kind=True),
    ] = {}
    """For each kind of task, a table that overrides `[agent]`. See docs/recipes.md#mixing-kinds."""

    def for_kind(self, kind: str) -> Self:
        """Return these settings with the table of one kind of task applied."""
        own = next((keys for name, keys in self.kinds.items() if name == kind), {})
        return self.model_copy(update=own | {"kinds": {}})

    def overridden(self, keys: dict[str, Any]) -> Self:
        """Return these settings with `keys` applied. A kind's table is changed key by key, not replaced."""
        kinds = {kind: self.kinds.get(kind, {}) | own for kind, own in keys.get("kinds", {}).items()}
        return self.model_copy(update=keys | {"kinds": self.kinds | kinds})


def some_keys_of(section: type[Section]) -> AfterValidator:
    """Make a validator that checks a table as `section`, and keeps only the keys that the table sets."""
    return AfterValidator(lambda table: section.model_validate(table).model_dump(exclude_unset=True))


AgentKeys = Annotated[dict[str, Any], some_keys_of(AgentSettings), OverrideOf("agent")]
SamplingKeys = Annotated[dict[str, Any], some_keys_of(SamplingSettings), OverrideOf("sampling")]


def _check_set_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise ValueError("a set's name becomes a folder's; use up to 64 letters, digits, - and _")
    if name in ("train", "dev", "held_out", "unseen", "eval"):
        raise ValueError("the run has a set of this name already; choose another")
    return name


class HeldOutSettings(Section):
    """A named held-out set. What it does not set comes from `[eval]` and `[tasks]`."""

    path: Annotated[str, Field(pattern=r"\S"), Flag.PATH]
    """The set's folder of tasks, question file or benchmark."""
    select: Annotated[Names, Flag.CHOOSES_FOR_RUN] = ()
    """Globs of the names of the tasks to evaluate, in place of `tasks.select`."""
    limit: Annotated[PositiveInt | None, Flag.CHOOSES_FOR_RUN] = None
    """The most tasks to evaluate, in place of `tasks.limit`."""
    attempts: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """The number of rollouts for each task, in place of `eval.attempts`."""
    agent: AgentKeys = {}
    """A table that overrides `[agent]` and `[eval.agent]` on this set."""
    sampling: SamplingKeys = {}
    """A table that overrides `[sampling]` and `[eval.sampling]` on this set."""


class EvalSettings(Section):
    """What differs in evaluations, and the held-out sets that have names."""

    attempts: Annotated[PositiveInt, MAY_CHANGE] = 1
    """The number of rollouts for each held-out task."""
    agent: AgentKeys = {}
    """A table that overrides `[agent]` in evaluations."""
    sampling: SamplingKeys = {}
    """A table that overrides `[sampling]` in evaluations."""
    sets: Annotated[
        dict[Annotated[str, AfterValidator(_check_set_name)], HeldOutSettings],
        MayChange(proviso="if the set's own folders allow it"),
    ] = {}
    """Held-out sets by name, each with its own score and gate.
    See docs/tasks.md#several-held-out-sets."""
