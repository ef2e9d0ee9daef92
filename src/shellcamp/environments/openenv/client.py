"""The client of OpenEnv, a protocol for RL environments that run on a server.

A server describes itself and lists its tasks over HTTP. Episodes are played over a WebSocket, and the server
keeps one environment, a *session*, for each open socket. A `Remote` holds a server's URL and our settings for
it.

httpx and websockets are imported where they are used, because the first is slow to import and the second is
an extra.
"""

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

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

MAX_MESSAGE_BYTES = 128 << 20
"""The largest message that is taken from a server."""
MAX_ACTION_BYTES = 4 << 20
"""The largest message that is sent.

`shellcamp serve` hangs up on a larger one, which would leave the rollout without a verdict.
"""
_HTTP_SECONDS = 60
_OPEN_SECONDS = 60
_CLOSE_SECONDS = 5
_UNAUTHORIZED_STATUSES = (401, 403)
_NO_SUCH_ROUTE_STATUSES = (400, 404, 405, 501)
_FULL_STATUSES = (429, 503)
_MESSAGE_ERROR_CODES = ("VALIDATION_ERROR", "EXECUTION_ERROR", "INVALID_JSON", "UNKNOWN_TYPE")
"""The codes of the errors that concern only one message, and leave the session alive."""
_CANNOT_SERIALIZE = ("Unable to serialize", "Error serializing")


class ServerFull(ServiceError):
    """The server has no room for another episode."""


class AnswerTimeout(ServiceError):
    """The server did not answer a message in time."""


class SessionCrashed(ServiceError):
    """The server ended the session, because it failed to encode as JSON its own error about our message."""


class MessageRejected(ServiceError):
    """The server would not, or could not, do what one message asked. The connection lives on."""

    def __init__(self, text: str, *, invalid: bool) -> None:
        super().__init__(text)
        self.invalid = invalid
        """Whether the message itself was wrong. If it was not, the server's environment raised an error."""


