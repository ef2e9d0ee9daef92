"""One server: its process, if it is ours, and the calls to it."""

import asyncio
import os
import secrets
import ssl
import time
from functools import cache
from pathlib import Path
from typing import Any

import httpx

from shellcamp.core.children import Child, free_port
from shellcamp.core.errors import InputError, ModelError, ShellcampError
from shellcamp.core.files import write_atomic
from shellcamp.recipe import Recipe
from shellcamp.vllm import key_guard
from shellcamp.vllm.checks import root_url
from shellcamp.vllm.launch import MODEL, Launch, ServerRequirements, launches

START_SECONDS = 3600  # It may have to download the model, and compile.
POLL_SECONDS = 0.5
_IDLE_SECONDS = 2  # vLLM closes an idle connection after 5, and a request must not meet that moment.
_GUARD_MODULE = "shellcamp_key_guard"
_tls = cache(ssl.create_default_context)  # Slow to make.
_ports: set[int] = set()  # A starting server has not bound its port yet.


class Cut(ModelError):
    """The connection failed."""


class Unreached(Cut):
    """The request never got to the server."""


class Refused(ModelError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class VllmServer:
    def __init__(self, source: str | Launch, log: Path, timeout: float) -> None:
        self.launch = None if isinstance(source, str) else source
        self.url = root_url(source) if isinstance(source, str) else ""
        self.timeout = timeout
        self.model = MODEL
        """The name under which it serves its whole model."""
        self.life = 0
        """Rises whenever it may have lost what it was given."""
        self.key = secrets.token_hex(16) if self.launch else os.environ.get("VLLM_API_KEY", "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError("$VLLM_API_KEY holds characters that no key has; set it again")
        self._log = log
        self._child: Child | None = None
        self._idle: list[httpx.AsyncClient] = []

    async def call(self, route: str, body: Any = None, *, timeout: float | None = None) -> Any:
        """POST, or GET without a body. Returns the JSON of the reply, if it has any."""
        # A client for each request under way: one pool would search all its connections at every event.
        client = self._idle.pop() if self._idle else self._connect()
        method, where = "GET" if body is None else "POST", f"vLLM at {self.url}{route}"
        try:
            reply = await client.request(method, self.url + route, json=body, timeout=timeout or self.timeout)
            if not reply.is_success:
                hint = "; check $VLLM_API_KEY" if reply.status_code in (401, 403) else ""
                raise Refused(
                    f"{where}: HTTP {reply.status_code} {reply.text[:500]}{hint}", reply.status_code
                )
            return reply.json() if "json" in reply.headers.get("content-type", "") else None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Unreached(f"{where}: cannot connect ({error})") from error
        except (httpx.HTTPError, ValueError) as error:
            raise Cut(f"{where}: {type(error).__name__} {error}".strip()) from error
        finally:
            self._idle.append(client)

    def _connect(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            limits=httpx.Limits(keepalive_expiry=_IDLE_SECONDS),
            verify=_tls(),
            trust_env=False,  # A proxy for the internet is no way to a node of the cluster.
        )

    async def healthy(self, timeout: float | None = None) -> bool:
        if self.launch and (not self._child or self._child.status is not None):
            return False
        try:
            await self.call("/health", timeout=timeout)
        except ModelError:
            return False
        return True

    async def start(self) -> None:
        """Anew, and until it answers."""
        child = await self._spawn()
        deadline, clashes = time.monotonic() + START_SECONDS, 0
        while not await self.healthy():
            # A port that is free here may be taken on another machine.
            if child.status is not None and clashes < 3 and "Address already in use" in child.tail(3):
                child, clashes = await self._spawn(), clashes + 1
            elif child.status == 127 and self.launch:
                raise InputError(
                    f"vllm.command: {self.launch.argv[0]!r} was not found; install vLLM, or give its path"
                )
            elif child.status is not None or time.monotonic() > deadline:
                raise ShellcampError(f"vLLM did not start.{self.last_words()}")
            await asyncio.sleep(POLL_SECONDS)

    async def _spawn(self) -> Child:
        assert self.launch
        await self.stop()
        while (port := free_port()) in _ports:
            pass
        _ports.add(port)
        launch, self.url = self.launch, f"http://{self.launch.address}:{port}"
        argv, env = [*launch.argv, "--port", str(port)], launch.env | {"VLLM_API_KEY": self.key}
        argv += ["--middleware", f"{_GUARD_MODULE}.{key_guard.KeyGuard.__name__}"]
        inherited = "" if launch.host else os.environ.get("PYTHONPATH", "")
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(self._copy_guard()), inherited)))
        self._child = Child(argv, self._log, env=env, host=launch.host, launcher=launch.launcher)
        return self._child

    def _copy_guard(self) -> Path:
        """Put the middleware in a folder beside the log, which every host can see, and return that folder."""
        folder = self._log.resolve().with_name(".vllm-guard")
        write_atomic(folder / f"{_GUARD_MODULE}.py", Path(key_guard.__file__).read_text(), durable=False)
        return folder

    def last_words(self) -> str:
        """The end of a message."""
        if not self._child:
            return ""
        # The engine's error comes first, and the API server's long traceback after it says nothing.
        lines = self._child.tail(400).splitlines()
        causes = dict.fromkeys(line for line in lines[:-15] if "Error: " in line)
        return "\n".join([f" From the end of {self._log}:", *list(causes)[-3:], *lines[-15:]])

    async def stop(self) -> None:
        if self._child:
            await asyncio.to_thread(self._child.close)

    async def close(self) -> None:
        await self.stop()
        while self._idle:
            await self._idle.pop().aclose()


def servers_for(recipe: Recipe, needs: ServerRequirements, logs: Path) -> list[VllmServer]:
    assert recipe.vllm
    sources: list[str | Launch] = [*(recipe.vllm.urls or launches(recipe, needs))]
    return [VllmServer(each, logs / f"vllm-{n}.log", recipe.model.timeout) for n, each in enumerate(sources)]
