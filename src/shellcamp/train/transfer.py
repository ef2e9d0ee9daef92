"""Three ways for the trainer's weights to reach the servers: an adapter, files, and NCCL."""

import secrets
from collections.abc import Sequence

from shellcamp.core.errors import ShellcampError
from shellcamp.models.vllm.fleet import Fleet, Weights
from shellcamp.models.vllm.server import Server
from shellcamp.models.vllm.updates import load_adapter, pause, reload, resume
from shellcamp.train.adapters import served_name
from shellcamp.train.broadcast import Broadcast
from shellcamp.train.protocols import Trainer


async def send_adapter(fleet: Fleet, weights: Weights, servers: Sequence[Server]) -> list[Server]:
    """Each returns the servers that now have the weights."""
    folder = weights.folder
    assert folder
    return await fleet.each(servers, lambda server: load_adapter(server, weights.label, folder))


async def send_files(fleet: Fleet, weights: Weights, servers: Sequence[Server]) -> list[Server]:
    async def swap(server: Server) -> None:
        assert weights.folder
        await pause(server)
        await reload(server, weights.folder)
        await resume(server, weights.label)

    return await fleet.each(servers, swap)


class NcclSender:
    def __init__(self, trainer: Trainer, wrapped: bool) -> None:
        self._trainer, self._wrapped = trainer, wrapped
        self._members: dict[Server, int] = {}
        self._group = ""

    async def __call__(self, fleet: Fleet, weights: Weights, servers: Sequence[Server]) -> list[Server]:
        workers: dict[Server, int] = {}

        async def prepare(server: Server) -> None:
            workers[server] = (await server.call("/get_world_size"))["world_size"]
            await pause(server)

        async def finish(server: Server) -> None:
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
