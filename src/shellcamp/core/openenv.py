"""How an episode is played on an OpenEnv server.

OpenEnv is a protocol for environments that run as servers. A client calls `reset` to begin an episode, and
`step` for each action, so "step" here means one action. tbench2_env is OpenEnv's server for Terminal-Bench 2.
MCP is the Model Context Protocol, by which some servers offer their actions as tools.

These settings are in `core` because both a recipe and a `Task` hold them. The client is in
`environments/openenv`.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, JsonValue, PositiveFloat

STEP = "step"
"""The name of the tool through which an agent sends an action to the server.

It cannot clash with a server's MCP tools, since OpenEnv reserves the name.
"""
EVALUATE: dict[str, JsonValue] = {"action_type": "evaluate"}
"""The action that asks tbench2_env or `shellcamp serve` to grade the episode and end it."""
_AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_URL = re.compile(r"\s*(http|ws)s?://", re.I)


class EpisodeRules(BaseModel):
    """The settings that decide the result of an episode, and so belong to a task's digest."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    reset: dict[str, JsonValue] = {}
    """A table of more arguments for `reset`."""
    expect: dict[str, str] = {}
    """A table of text that fields must contain after a reset. A server drops arguments that it does not
    know, and this shows it."""
    instruction: str = ""
    """A template over the first observation. Without any `{field}`, it is put before the observation."""
    observation: str = ""
    """A template over each step's observation. `{info.score}` reaches into a table."""
    reward: Annotated[Literal["last", "sum", "max"], _AnyCase] = "last"
    """How the steps' rewards become one: `last`, `sum` or `max`."""
    unfinished: float | None = None
    """A fixed reward for an episode that the agent leaves before `done`."""
    closing_action: dict[str, JsonValue] = {}
    """An action that asks for the verdict. It is sent if the agent stops before `done`."""
    on_timeout: Annotated[Literal["auto", "error", "unfinished"], _AnyCase] = "auto"
    """What a step without an answer in time counts as: `auto`, `error` or `unfinished`.
    See docs/task-kinds.md#rewards-and-faults."""


class EpisodeSettings(EpisodeRules):
    """The rules of an episode, and how its server is reached."""

    timeout: PositiveFloat | None = None
    """The most seconds for any answer of the server. By default a step has `agent.command_timeout`, and a
    reset or the closing action has 600."""
    wait: PositiveFloat = 600
    """The seconds to wait for a server that others keep full or, with TRL, for any seat."""
    reuse: bool = False
    """Whether to reset again on the same connection. That is cheaper where a new environment is costly, and
    safe only if `reset` clears everything."""
    token_env: str = ""
    """The environment variable that holds a bearer token. The token is never stored."""


class Remote(EpisodeSettings):
    """The server of one task, and how the task is played there."""

    url: str
    dialect: Literal["schema", "terminal", "mcp", "own_tools"] = "schema"
    """Where the agent's tools come from. With "schema", they follow the schemas that the server publishes.

    With "terminal", the one tool is bash. "mcp" is for a URL that ends in /mcp, and "own_tools" for a task
    whose tools may differ from the others'.
    """

    def meaning(self) -> dict[str, Any]:
        """Return the settings that decide results, for the task's digest.

        Defaults are left out, so that adding a setting to shellcamp changes no existing digest.
        """
        return self.model_dump(include={*EpisodeRules.model_fields, "dialect"}, exclude_defaults=True)


def is_tbench(schema: Mapping[str, Any]) -> bool:
    """Tell whether this is the JSON Schema of tbench2_env's action."""
    fields = set(schema.get("properties") or ())
    return "tbench" in str(schema.get("title")).lower() and {"action_type", "command"} <= fields


def is_url(source: object) -> bool:
    """Tell whether a source of tasks is a server's HTTP or WebSocket address, and not a path."""
    return isinstance(source, str) and bool(_URL.match(source))


def server_url(url: str) -> str:
    """Return the HTTP address below which a server's routes lie, or that of its /mcp.

    A URL that cannot be used raises ValueError. The message never quotes the URL, which may hold a secret.
    """
    try:
        parts = urlsplit(url.strip())
        usable = is_url(url) and parts.hostname and parts.port != 0 and not re.search(r"\s", url.strip())
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("an OpenEnv server's URL looks like http://127.0.0.1:8000")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("the URL is stored, so it takes no user, ? or #; use tasks.openenv.token_env")
    path = parts.path.rstrip("/").removesuffix("/ws")
    return f"{parts.scheme.replace('ws', 'http')}://{parts.netloc.lower()}{path}"
