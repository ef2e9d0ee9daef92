"""The three ways in which the trainer's weights reach the servers: as an adapter, as files, and by NCCL.

Each way is called with the fleet, the update and some servers, and returns those that now have the weights.

The fleet (`fleet.py`) is all the servers of a run. NCCL is NVIDIA's library for sending tensors between GPUs.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from shellcamp.core.errors import ShellcampError
from shellcamp.engine.adapters import served_name
from shellcamp.vllm.broadcast import Broadcast
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.server import VllmServer
from shellcamp.vllm.updates import load_adapter, pause, reload, resume


class WeightSource(Protocol):
    """The part of a trainer from which servers get their weights."""

    async def logprobs(self, ids: Sequence[int], temperature: float = 1) -> list[float]:
        """Return the trainer's log-prob of each token after the first."""

    async def export(self, folder: Path) -> None:
        """Write the adapter or the whole model, as peft or transformers would save it."""

    async def describe_weights(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """Return the name, dtype and shape of each tensor that `send_weights` gives, in its order."""

    async def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        """Call `send` on the first rank with the unsharded tensors, in the model's dtype, one at a time."""

    async def set_resident(self, resident: bool) -> None:
        """Move the weights and the optimizer onto the GPU, or off it to leave the GPU to a server."""


async def send_adapter(
    fleet: Fleet, weights: WeightUpdate, servers: Sequence[VllmServer]
) -> list[VllmServer]:
    """Load an adapter from its folder, beside the earlier ones. The servers go on sampling meanwhile."""
    folder = weights.folder
    assert folder
    return await fleet.run_on(servers, lambda server: load_adapter(server, weights.label, folder))


async def send_files(fleet: Fleet, weights: WeightUpdate, servers: Sequence[VllmServer]) -> list[VllmServer]:
    """Pause each server while it reads whole weights from their folder."""

    async def swap(server: VllmServer) -> None:
        assert weights.folder
        await pause(server)
        await reload(server, weights.folder)
        await resume(server, weights.label)

    return await fleet.run_on(servers, swap)


class NcclSender:
    """Pauses the servers while the trainer's first rank broadcasts whole weights to all their workers."""

    def __init__(self, trainer: WeightSource, multimodal: bool) -> None:
        """`multimodal` says that the servers hold a multimodal model, whose text layers have longer names."""
        self._trainer = trainer
        self._multimodal = multimodal
        self._members: dict[VllmServer, int] = {}
        """The servers of the last broadcast, each with its incarnation at that time."""
        self._group = ""

    async def __call__(
        self, fleet: Fleet, weights: WeightUpdate, servers: Sequence[VllmServer]
    ) -> list[VllmServer]:
        workers: dict[VllmServer, int] = {}

        async def prepare(server: VllmServer) -> None:
            workers[server] = (await server.call("/get_world_size"))["world_size"]
            await pause(server)

        async def finish(server: VllmServer) -> None:
            await server.call("/finish_weight_update", {})
            await resume(server, weights.label)

        servers = await fleet.run_on(servers, prepare)
        if not servers:
            return []
        members = {server: server.incarnation for server in servers}
        if members != self._members:
            self._members = members
            self._group = secrets.token_hex(8)
        described = await self._trainer.describe_weights()
        broadcast = Broadcast(
            group=self._group,
            workers={server.url: workers[server] for server in servers},
            weights=[(served_name(name, self._multimodal), dtype, shape) for name, dtype, shape in described],
            timeout=servers[0].timeout,
            keys={server.url: server.key for server in servers},
        )
        try:
            await self._trainer.send_weights(broadcast)
        except ShellcampError as error:
            if all([await server.healthy() for server in servers]):
                raise ShellcampError(
                    f"{error}; the servers need --weight-transfer-config with the backend nccl, and the "
                    "learner's version of NCCL. Or set vllm.transfer = 'files'"
                ) from error
            # One server has died, and the others hold half an update.
            for server, incarnation in members.items():
                fleet.lose(server, incarnation, error)
            return []
        return await fleet.run_on(servers, finish)
