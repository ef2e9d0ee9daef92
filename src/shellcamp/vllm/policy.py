"""vLLM servers as the policy of a run, or as the model of an evaluation."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import torch
import transformers

from shellcamp.engine.adapters import rank_of, write_adapter
from shellcamp.engine.chat import Chat, load_chat
from shellcamp.models.recorder import Responder
from shellcamp.models.tokens import TokenResponder
from shellcamp.recipe import Recipe, SamplingSettings
from shellcamp.store.lineage import layers_of
from shellcamp.vllm.checks import check, check_servers
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.launch import ServerRequirements
from shellcamp.vllm.probe import ParityProbe
from shellcamp.vllm.sampler import VllmSampler
from shellcamp.vllm.server import VllmServer, servers_for
from shellcamp.vllm.transfer import NcclSender, WeightSource, send_adapter, send_files
from shellcamp.vllm.updates import find_model, rouse, unload_adapter

_FILES = "vllm-weights"


class ServedPolicy:
    def __init__(
        self,
        sampling: SamplingSettings,
        probe: ParityProbe,
        chat: Chat,
        needs: ServerRequirements,
        fleet: Fleet,
        trainer: WeightSource,
        files: Path,
    ) -> None:
        self.sampler = VllmSampler(fleet)
        self.responder = TokenResponder(chat.renderer, self.sampler, chat.context)
        self._needs, self._fleet, self._trainer, self._files = needs, fleet, trainer, files
        self._probe, self._tempered = probe, sampling.temperature not in (0, 1)
        self._send = send_adapter if needs.lora_rank else send_files
        if needs.nccl:
            self._send = NcclSender(trainer, needs.wrapped)
        self._expected: Sequence[float] = ()
        self._gaps: list[float] = []

    @asynccontextmanager
    async def learning(self) -> AsyncIterator[None]:
        """Sleeping servers wake at the next update or request, which saves a change of turns a step."""
        # A server that comes back meanwhile needs only files, unless it needs the trainer or its GPU.
        async with self._fleet.lock if self._fleet.shared or self._needs.nccl else nullcontext():
            await self._take_gpu()
            yield

    async def _take_gpu(self) -> None:
        if self._fleet.shared and not self._fleet.before_waking:
            await self._fleet.sleep(lambda: self._trainer.set_resident(False))
            await self._trainer.set_resident(True)

    async def update(self, version: int) -> dict[str, float]:
        fleet, adapter = self._fleet, bool(self._needs.lora_rank)
        weights = WeightUpdate(version, self._install, adapter=adapter, in_place=not adapter)
        async with fleet.lock:
            await self._take_gpu()
            if not self._needs.nccl:
                await self._export(weights)
            self._gaps = []
            await fleet.publish(weights)
            self._probe.passed(self._expected)
            await _retire(fleet, [each for each in fleet.history[:-1] if not (each.adapter and each.users)])
        metrics = {"vllm_servers": float(len(fleet.serving)), "vllm_restarts": float(fleet.restarts)}
        return metrics | ({"probe_gap": max(self._gaps)} if self._gaps else {})

    async def _export(self, weights: WeightUpdate) -> None:
        folder = weights.folder = self._files / weights.label
        folder.mkdir(parents=True)
        await self._trainer.export(folder)
        if weights.adapter:
            await asyncio.to_thread(write_adapter, [folder], folder, self._needs.wrapped)
        self._expected = await self._trainer.logprobs(self._probe.ids)

    async def _install(self, weights: WeightUpdate, servers: Sequence[VllmServer]) -> None:
        fleet, probe = self._fleet, self._probe

        async def admit(server: VllmServer) -> None:
            await find_model(server, self._needs.model, replaced=weights.in_place)
            if not server.launch and (weights.in_place or fleet.shared):
                await rouse(server, shared=fleet.shared)
            if self._tempered:
                await probe.check_temperature(server)

        async def compare(server: VllmServer) -> None:
            self._gaps.append(await probe.compare(server, weights, self._expected))

        known = [server for server in servers if server in fleet.serving]
        new = await fleet.each([server for server in servers if server not in known], admit)
        if self._needs.nccl:
            # For a server that comes back, these may be ahead of `weights`: newer than claimed, never older.
            self._expected = await self._trainer.logprobs(self._probe.ids)
        updated = await fleet.each(await self._send(fleet, weights, known + new), compare)
        if weights.adapter:
            await self._probe.check_adapters(fleet, weights, [server for server in updated if server in new])


@asynccontextmanager
async def follow_on_vllm(recipe: Recipe, trainer: WeightSource, folder: Path) -> AsyncIterator[ServedPolicy]:
    """`folder` takes the servers' logs, and the weights on their way. It starts at version 0."""
    check(recipe)
    vllm = recipe.vllm
    assert vllm
    chat, (whole, below) = await asyncio.to_thread(load_chat, recipe.model), layers_of(recipe.model.name)
    rank = recipe.learner.lora_rank and recipe.learner.lora_rank + rank_of(below)
    on_gpus = recipe.model.device != "cpu" and (bool(recipe.learner.hosts) or torch.cuda.is_available())
    # NCCL cannot join two ranks on one GPU.
    nccl = vllm.transfer == "nccl" or (vllm.transfer == "auto" and on_gpus and not (rank or vllm.share_gpu))
    needs = ServerRequirements(
        whole, chat.context, training=True, lora_rank=rank, nccl=nccl, wrapped=_is_wrapped(whole)
    )
    if vllm.share_gpu:
        await trainer.set_resident(False)
    async with _open_fleet(recipe, needs, folder) as (fleet, files):
        fleet.shared = vllm.share_gpu
        policy = ServedPolicy(
            recipe.sampling, ParityProbe(vllm, recipe.model, chat), chat, needs, fleet, trainer, files
        )
        await policy.update(0)
        yield policy


