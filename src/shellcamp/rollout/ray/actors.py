"""All that is asked of Ray: which nodes there are, one object on each, and calls to it."""

import asyncio
import logging
import os
import signal
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shellcamp.core.errors import SandboxError, ShellcampError
from shellcamp.core.extras import require_extra

_CALLS_AT_ONCE = 100_000  # The driver keeps the real bound.


class NodeLost(SandboxError):
    """The node, or our process on it, is gone."""


@dataclass(frozen=True)
class NodeInfo:
    id: str
    name: str
    weight: float


def _ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Else Ray finds its address by routing to a public DNS server. A driver has its own node's.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    require_extra("ray", "[ray] in a recipe", "ray")
    import ray

    return ray


def connect(address: str) -> None:
    """Once for a process. It never starts a cluster."""
    ray = _ray()
    if ray.is_initialized():
        return
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray would try for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=30).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise ShellcampError(
            f"ray.address = {address!r}: cannot join a cluster ({_gist(error)}); start one, and make this "
            "machine a node of it, with `ray start --num-cpus=0` if it is to run no sandboxes"
        ) from error
    finally:
        if on_term is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)


def live_nodes(resource: str) -> list[NodeInfo]:
    """The live nodes that have it. Blocks."""
    return [
        NodeInfo(node["NodeID"], f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})", weight)
        for node in _ray().nodes()
        if node["Alive"] and (weight := node["Resources"].get(resource))
    ]


class ActorClient:
    """To an object on one node, which ends when this process does. Any event loop may call it."""

    def __init__(self, member: NodeInfo, kind: type) -> None:
        ray = self._ray = _ray()
        there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(member.id, soft=False)
        options = {"num_cpus": 0, "max_concurrency": _CALLS_AT_ONCE, "scheduling_strategy": there}
        self._actor, self._name = ray.remote(kind).options(**options).remote(), member.name
        self.lost: str | None = None

    async def call(self, *arguments: object) -> Any:
        """What its `handle` returns. Cancelling this does not stop that."""
        if not self.lost:
            answer = asyncio.wrap_future(self._actor.handle.remote(*arguments).future())
            answer.add_done_callback(lambda done: done.cancelled() or done.exception())
            try:
                return await asyncio.shield(answer)
            except self._ray.exceptions.RayTaskError as error:  # The process and its other calls are sound.
                raise SandboxError(f"node {self._name} could not send its answer ({_gist(error)})") from error
            except self._ray.exceptions.RayError as error:
                self.end(_gist(error))
        raise NodeLost(f"node {self._name} was lost ({self.lost})")

    def end(self, reason: str) -> None:
        """Its sandboxes end with it, and its calls fail."""
        if not self.lost:
            self.lost = reason
            with suppress(Exception):  # Ray may be gone too.
                self._ray.kill(self._actor)


def _gist(error: Exception) -> str:
    last = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    return last.partition(" Worker exit type:")[0].strip()[:300]  # Guesses at the cause would follow.
