"""Follow which nodes of the cluster can be used, as they come and go."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from importlib.metadata import version

from shellcamp.core.errors import ShellcampError
from shellcamp.recipe import RaySettings, Recipe
from shellcamp.rollout.ray import actors, bundles
from shellcamp.rollout.ray.actors import NodeInfo, NodeLost
from shellcamp.rollout.ray.node import NodeClient
from shellcamp.rollout.ray.worker import NodeSetup

logger = logging.getLogger(__name__)
_POLL_SECONDS = 1
_REJOIN_SECONDS = 5
"""How long to wait before a node whose worker was lost gets a new one."""
_STOP_SECONDS = 10


class NodePool:
    """Keeps a `NodeWorker` running on every live node. Its dictionaries are keyed by Ray's node ids."""

    def __init__(self, recipe: Recipe, settings: RaySettings) -> None:
        self._settings = settings
        self._setup, self._needed = _node_setup(recipe)
        self._nodes: dict[str, NodeClient] = {}
        self._were_set_up: dict[str, NodeClient] = {}
        self._monitors: dict[str, asyncio.Task[None]] = {}
        self._unfit: set[str] = set()
        """The nodes that could not be set up, which are not tried again."""
        self._faults: dict[str, str] = {}
        self._last_fault = ""
        self._has_started = False
        """Whether the first wait for nodes is over. From then on, one node is enough."""
        self._deadline: float | None = None

    async def watch(self) -> None:
        """Ask the cluster's head for its nodes again and again, until this is cancelled."""
        while True:
            try:
                found = await asyncio.to_thread(actors.live_nodes, self._settings.resource)
            # The known nodes may still work while the head is silent, so they are kept.
            except Exception as error:
                self._last_fault = f"the cluster's head does not answer ({error})"
            else:
                self._update({info.id: info for info in found})
            await asyncio.sleep(_POLL_SECONDS)

    def _update(self, alive: dict[str, NodeInfo]) -> None:
        """Give up the nodes that are gone, and start a worker on each live node that has none."""
        for gone in self._monitors.keys() - alive.keys():
            del self._monitors[gone]
            self._nodes[gone].actor.end("Ray reports it dead")
        for new in alive.keys() - self._unfit:
            if new not in self._monitors or self._monitors[new].done():
                self._nodes[new] = NodeClient(alive[new])
                self._monitors[new] = asyncio.create_task(self._monitor(self._nodes[new]))

    async def _monitor(self, node: NodeClient) -> None:
        """Set a node up, and ping it until its worker is lost. After that, `_update` may start a new one."""
        info = node.info
        try:
            await node.set_up(self._setup, self._needed)
            self._were_set_up[info.id] = node
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await node.call("ping")
        except NodeLost as error:
            fault = str(error)
        except Exception as error:
            fault = f"node {info.name} cannot be used: {error}"
            self._unfit.add(info.id)
            node.actor.end(fault)
        if fault != self._faults.get(info.id):
            logger.warning("%s", fault)
        self._faults[info.id] = self._last_fault = fault
        await asyncio.sleep(_REJOIN_SECONDS)

    def usable(self) -> list[NodeClient]:
        """Return the nodes that can take a rollout now."""
        return [node for node in self._were_set_up.values() if not node.actor.lost]

    async def wait_for_nodes(self) -> list[NodeClient]:
        """Return the usable nodes once there are some. Raise an error if `ray.wait` passes without any.

        The first time, also wait for as many nodes as the recipe names, and for all that are being set up.
        """
        settings = self._settings
        while True:
            self._deadline = self._deadline or time.monotonic() + settings.wait
            nodes = self.usable()
            is_late = time.monotonic() > self._deadline
            answered = len(self._were_set_up.keys() | self._faults.keys())
            all_answered = answered >= max(settings.nodes, len(self._monitors))
            if nodes and (self._has_started or all_answered or is_late):
                self._has_started = True
                self._deadline = None
                return nodes
            all_unfit = self._monitors and self._monitors.keys() <= self._unfit
            if all_answered and all_unfit and not self._were_set_up:
                raise ShellcampError(self._last_fault)
            if is_late:
                why = f" ({self._last_fault})" if self._last_fault else ""
                raise ShellcampError(
                    f"no Ray node with the resource {settings.resource!r} could be used for "
                    f"{settings.wait:g} s{why}; start one and run the same command again, or raise ray.wait"
                )
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        """Cancel all work on the cluster's event loop, ask the workers to stop, and then kill them."""
        for work in asyncio.all_tasks() - {asyncio.current_task()}:  # The loop is the cluster's alone.
            work.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await asyncio.gather(*(node.call("stop") for node in self.usable()), return_exceptions=True)
        for node in self._nodes.values():
            node.actor.end("the run is over")


def _node_setup(recipe: Recipe) -> tuple[NodeSetup, dict[str, bundles.FileBundle]]:
    """Return what every node is told, and the bundles that it needs for that, by their keys."""
    needed: dict[str, bundles.FileBundle] = {}

    def add(files: bundles.FileBundle) -> str:
        try:
            key = files.key()
        except OSError as error:
            raise bundles.unreadable(error) from error
        needed[key] = files
        return key

    substitutes = {name: bundles.of_image(reference) for name, reference in recipe.sandbox.images.items()}
    images = {name: (add(files), files.names[0]) for name, files in substitutes.items() if files}
    own = recipe.rollout.environment
    code = add(bundles.of_code(own)) if own else None
    variables = {name: os.environ[name] for name in recipe.sandbox.allow_env if name in os.environ}
    return NodeSetup(recipe, version("shellcamp"), variables, images, code), needed
