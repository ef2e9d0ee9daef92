"""All that is asked of Ray: joining a cluster, listing its nodes, and calling one actor on each.

An actor is Ray's term for an object that lives in a process of its own on a node. The driver is the process
that runs the recipe.
"""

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

# This is set high so that Ray never limits the calls. The driver limits them by `rollout.concurrency`.
_CALLS_AT_ONCE = 100_000
_CONNECT_SECONDS = 30
_GIST_CHARACTERS = 300


class NodeLost(SandboxError):
    """The node, or our process on it, is gone."""


@dataclass(frozen=True)
class NodeInfo:
    """What Ray says about one node."""

    id: str
    name: str
    """The node's name in messages."""
    weight: float
    """How much the node has of `ray.resource`, which decides its share of the rollouts."""


def _ray() -> Any:
    """Import Ray, set up so that it contacts nothing outside the cluster."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Without this, Ray finds its address by routing to a public DNS server. A driver has its own node's.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    require_extra("ray", "[ray] in a recipe", "ray")
    import ray

    return ray


def connect(address: str) -> None:
    """Join the cluster at `address`, unless this process has joined one. It never starts a cluster."""
    ray = _ray()
    if ray.is_initialized():
        return
    on_term = signal.getsignal(signal.SIGTERM)  # Ray replaces this handler, so it is put back below.
    try:
        if address != "auto":  # Ray would try a dead address for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_SECONDS).close()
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
    """Return the live nodes that have some of a resource. This blocks while the cluster's head is asked."""
    nodes = []
    for node in _ray().nodes():
        if node["Alive"] and node["Resources"].get(resource):
            name = f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
            nodes.append(NodeInfo(node["NodeID"], name, node["Resources"][resource]))
    return nodes


class ActorClient:
    """Starts an actor on one node, and calls it from any event loop. The actor ends with this process."""

    def __init__(self, node: NodeInfo, actor_class: type) -> None:
        ray = self._ray = _ray()
        there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)
        options = {"num_cpus": 0, "max_concurrency": _CALLS_AT_ONCE, "scheduling_strategy": there}
        self._actor = ray.remote(actor_class).options(**options).remote()
        self._name = node.name
        self.lost: str | None = None
        """Why the actor is gone, once it is."""

    async def call(self, *arguments: object) -> Any:
        """Return what the actor's method `handle` returns. Cancelling this call does not stop that method."""
        if not self.lost:
            answer = asyncio.wrap_future(self._actor.handle.remote(*arguments).future())
            answer.add_done_callback(retrieve_exception)
            try:
                return await asyncio.shield(answer)
            # Only this call has failed, so the actor is kept.
            except self._ray.exceptions.RayTaskError as error:
                raise SandboxError(f"node {self._name} could not send its answer ({_gist(error)})") from error
            except self._ray.exceptions.RayError as error:
                self.end(_gist(error))
        raise NodeLost(f"node {self._name} was lost ({self.lost})")

    def end(self, reason: str) -> None:
        """Kill the actor. Its sandboxes end with it, and its calls fail with `NodeLost`."""
        if not self.lost:
            self.lost = reason
            with suppress(Exception):  # Ray may be gone too.
                self._ray.kill(self._actor)


def retrieve_exception(future: "asyncio.Future[Any]") -> None:
    """Look at a finished future's exception, so that asyncio does not log it if nobody awaits the future."""
    if not future.cancelled():
        future.exception()


def _gist(error: Exception) -> str:
    """Return the last line of one of Ray's long messages, without the guesses at its cause."""
    lines = str(error).strip().splitlines()
    last = lines[-1] if lines else type(error).__name__
    return last.partition(" Worker exit type:")[0].strip()[:_GIST_CHARACTERS]
