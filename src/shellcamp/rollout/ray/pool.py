"""Which nodes can be used, as they come and go."""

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
_POLL_SECONDS, _REJOIN_SECONDS = 1, 5


class NodePool:
    def __init__(self, recipe: Recipe, settings: RaySettings) -> None:
        self._settings = settings
        self._setup, self._needs = _setup(recipe)
        self._nodes: dict[str, NodeClient] = {}
        self._usable: dict[str, NodeClient] = {}
        self._tending: dict[str, asyncio.Task[None]] = {}
        self._unfit: set[str] = set()
        self._faults: dict[str, str] = {}
        self._last_fault = ""
        self._gathered = False
        self._deadline: float | None = None

    async def watch(self) -> None:
        while True:
            try:
                found = await asyncio.to_thread(actors.live_nodes, self._settings.resource)
            except Exception as error:  # The nodes that we have may well go on.
                self._last_fault = f"the cluster's head does not answer ({error})"
            else:
                self._update({member.id: member for member in found})
            await asyncio.sleep(_POLL_SECONDS)

    def _update(self, alive: dict[str, NodeInfo]) -> None:
        for gone in self._tending.keys() - alive.keys():
            del self._tending[gone]
            self._nodes[gone].link.end("Ray reports it dead")
        for new in alive.keys() - self._unfit:
            if new not in self._tending or self._tending[new].done():
                self._nodes[new] = NodeClient(alive[new])
                self._tending[new] = asyncio.create_task(self._tend(self._nodes[new]))

    async def _tend(self, node: NodeClient) -> None:
        """Once this ends, a node that is still there gets a new process."""
        member = node.member
        try:
            await node.set_up(self._setup, self._needs)
            self._usable[member.id] = node
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await node.call("drop", "")  # Any call fails once the process is gone.
        except NodeLost as error:
            fault = str(error)
        except Exception as error:
            fault = f"node {member.name} cannot be used: {error}"
            self._unfit.add(member.id)
            node.link.end(fault)
        if fault != self._faults.get(member.id):
            logger.warning("%s", fault)
        self._faults[member.id] = self._last_fault = fault
        await asyncio.sleep(_REJOIN_SECONDS)

    def now(self) -> list[NodeClient]:
        return [node for node in self._usable.values() if not node.link.lost]

    async def some(self) -> list[NodeClient]:
        """At first, waits for as many as the recipe names, and for all that are about to be ready."""
        while True:
            self._deadline = self._deadline or time.monotonic() + self._settings.wait
            nodes, late = self.now(), time.monotonic() > self._deadline
            heard = len(self._usable.keys() | self._faults.keys())
            settled = heard >= max(self._settings.nodes, len(self._tending))
            if nodes and (self._gathered or settled or late):
                self._gathered, self._deadline = True, None
                return nodes
            if settled and self._tending and self._tending.keys() <= self._unfit and not self._usable:
                raise ShellcampError(self._last_fault)
            if late:
                settings, why = self._settings, f" ({self._last_fault})" * bool(self._last_fault)
                raise ShellcampError(
                    f"no Ray node with the resource {settings.resource!r} could be used for "
                    f"{settings.wait:g} s{why}; start one and run the same command again, or raise ray.wait"
                )
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        for work in asyncio.all_tasks() - {asyncio.current_task()}:  # The loop is the cluster's alone.
            work.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(10):
                await asyncio.gather(*(node.call("stop") for node in self.now()), return_exceptions=True)
        for node in self._nodes.values():
            node.link.end("the run is over")


def _setup(recipe: Recipe) -> tuple[NodeSetup, dict[str, bundles.FileBundle]]:
    needs: dict[str, bundles.FileBundle] = {}

    def need(parcel: bundles.FileBundle) -> str:
        try:
            needs[key := parcel.key()] = parcel
        except OSError as error:
            raise bundles.unreadable(error) from error
        return key

    substitutes = {name: bundles.of_image(reference) for name, reference in recipe.sandbox.images.items()}
    images = {name: (need(parcel), parcel.names[0]) for name, parcel in substitutes.items() if parcel}
    code = need(bundles.of_code(own)) if (own := recipe.rollout.environment) else None
    variables = {name: os.environ[name] for name in recipe.sandbox.allow_env if name in os.environ}
    return NodeSetup(recipe, version("shellcamp"), variables, images, code), needs