def _auth_headers(remote: Remote) -> dict[str, str]:
    if not remote.token_env:
        return {}
    token = os.environ.get(remote.token_env, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError("the variable that tasks.openenv.token_env names holds no token; export it")
    return {"Authorization": f"Bearer {token}"}


def _unauthorized_error(remote: Remote, status: int) -> InputError:
    fix = "set tasks.openenv.token_env to a token's variable"
    if remote.token_env:
        fix = f"check ${remote.token_env}"
    return InputError(f"{remote.url}: the server refuses us (HTTP {status}); {fix}")


def request_json(remote: Remote, route: str, body: object = None) -> Any:
    """GET a route, or POST `body` to it. Return None if there is no such route, or its reply is not JSON."""
    import httpx

    url = remote.url
    try:
        response = httpx.request(
            "GET" if body is None else "POST",
            url + route,
            json=body,
            headers=_auth_headers(remote),
            timeout=_HTTP_SECONDS,
            proxy=proxy_for(url),
            trust_env=False,
            # Plain HTTP needs no certificates, and loading them takes longer than the request.
            verify=httpx.create_ssl_context() if url.startswith("https") else False,
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        reason = str(error) or type(error).__name__
        raise ServiceError(
            f"{url}: no OpenEnv server answers ({reason}); start it, or correct the URL"
        ) from None
    if response.status_code in _UNAUTHORIZED_STATUSES:
        raise _unauthorized_error(remote, response.status_code)
    if response.status_code in _NO_SUCH_ROUTE_STATUSES:
        return None
    if not response.is_success:
        raise ServiceError(f"{url}{route}: HTTP {response.status_code}; check the URL, and the server's log")
    try:
        return response.json()
    except (ValueError, RecursionError):
        return None


def action_schema(remote: Remote) -> dict[str, Any]:
    """Fetch the JSON schema of a server's action. Raise InputError if it is no OpenEnv server."""
    schemas = request_json(remote, "/schema")
    action = schemas.get("action") if isinstance(schemas, dict) else None
    if not isinstance(action, dict):
        raise InputError(f"{remote.url}: gives no /schema, so it is no OpenEnv server; correct the URL")
    return action


def check_reachable(remotes: Iterable[Remote]) -> None:
    """Ask each server once, so that one which is down causes one error and not one for each rollout."""
    by_url = {remote.url: remote for remote in remotes}
    for remote in by_url.values():
        require_extra("openenv", "an OpenEnv task", "websockets")
        action_schema(remote)


class OpenEnvConnection:
    """One WebSocket to an OpenEnv server, on which each message gets one answer."""

    def __init__(self, url: str, socket: "ClientConnection") -> None:
        self._url = url
        self._socket = socket
        self.usable = True
        """Whether another message may be sent. Answers carry no id, so after an answer that was not read,
        that answer would be mistaken for the next one."""

    @classmethod
    async def open(cls, remote: Remote) -> "OpenEnvConnection":
        """Connect to a server. One that is full may say so only in answer to the first message."""
        from websockets.asyncio.client import connect
        from websockets.exceptions import InvalidStatus, WebSocketException

        try:
            socket = await connect(
                f"ws{remote.url.removeprefix('http')}/ws",
                additional_headers=_auth_headers(remote),
                proxy=proxy_for(remote.url),
                compression=None,
                max_size=MAX_MESSAGE_BYTES,
                open_timeout=_OPEN_SECONDS,
                close_timeout=_CLOSE_SECONDS,
                ping_timeout=None,  # A server that is busy with a step may answer no ping.
            )
        except InvalidStatus as error:
            status = error.response.status_code
            if status in _UNAUTHORIZED_STATUSES:
                raise _unauthorized_error(remote, status) from None
            error_class = ServerFull if status in _FULL_STATUSES else ServiceError
            raise error_class(f"{remote.url}/ws: HTTP {status}") from None
        except (OSError, WebSocketException, ImportError) as error:  # SOCKS needs the package python-socks.
            raise ServiceError(f"{remote.url}: cannot connect ({str(error) or 'timed out'})") from None
        return cls(remote.url, socket)

    async def ask(self, kind: str, data: object, seconds: float) -> dict[str, Any]:
        """Send one message, and return the data of its answer within `seconds`. It is never sent twice.

        `kind` is the message's type, such as "reset" or "step", and `data` is its content, such as an action.
        """
        fields = {"type": kind} if data is None else {"type": kind, "data": data}
        message = encodable(json.dumps(fields, ensure_ascii=False))
        if len(message.encode()) > MAX_ACTION_BYTES:
            raise MessageRejected(f"it has over {MAX_ACTION_BYTES >> 20} MiB", invalid=True)
        if not self.usable:
            raise ServiceError(f"{self._url}: the connection was given up")
        self.usable = False  # It stays so if the wait for the answer fails or is cancelled.
        answer = await self._exchange(kind, message, seconds)
        body = answer.get("data") if isinstance(answer, dict) else None
        if not isinstance(body, dict):
            raise ServiceError(f"{self._url}: the answer to a {kind} is no OpenEnv message")
        code = body.get("code") if answer.get("type") == "error" else ""
        if code == "":
            self.usable = True
            return body
        if code in _MESSAGE_ERROR_CODES:
            self.usable = True
            raise MessageRejected(_error_text(body), invalid=code != "EXECUTION_ERROR")
        raise self._session_error(code, _error_text(body))

    async def _exchange(self, kind: str, message: str, seconds: float) -> Any:
        """Send a message, and return its parsed answer, or None if that is not JSON."""
        from websockets.exceptions import ConnectionClosed

        try:
            async with asyncio.timeout(seconds):
                with suppress(ConnectionClosed):  # A full server says so, and hangs up unasked.
                    await self._socket.send(message)
                return json.loads(await self._socket.recv())
        except TimeoutError:
            raise AnswerTimeout(
                f"{self._url}: no answer to a {kind} in {seconds:g} s; if that is usual, raise "
                "tasks.openenv.timeout"
            ) from None
        except ConnectionClosed as error:
            raise ServiceError(f"{self._url}: the connection dropped during a {kind} ({error})") from None
        except (ValueError, RecursionError):
            return None

    def _session_error(self, code: object, text: str) -> ServiceError:
        """Make the exception for an error with which the server ends the session."""
        message = f"{self._url}: {code}: {text[:500]}"
        if code == "CAPACITY_REACHED":
            return ServerFull(message)
        if code == "SESSION_ERROR" and text.startswith(_CANNOT_SERIALIZE):
            return SessionCrashed(message)
        return ServiceError(message)

    async def close(self) -> None:
        """End the session. If the server hangs up first, it has room again by the time this returns."""
        try:
            if self.usable:
                with suppress(Exception):
                    await self.ask("close", None, _CLOSE_SECONDS)
                await self._socket.close()
        finally:
            self.abort()

    def abort(self) -> None:
        """Cut the connection at once, without telling the server."""
        self._socket.transport.abort()


def _error_text(body: dict[str, Any]) -> str:
    """Describe a server's error by the fields that failed validation, or else by its message."""
    errors = body.get("errors")
    faults = []
    if isinstance(errors, list):
        for error in errors:
            if isinstance(error, dict):
                location = ".".join(map(str, error.get("loc") or ()))
                faults.append(f"{location}: {error.get('msg')}".lstrip(": "))
    return "; ".join(faults) or str(body.get("message") or "the server gave no reason")
