"""How an episode is played on an OpenEnv server. docs/openenv.md explains each key."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, JsonValue, PositiveFloat

STEP = "step"
"""The tool that takes a server's own action. OpenEnv lets no MCP tool have this name."""
EVALUATE: dict[str, JsonValue] = {"action_type": "evaluate"}
"""The closing action of tbench2_env and of `shellcamp serve`."""
_AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_URL = re.compile(r"\s*(http|ws)s?://", re.I)


class Play(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    reset: dict[str, JsonValue] = {}
    expect: dict[str, str] = {}
    instruction: str = ""
    observation: str = ""
    reward: Annotated[Literal["last", "sum", "max"], _AnyCase] = "last"
    unfinished: float | None = None
    closing_action: dict[str, JsonValue] = {}
    on_timeout: Annotated[Literal["auto", "error", "unfinished"], _AnyCase] = "auto"
    timeout: PositiveFloat | None = None
    wait: PositiveFloat = 600
    reuse: bool = False
    token_env: str = ""


class Remote(Play):
    """Of one task."""

    url: str
    dialect: Literal["schema", "terminal", "mcp", "own_tools"] = "schema"
    """With "terminal", the one tool is bash. "mcp" is for a URL that ends so, and "own_tools" for a task
    whose tools may differ from the others'."""

    def meaning(self) -> dict[str, Any]:
        """All that decides results. Defaults are left out, so that a new key changes no digest."""
        return self.model_dump(
            exclude={"url", "timeout", "wait", "reuse", "token_env"}, exclude_defaults=True
        )


def is_tbench(schema: Mapping[str, Any]) -> bool:
    """Whether this is the schema of tbench2_env's action."""
    fields = set(schema.get("properties") or ())
    return "tbench" in str(schema.get("title")).lower() and {"action_type", "command"} <= fields


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(_URL.match(source))


def server_url(url: str) -> str:
    """The HTTP address below which the server's routes lie, or its /mcp. A ValueError never quotes it."""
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
