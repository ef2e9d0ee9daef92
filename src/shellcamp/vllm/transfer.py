"""Three ways for the trainer's weights to reach the servers: an adapter, files, and NCCL."""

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
        """Of each token after the first."""

    async def export(self, folder: Path) -> None:
        """The adapter or the whole model, as peft or transformers would save it."""

    async def describe_weights(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """The name, dtype and shape of each tensor that `send_weights` gives, in its order."""

    async def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        """Calls `send` on the first rank with the whole tensors, in the model's dtype, one at a time."""

    async def set_resident(self, resident: bool) -> None:
        """Leave the GPU to a server, or come back to it."""


async def send_adapter(
    fleet: Fleet, weights: WeightUpdate, servers: Sequence[VllmServer]
) -> list[VllmServer]:
    """Each returns the servers that now have the weights."""
    folder = weights.folder
    assert folder
    return await fleet.each(servers, lambda server: load_adapter(server, weights.label, folder))


async def send_files(fleet: Fleet, weights: WeightUpdate, servers: Sequence[VllmServer]) -> list[VllmServer]:
    async def swap(server: VllmServer) -> None:
        assert weights.folder
        await pause(server)
        await reload(server, weights.folder)
        await resume(server, weights.label)

    return await fleet.each(servers, swap)


class NcclSender:
    def __init__(self, trainer: WeightSource, wrapped: bool) -> None:
        self._trainer, self._wrapped = trainer, wrapped
        self._members: dict[VllmServer, int] = {}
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

        if not (servers := await fleet.each(servers, prepare)):
            return []
        members = {server: server.life for server in servers}
        if members != self._members:
            self._members, self._group = members, secrets.token_hex(8)
        described = await self._trainer.describe_weights()
        named = [(served_name(name, self._wrapped), dtype, shape) for name, dtype, shape in described]
        urls = {server.url: workers[server] for server in servers}
        keys = {server.url: server.key for server in servers}
        try:
            await self._trainer.send_weights(Broadcast(self._group, urls, named, servers[0].timeout, keys))
        except ShellcampError as error:
            if all([await server.healthy() for server in servers]):
                raise ShellcampError(
                    f"{error}; the servers need --weight-transfer-config with the backend nccl, and the "
                    "learner's version of NCCL. Or set vllm.transfer = 'files'"
                ) from error
            for server, life in members.items():  # One has died, and the others hold half an update.
                fleet.lose(server, life, error)
            return []
        return await fleet.each(servers, finish)
