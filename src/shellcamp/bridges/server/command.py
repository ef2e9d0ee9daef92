"""`serve`: offer tasks to OpenEnv's clients, until a signal ends it."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing

from shellcamp.bridges.server.access import TOKEN
from shellcamp.bridges.server.catalog import Catalog
from shellcamp.bridges.server.messages import MAX_MESSAGE
from shellcamp.bridges.server.sessions import Sessions
from shellcamp.core.access import read_token
from shellcamp.core.addresses import is_loopback
from shellcamp.core.errors import InputError
from shellcamp.core.extras import require_extra
from shellcamp.core.protocols import Progress
from shellcamp.core.task import Record
from shellcamp.environments.maker import refusals_among
from shellcamp.recipe import Recipe
from shellcamp.rollout.making import make_environments
from shellcamp.tasks.selection import load_chosen

logger = logging.getLogger(__name__)

CONNECTIONS = 512
_FILES_EACH, _FILES_SPARE = 12, 128


class ServedTasks(Record):
    """Where the server listens, and how many tasks it offers."""

    url: str
    tasks: int


class TaskServer:
    """Checks what it can, and takes the port, before any image is built."""

    def __init__(self, host: str, port: int, connections: int | None, idle_seconds: float) -> None:
        require_extra("openenv", "serve", "fastapi", "uvicorn", "websockets")
        from shellcamp.environments.web import listen

        if not 0 < idle_seconds < float("inf"):
            raise InputError(f"--idle-timeout {idle_seconds:g}: give a number of seconds above 0")
        host = host.strip().strip("[]")
        self._token = _token(host)
        self._connections, self._idle_seconds = _allow(connections), idle_seconds
        self._cleanup = ExitStack()
        self._listener = self._cleanup.enter_context(listen(host, port))
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._listener.getsockname()[1]}"

    def load(self, source: str, recipe: Recipe, progress: Progress) -> ServedTasks:
        """Read the tasks that the recipe chooses, and build their images."""
        tasks = load_chosen(source, recipe.selection, progress)
        make = self._cleanup.enter_context(closing(make_environments(recipe, for_agents=False)))
        tasks = make.admit(tasks, build=True, progress=progress)
        for refusal in refusals_among(tasks):
            logger.warning("%s", refusal)
        self._sessions = Sessions(Catalog(tasks), make, recipe.agent, self._connections, self._idle_seconds)
        return ServedTasks(url=self.url, tasks=len(tasks))

    def run(self, ready: Callable[[], None]) -> None:
        asyncio.run(self._serve(ready))

    async def _serve(self, ready: Callable[[], None]) -> None:
        from shellcamp.bridges.server.app import make_app
        from shellcamp.environments.web import serving

        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
        # No pings: a trainer that is busy answers none. The idle limit finds the clients that died.
        options = {"ws_max_size": MAX_MESSAGE, "ws_ping_interval": None, "ws_per_message_deflate": False}
        async with serving(make_app(self._sessions, self._token), self._listener, **options):
            try:
                gc.freeze()  # Or each full collection would walk all modules and tasks.
                ready()
                await stop.wait()
            finally:
                await self._sessions.close()

    def close(self) -> None:
        self._cleanup.close()


def _token(host: str) -> str:
    token = read_token(TOKEN)
    if not token and not is_loopback(host):
        raise InputError(
            f"--host {host!r}: other machines could run commands here, so a token is needed; "
            f"set {TOKEN}, for example to the output of `openssl rand -hex 16`"
        )
    return token


def _allow(connections: int | None) -> int:
    """Raises the limit on open files. The default gives way to it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(1, (hard - _FILES_SPARE) // _FILES_EACH)
    if connections and connections > most:
        raise InputError(
            f"--max-connections {connections}: the limit of {hard} open files allows {most}; "
            "lower it, or raise `ulimit -Hn`"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 20)), hard))
    return connections or min(CONNECTIONS, most)
