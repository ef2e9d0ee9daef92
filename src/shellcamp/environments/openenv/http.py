"""What an OpenEnv server says of itself over HTTP."""

import os
from collections.abc import Iterable
from typing import Any

from shellcamp.core.errors import InputError, ServiceError
from shellcamp.core.extras import require_extra
from shellcamp.core.openenv import Remote
from shellcamp.core.proxies import proxy_for

SECONDS = 60
_ABSENT = (400, 404, 405, 501)


def headers(remote: Remote) -> dict[str, str]:
    if not remote.token_env:
        return {}
    token = os.environ.get(remote.token_env, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError("the variable that tasks.openenv.token_env names holds no token; export it")
    return {"Authorization": f"Bearer {token}"}


def forbidden(remote: Remote, status: int) -> InputError:
    fix = (
        f"check ${remote.token_env}"
        if remote.token_env
        else "set tasks.openenv.token_env to a token's variable"
    )
    return InputError(f"{remote.url}: the server refuses us (HTTP {status}); {fix}")


def ask(remote: Remote, route: str, body: object = None) -> Any:
    """None if the server has no such route."""
    import httpx  # It is slow to import.

    url = remote.url
    try:
        response = httpx.request(
            "GET" if body is None else "POST",
            url + route,
            json=body,
            headers=headers(remote),
            timeout=SECONDS,
            proxy=proxy_for(url),
            trust_env=False,
            # Loading the certificates takes longer than the request.
            verify=url.startswith("https") and httpx.create_ssl_context(),
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        reason = str(error) or type(error).__name__
        raise ServiceError(
            f"{url}: no OpenEnv server answers ({reason}); start it, or correct the URL"
        ) from None
    if response.status_code in (401, 403):
        raise forbidden(remote, response.status_code)
    if response.status_code in _ABSENT:
        return None
    if not response.is_success:
        raise ServiceError(f"{url}{route}: HTTP {response.status_code}; check the URL, and the server's log")
    try:
        return response.json()
    except (ValueError, RecursionError):
        return None


def action_schema(remote: Remote) -> dict[str, Any]:
    found = ask(remote, "/schema")
    if not (isinstance(found, dict) and isinstance(action := found.get("action"), dict)):
        raise InputError(f"{remote.url}: gives no /schema, so it is no OpenEnv server; correct the URL")
    return action


def check_reachable(remotes: Iterable[Remote]) -> None:
    """One message before any work, and not one for each rollout."""
    for remote in {remote.url: remote for remote in remotes}.values():
        require_extra("openenv", "an OpenEnv task", "websockets")
        action_schema(remote)