@asynccontextmanager
async def serve_on_vllm(recipe: Recipe, folder: Path) -> AsyncIterator[Responder]:
    """The recipe's model as it is, whole or an adapter."""
    assert recipe.vllm
    check_servers(recipe.vllm)
    chat, (whole, adapters) = await asyncio.to_thread(load_chat, recipe.model), layers_of(recipe.model.name)
    needs = ServerRequirements(whole, chat.context, lora_rank=rank_of(adapters), wrapped=_is_wrapped(whole))
    probe = ParityProbe(recipe.vllm, recipe.model, chat)
    async with _open_fleet(recipe, needs, folder) as (fleet, files):

        async def install(weights: WeightUpdate, servers: Sequence[VllmServer]) -> None:
            servers = await fleet.each(servers, lambda server: find_model(server, whole, replaced=False))
            if adapters:
                servers = await send_adapter(fleet, weights, servers)
                await probe.check_adapters(fleet, weights, servers)

        weights = WeightUpdate(0, install, adapter=bool(adapters))
        if adapters:
            weights.folder = files / weights.label
            await asyncio.to_thread(write_adapter, adapters, weights.folder, needs.wrapped)
        async with fleet.lock:
            await fleet.publish(weights)
        yield TokenResponder(chat.renderer, VllmSampler(fleet), chat.context)


@asynccontextmanager
async def _open_fleet(
    recipe: Recipe, needs: ServerRequirements, folder: Path
) -> AsyncIterator[tuple[Fleet, Path]]:
    fleet, files = Fleet(servers_for(recipe, needs, folder)), folder.resolve() / _FILES
    shutil.rmtree(files, ignore_errors=True)  # Of a run that was killed.
    try:
        await fleet.start()
        yield fleet, files
    finally:
        try:
            await fleet.leave()
            await _retire(fleet, fleet.history)
        finally:
            await fleet.close()
            shutil.rmtree(files, ignore_errors=True)


async def _retire(fleet: Fleet, old: Sequence[WeightUpdate]) -> None:
    for weights in old:
        if weights.folder:
            if weights.adapter:
                await asyncio.gather(*(unload_adapter(server, weights.label) for server in fleet.serving))
            await asyncio.to_thread(shutil.rmtree, weights.folder, ignore_errors=True)
            weights.folder = None


def _is_wrapped(whole: str) -> bool:
    config = transformers.AutoConfig.from_pretrained(whole)
    return config.get_text_config() is not config
