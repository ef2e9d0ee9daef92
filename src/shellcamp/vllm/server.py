"""One vLLM server: the HTTP calls to it, and its process if we start it ourselves."""

import asyncio
import os
import secrets
import ssl
import time
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from pydantic_core import from_json, to_json

from shellcamp.core.children import Child, free_port
from shellcamp.core.errors import InputError, ModelError, ShellcampError
from shellcamp.core.files import write_atomic
from shellcamp.core.nodes import start_on_node
from shellcamp.recipe import Recipe
from shellcamp.vllm import key_guard
from shellcamp.vllm.checks import root_url
from shellcamp.vllm.launch import (
    SERVED_MODEL_NAME,
    Launch,
    ServerRequirements,
    check_broadcast_network,
    launches,
)

POLL_SECONDS = 0.5
"""The time between two health checks of a server."""
_START_SECONDS = 3600
"""The longest that a server may take to start. It may have to download the model, and to compile."""
_KEEPALIVE_SECONDS = 2
"""How long an idle connection is reused. vLLM closes it after 5 seconds, which could cut off a request."""
_PORT_RETRIES = 3
_COMMAND_NOT_FOUND = 127
_LOG_LINES_SEARCHED = 400
_LOG_LINES_SHOWN = 15
_GUARD_MODULE = "shellcamp_key_guard"

tls_context = cache(ssl.create_default_context)  # It is slow to make, so all clients share one.
_given_ports: set[int] = set()  # A starting server has not bound its port yet, so that still looks free.


class ConnectionFailed(ModelError):
    """The connection to the server failed, or what came over it was garbled."""


class Unreachable(ConnectionFailed):
    """The request never got to the server, so it can safely be sent again."""


