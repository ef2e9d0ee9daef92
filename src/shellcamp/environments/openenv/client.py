"""What an OpenEnv server says of itself over HTTP."""

import asyncio
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shellcamp.core.errors import InputError, ServiceError
from shellcamp.core.extras import require_extra
from shellcamp.core.openenv import Remote
from shellcamp.core.proxies import proxy_for
from shellcamp.models.wire import encodable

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


if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

MAX_MESSAGE_BYTES = 128 << 20
MAX_ACTION_BYTES = 4 << 20
"""On more, `shellcamp serve` hangs up, which would spare the agent its verdict."""
_OPEN_SECONDS, _CLOSE_SECONDS = 60, 5
_CANNOT_SERIALIZE = ("Unable to serialize", "Error serializing")
_ABOUT_THE_MESSAGE = ("VALIDATION_ERROR", "EXECUTION_ERROR", "INVALID_JSON", "UNKNOWN_TYPE")


class ServerFull(ServiceError):
    """The server has no room for another episode."""


class AnswerTimeout(ServiceError):
    """No answer came in time."""


class SessionCrashed(ServiceError):
    """openenv ends the session when it cannot put its complaint about an invalid message into JSON."""


class MessageRejected(ServiceError):
    """The server would not, or could not, do what one message asked. The connection lives on."""

    def __init__(self, text: str, *, invalid: bool) -> None:
        super().__init__(text)
        self.invalid = invalid


class OpenEnvConnection:
    def __init__(self, url: str, socket: "ClientConnection") -> None:
        self._url, self._socket = url, socket
        self.sound = True
        """Answers carry no id, so after one that was not read the next would be mistaken for it."""

    @classmethod
    async def open(cls, remote: Remote) -> "OpenEnvConnection":
        from websockets.asyncio.client import connect
        from websockets.exceptions import InvalidStatus, WebSocketException

        try:
            socket = await connect(
                f"ws{remote.url.removeprefix('http')}/ws",
                additional_headers=headers(remote),
                proxy=proxy_for(remote.url),
                compression=None,
                max_size=MAX_MESSAGE_BYTES,
                open_timeout=_OPEN_SECONDS,
                close_timeout=_CLOSE_SECONDS,
                ping_timeout=None,  # A server that is busy with a step may answer no ping.
            )
        except InvalidStatus as error:
            if (status := error.response.status_code) in (401, 403):
                raise forbidden(remote, status) from None
            raise (ServerFull if status in (429, 503) else ServiceError)(
                f"{remote.url}/ws: HTTP {status}"
            ) from None
        except (OSError, WebSocketException, ImportError) as error:  # SOCKS needs the package python-socks.
            raise ServiceError(f"{remote.url}: cannot connect ({str(error) or 'timed out'})") from None
        return cls(remote.url, socket)

    async def ask(self, kind: str, data: object, seconds: float) -> dict[str, Any]:
        """One message and its answer. It is never sent twice."""
        from websockets.exceptions import ConnectionClosed

        fields = {"type": kind} if data is None else {"type": kind, "data": data}
        if len((message := encodable(json.dumps(fields, ensure_ascii=False))).encode()) > MAX_ACTION_BYTES:
            raise MessageRejected(f"it has over {MAX_ACTION_BYTES >> 20} MiB", invalid=True)
        if not self.sound:
            raise ServiceError(f"{self._url}: the connection was given up")
        self.sound = False
        try:
            async with asyncio.timeout(seconds):
                with suppress(ConnectionClosed):  # A full server says so, and hangs up unasked.
                    await self._socket.send(message)
                answer = json.loads(await self._socket.recv())
        except TimeoutError:
            raise AnswerTimeout(
                f"{self._url}: no answer to a {kind} in {seconds:g} s; if that is usual, raise "
                "tasks.openenv.timeout"
            ) from None
        except ConnectionClosed as error:
            raise ServiceError(f"{self._url}: the connection dropped during a {kind} ({error})") from None
        except (ValueError, RecursionError):
            answer = None
        if not (isinstance(answer, dict) and isinstance(body := answer.get("data"), dict)):
            raise ServiceError(f"{self._url}: the answer to a {kind} is no OpenEnv message")
        code = body.get("code") if answer.get("type") == "error" else ""
        self.sound = code == "" or code in _ABOUT_THE_MESSAGE
        if code == "":
            return body
        if self.sound:
            raise MessageRejected(_complaint(body), invalid=code != "EXECUTION_ERROR")
        choked = code == "SESSION_ERROR" and _complaint(body).startswith(_CANNOT_SERIALIZE)
        failure = ServerFull if code == "CAPACITY_REACHED" else SessionCrashed if choked else ServiceError
        raise failure(f"{self._url}: {code}: {_complaint(body)[:500]}")

    async def close(self) -> None:
        """Where the server hangs up first, its seat is free by the time this returns."""
        try:
            if self.sound:
                with suppress(Exception):
                    await self.ask("close", None, _CLOSE_SECONDS)
                await self._socket.close()
        finally:
            self.drop()

    def drop(self) -> None:
        self._socket.transport.abort()


def _complaint(body: dict[str, Any]) -> str:
    errors = body.get("errors")
    faults = [
        f"{'.'.join(map(str, each.get('loc') or ()))}: {each.get('msg')}".lstrip(": ")
        for each in (errors if isinstance(errors, list) else ())
        if isinstance(each, dict)
    ]
    return "; ".join(faults) or str(body.get("message") or "the server gave no reason")
