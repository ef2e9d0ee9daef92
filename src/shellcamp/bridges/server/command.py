"""The life of `shellcamp serve`: take a port, load the tasks, and serve them until a signal comes.

The clients speak OpenEnv, a protocol for RL environments.
"""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing

from shellcamp.bridges.server.access import token_for
from shellcamp.bridges.server.catalog import TaskCatalog
from shellcamp.bridges.server.messages import MAX_MESSAGE_BYTES
from shellcamp.bridges.server.sessions import SessionPool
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
"""The default number of clients at once."""
_FILES_PER_CONNECTION = 12
_SPARE_FILES = 128
_MAX_OPEN_FILES = 1 << 20
_OBJECTS_PER_COLLECTION = 50_000
"""At Python's default of 700, the garbage collector keeps walking the objects of steps that still run."""


class ServedTasks(Record):
    """Where the server listens, and how many tasks it offers."""

    url: str
    tasks: int


class TaskServer:
    """A server of tasks for OpenEnv's clients. Call `load`, then `run`, and in the end `close`.

    Making one checks the options and takes the port, so that a mistake shows before any image is built.
    """

    def __init__(self, host: str, port: int, connections: int | None, idle_seconds: float) -> None:
        """Check the options, and listen on `host` and `port`.

        `connections` is the most clients at once, or None for the default. A client that is silent for
        `idle_seconds` loses its session.
        """
        require_extra("openenv", "serve", "fastapi", "uvicorn", "uvloop", "websockets")
        from shellcamp.environments.web import listen

        if not 0 < idle_seconds < float("inf"):
            raise InputError(f"--idle-timeout {idle_seconds:g}: give a number of seconds above 0")
        host = host.strip().strip("[]")
        self._token = token_for(host)
        self._connections = _allow_connections(connections)
        self._idle_seconds = idle_seconds
        self._cleanup = ExitStack()
        self._listener = self._cleanup.enter_context(listen(host, port))
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{self._listener.getsockname()[1]}"

    def load(self, source: str, recipe: Recipe, progress: Progress) -> ServedTasks:
        """Read the tasks that the recipe chooses, and build their images."""
        tasks = load_chosen(source, recipe.selection, progress)
        make = self._cleanup.enter_context(closing(make_environments(recipe, for_agents=False)))
        tasks = make.admit(tasks, build=True, progress=progress)
        for refusal in refusals_among(tasks):
            logger.warning("%s", refusal)
        self._sessions = SessionPool(
            TaskCatalog(tasks), make, recipe.agent, self._connections, self._idle_seconds
        )
        return ServedTasks(url=self.url, tasks=len(tasks))

    def run(self, ready: Callable[[], None]) -> None:
        """Serve until a signal comes. `ready` is called once clients can connect."""
        import uvloop

        uvloop.run(self._serve(ready))

    async def _serve(self, ready: Callable[[], None]) -> None:
        from shellcamp.bridges.server.app import make_app
        from shellcamp.environments.web import serving

        stop = asyncio.Event()
        stop_signals = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a hangup stays ignored.
            stop_signals.append(signal.SIGHUP)
        for number in stop_signals:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        # WebSocket pings are off, since a trainer that is busy does not answer them and would be dropped.
        # A client that has died is dropped after `idle_seconds` instead.
        options = {
            "ws_max_size": MAX_MESSAGE_BYTES,
            "ws_ping_interval": None,
            "ws_per_message_deflate": False,
        }
        async with serving(make_app(self._sessions, self._token), self._listener, **options):
            try:
                gc.freeze()  # Otherwise each full garbage collection would walk all modules and tasks.
                gc.set_threshold(_OBJECTS_PER_COLLECTION)
                ready()
                await stop.wait()
            finally:
                await self._sessions.close()

    def close(self) -> None:
        """Release the port, and what the tasks' environments share."""
        self._cleanup.close()


def _allow_connections(wanted: int | None) -> int:
    """Raise the limit on open files, and return the number of connections that the server will take.

    A number that the user wants must fit within that limit. The default is lowered until it does.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(1, (hard - _SPARE_FILES) // _FILES_PER_CONNECTION)
    if wanted and wanted > most:
        raise InputError(
            f"--max-connections {wanted}: the limit of {hard} open files allows {most}; "
            "lower it, or raise `ulimit -Hn`"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
    return wanted or min(CONNECTIONS, most)