class Refused(ModelError):
    """The server answered with an HTTP status other than success."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class VllmServer:
    """A server that the user runs at a URL, or one that we start from a `Launch` and that writes `log`."""

    def __init__(self, source: str | Launch, log: Path, timeout: float) -> None:
        self.launch = None if isinstance(source, str) else source
        """How we start the server. It is None for a server of the user's."""
        self.url = root_url(source) if isinstance(source, str) else ""
        self.timeout = timeout
        self.model = SERVED_MODEL_NAME
        """The name under which the server serves its whole model."""
        self.incarnation = 0
        """A count that rises whenever the server may have lost what it was given, as by a restart."""
        self.key = secrets.token_hex(16) if self.launch else os.environ.get("VLLM_API_KEY", "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError("$VLLM_API_KEY holds characters that no key has; set it again")
        self._log = log
        self._child: Child | None = None
        self._idle_clients: list[httpx.AsyncClient] = []

    async def call(self, route: str, body: Any = None, *, timeout: float | None = None) -> Any:
        """POST `body` to a route, or GET the route if there is no body. Return the reply's JSON, if any."""
        # Each request under way has its own client. One pool would search all its connections at every event.
        client = self._idle_clients.pop() if self._idle_clients else self._new_client()
        method = "GET" if body is None else "POST"
        where = f"vLLM at {self.url}{route}"
        try:
            # A prompt has thousands of ids, which pydantic writes and reads faster than `json` does.
            reply = await client.request(
                method,
                self.url + route,
                content=None if body is None else to_json(body),
                headers={"Content-Type": "application/json"},
                timeout=timeout or self.timeout,
            )
            if not reply.is_success:
                hint = "; check $VLLM_API_KEY" if reply.status_code in (401, 403) else ""
                raise Refused(
                    f"{where}: HTTP {reply.status_code} {reply.text[:500]}{hint}", reply.status_code
                )
            return from_json(reply.content) if "json" in reply.headers.get("content-type", "") else None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Unreachable(f"{where}: cannot connect ({error})") from error
        except (httpx.HTTPError, ValueError) as error:
            raise ConnectionFailed(f"{where}: {type(error).__name__} {error}".strip()) from error
        finally:
            self._idle_clients.append(client)

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            limits=httpx.Limits(keepalive_expiry=_KEEPALIVE_SECONDS),
            verify=tls_context(),
            trust_env=False,  # An HTTP proxy from the environment would not lead to the cluster's nodes.
        )

    async def healthy(self, timeout: float | None = None) -> bool:
        """Tell whether the server answers its health check. If it is ours, its process must be alive too."""
        if self.launch and (not self._child or self._child.status is not None):
            return False
        try:
            await self.call("/health", timeout=timeout)
        except ModelError:
            return False
        return True

    async def start(self) -> None:
        """Start or restart a server of ours, and wait until it answers."""
        child = await self._spawn()
        deadline = time.monotonic() + _START_SECONDS
        retries = 0
        while not await self.healthy():
            # A port that is free here may be taken on another machine.
            if (
                child.status is not None
                and retries < _PORT_RETRIES
                and "Address already in use" in child.tail(3)
            ):
                child = await self._spawn()
                retries += 1
            elif child.status == _COMMAND_NOT_FOUND and self.launch:
                raise InputError(
                    f"vllm.command: {self.launch.argv[0]!r} was not found; install vLLM, or give its path"
                )
            elif child.status is not None or time.monotonic() > deadline:
                raise ShellcampError(f"vLLM did not start.{self.log_excerpt()}")
            await asyncio.sleep(POLL_SECONDS)

    async def _spawn(self) -> Child:
        """End any earlier process, and start one on a new port, with the key guard as its middleware."""
        launch = self.launch
        assert launch
        await self.stop()
        port = _reserve_port()
        self.url = f"http://{launch.address}:{port}"
        middleware = f"{_GUARD_MODULE}.{key_guard.KeyGuard.__name__}"
        argv = [*launch.argv, "--port", str(port), "--middleware", middleware]
        python_path = str(self._copy_guard())
        if not launch.host and os.environ.get("PYTHONPATH"):
            python_path += os.pathsep + os.environ["PYTHONPATH"]
        env = launch.env | {"VLLM_API_KEY": self.key, "PYTHONPATH": python_path}
        self._child = start_on_node(argv, self._log, env=env, host=launch.host, launcher=launch.launcher)
        return self._child

    def _copy_guard(self) -> Path:
        """Put the middleware in a folder beside the log, which every host can see, and return that folder."""
        folder = self._log.resolve().with_name(".vllm-guard")
        write_atomic(folder / f"{_GUARD_MODULE}.py", Path(key_guard.__file__).read_text(), durable=False)
        return folder

    def log_excerpt(self) -> str:
        """Return the log's last errors and last lines, to append to a message. A user's server has none."""
        if not self._child:
            return ""
        # The engine's error comes first, and the API server's long traceback after it says nothing.
        lines = self._child.tail(_LOG_LINES_SEARCHED).splitlines()
        earlier, last = lines[:-_LOG_LINES_SHOWN], lines[-_LOG_LINES_SHOWN:]
        distinct_errors = list(dict.fromkeys(line for line in earlier if "Error: " in line))
        return "\n".join([f" From the end of {self._log}:", *distinct_errors[-3:], *last])

    async def stop(self) -> None:
        """End the server's process, if it is ours."""
        if self._child:
            await asyncio.to_thread(self._child.close)

    async def close(self) -> None:
        """End the server's process if it is ours, and close the connections to it."""
        await self.stop()
        while self._idle_clients:
            await self._idle_clients.pop().aclose()


def servers_for(recipe: Recipe, needs: ServerRequirements, logs: Path) -> list[VllmServer]:
    """Return the servers at `vllm.urls`, or else those that we are to start. None is started or reached."""
    assert recipe.vllm
    if needs.nccl:
        check_broadcast_network(recipe)
    sources: list[str | Launch] = [*(recipe.vllm.urls or launches(recipe, needs))]
    return [
        VllmServer(source, logs / f"vllm-{index}.log", recipe.model.timeout)
        for index, source in enumerate(sources)
    ]


def _reserve_port() -> int:
    """Return a free port that no other server of this process has been given."""
    port = free_port()
    while port in _given_ports:
        port = free_port()
    _given_ports.add(port)
    return port
