"""vLLM servers as the policy of a run (`follow_on_vllm`), or with fixed weights (`serve_on_vllm`).

An evaluation's model and a run's teacher have fixed weights.

An update of a run's policy exports the trainer's weights, installs them on every server, and then checks
each server's log-probs against the trainer's. With `vllm.share_gpu`, the servers and the trainer take turns
on the GPU: the servers sleep while the trainer works, and the trainer moves to main memory before they wake.

The policy is the side of training that samples. The fleet (`fleet.py`) is all its servers, and the probe
(`probe.py`) is the check of their log-probs on one short text.
"""

import asyncio
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import torch
import transformers

from shellcamp.engine.adapters import rank_of, write_adapter
from shellcamp.engine.chat import Chat, from_pretrained, load_chat
from shellcamp.engine.devices import choose_dtype
from shellcamp.models.recorder import Responder
from shellcamp.models.tokens import TokenResponder
from shellcamp.recipe import ModelSettings, Recipe, SamplingSettings, VllmSettings
from shellcamp.store.lineage import layers_of
from shellcamp.vllm.checks import check, check_servers
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.installs import could_broadcast, nccl_obstacle
from shellcamp.vllm.launch import ServerRequirements
from shellcamp.vllm.probe import ParityProbe
from shellcamp.vllm.sampler import VllmSampler
from shellcamp.vllm.server import VllmServer, servers_for
from shellcamp.vllm.transfer import NcclSender, WeightSource, send_adapter, send_files
from shellcamp.vllm.updates import find_model, refuse_vision_tower, unload_adapter, wake

_WEIGHTS_FOLDER = "vllm-weights"


class ServedPolicy:
    """The `Policy` of a run whose rollouts sample from vLLM servers."""

    def __init__(
        self,
        sampling: SamplingSettings,
        probe: ParityProbe,
        chat: Chat,
        needs: ServerRequirements,
        fleet: Fleet,
        trainer: WeightSource,
        weights_folder: Path,
    ) -> None:
        self.sampler = VllmSampler(fleet)
        self.responder = TokenResponder(chat.renderer, self.sampler, chat.context)
        self._needs = needs
        self._fleet = fleet
        self._trainer = trainer
        self._weights_folder = weights_folder
        self._probe = probe
        self._uses_temperature = sampling.temperature not in (0, 1)
        self._send = send_adapter if needs.lora_rank else send_files
        if needs.nccl:
            self._send = NcclSender(trainer, needs.multimodal)
        self._expected: Sequence[float] = ()
        """The trainer's log-probs of the probe's text, at the latest update."""
        self._gaps: list[float] = []
        """How far each server's log-probs lay from those."""

    @asynccontextmanager
    async def learning(self) -> AsyncIterator[None]:
        """Give the trainer the GPU, if that is shared.

        The servers stay asleep afterwards, until the next update or request. That saves a handover each step.
        """
        # Restoring a lost server takes the lock. That must wait for the trainer only if the server needs
        # the trainer's GPU or its broadcast. Otherwise it loads files that are already written.
        must_hold_servers_back = self._fleet.shares_gpu or self._needs.nccl
        async with self._fleet.lock if must_hold_servers_back else nullcontext():
            await self._give_gpu_to_trainer()
            yield

    async def update(self, version: int) -> dict[str, float]:
        """Install the trainer's present weights on the servers, as policy version `version`.

        The metrics that it returns count the servers and their restarts, and give the probe's widest gap.
        """
        fleet = self._fleet
        is_adapter = bool(self._needs.lora_rank)
        weights = WeightUpdate(version, self._install, adapter=is_adapter, in_place=not is_adapter)
        async with fleet.lock:
            await self._give_gpu_to_trainer()
            if not self._needs.nccl:
                await self._export(weights)
            self._gaps = []
            await fleet.publish(weights)
            self._probe.remember(self._expected)
            # An old adapter stays until the last request that uses it has ended.
            await _retire(fleet, [old for old in fleet.history[:-1] if not (old.adapter and old.in_flight)])
        metrics = {"vllm_servers": float(len(fleet.serving)), "vllm_restarts": float(fleet.restarts)}
        if self._gaps:
            metrics["probe_gap"] = max(self._gaps)
        return metrics

    async def _give_gpu_to_trainer(self) -> None:
        if self._fleet.shares_gpu and not self._fleet.asleep:
            await self._fleet.sleep(before_waking=lambda: self._trainer.set_resident(False))
            await self._trainer.set_resident(True)

    async def _export(self, weights: WeightUpdate) -> None:
        """Write the trainer's weights to the update's folder, and note the log-probs that they give."""
        folder = weights.folder = self._weights_folder / weights.label
        folder.mkdir(parents=True)
        await self._trainer.export(folder)
        if weights.adapter:
            await asyncio.to_thread(write_adapter, [folder], folder, self._needs.multimodal)
        self._expected = await self._trainer.logprobs(self._probe.ids)

    async def _install(self, weights: WeightUpdate, servers: Sequence[VllmServer]) -> None:
        """Send the weights to these servers and probe them. Those that are new or back get more checks."""
        fleet = self._fleet

        async def admit(server: VllmServer) -> None:
            await find_model(server, self._needs.model, replaced=weights.in_place)
            if not server.launch and weights.in_place and self._needs.multimodal:
                await refuse_vision_tower(server)
            if not server.launch and (weights.in_place or fleet.shares_gpu):
                await wake(server, shares_gpu=fleet.shares_gpu)
            if self._uses_temperature:
                await self._probe.check_temperature(server)

        async def compare(server: VllmServer) -> None:
            self._gaps.append(await self._probe.compare(server, weights, self._expected))

        known = [server for server in servers if server in fleet.serving]
        new = await fleet.run_on([server for server in servers if server not in known], admit)
        if self._needs.nccl:
            # A broadcast sends the trainer's present weights. For a server that comes back, those may be
            # ahead of `weights`. Its tokens are then newer than they claim to be, but never older.
            self._expected = await self._trainer.logprobs(self._probe.ids)
        received = await self._send(fleet, weights, known + new)
        updated = await fleet.run_on(received, compare)
        if weights.adapter:
            await self._probe.check_adapters(fleet, weights, [server for server in updated if server in new])


@asynccontextmanager
async def follow_on_vllm(recipe: Recipe, trainer: WeightSource, folder: Path) -> AsyncIterator[ServedPolicy]:
    """Open servers that follow the trainer, starting with its present weights as version 0.

    `folder` takes the servers' logs, and the weights on their way to the servers.
    """
    check(recipe)
    vllm = recipe.vllm
    assert vllm
    chat = await asyncio.to_thread(load_chat, recipe.model)
    base, adapters = layers_of(recipe.model.name)
    # The learner's adapter is served in one stack with those that the model already has.
    rank = recipe.learner.lora_rank + rank_of(adapters) if recipe.learner.lora_rank else 0
    needs = ServerRequirements(
        base,
        chat.context,
        training=True,
        lora_rank=rank,
        nccl=await asyncio.to_thread(_uses_nccl, recipe, vllm),
        multimodal=_is_multimodal(base, recipe.model),
    )
    if vllm.share_gpu:
        await trainer.set_resident(False)
    async with _open_fleet(recipe, needs, folder) as (fleet, weights_folder):
        fleet.shares_gpu = vllm.share_gpu
        probe = ParityProbe(vllm, recipe.model, chat)
        policy = ServedPolicy(recipe.sampling, probe, chat, needs, fleet, trainer, weights_folder)
        await policy.update(0)
        yield policy


@asynccontextmanager
async def serve_on_vllm(
    recipe: Recipe, folder: Path, beside: Recipe | None = None
) -> AsyncIterator[Responder]:
    """Open servers as `open_on_vllm` does, and yield what answers an agent through them."""
    async with open_on_vllm(recipe, folder, beside) as (chat, sampler):
        yield TokenResponder(chat.renderer, sampler, chat.context)


@asynccontextmanager
async def open_on_vllm(
    recipe: Recipe, folder: Path, beside: Recipe | None = None
) -> AsyncIterator[tuple[Chat, VllmSampler]]:
    """Open servers for the recipe's model as it is, which may be a whole model or an adapter.

    `beside` is the recipe of a run whose learner and servers keep their GPUs meanwhile.
    """
    assert recipe.vllm
    check_servers(recipe.vllm)
    chat = await asyncio.to_thread(load_chat, recipe.model)
    base, adapters = layers_of(recipe.model.name)
    needs = ServerRequirements(
        base,
        chat.context,
        lora_rank=rank_of(adapters),
        multimodal=_is_multimodal(base, recipe.model),
        beside=beside,
    )
    probe = ParityProbe(recipe.vllm, recipe.model, chat)
    async with _open_fleet(recipe, needs, folder) as (fleet, weights_folder):

        async def install(weights: WeightUpdate, servers: Sequence[VllmServer]) -> None:
            servers = await fleet.run_on(servers, lambda server: find_model(server, base, replaced=False))
            if adapters:
                servers = await send_adapter(fleet, weights, servers)
                await probe.check_adapters(fleet, weights, servers)

        weights = WeightUpdate(0, install, adapter=bool(adapters))
        if adapters:
            weights.folder = weights_folder / weights.label
            await asyncio.to_thread(write_adapter, adapters, weights.folder, needs.multimodal)
        async with fleet.lock:
            await fleet.publish(weights)
        yield chat, VllmSampler(fleet)


def _uses_nccl(recipe: Recipe, vllm: VllmSettings) -> bool:
    """Resolve `vllm.transfer`.

    The value `auto` broadcasts whole weights from a learner on its own GPUs, if the servers that we start are
    seen to have its version of NCCL. Servers given by URL are trusted to, as they may not see our files.
    """
    if vllm.transfer != "auto":
        return vllm.transfer == "nccl"
    has_gpus = bool(recipe.learner.hosts) or torch.cuda.is_available()
    return has_gpus and could_broadcast(recipe) and not nccl_obstacle(recipe)


@asynccontextmanager
async def _open_fleet(
    recipe: Recipe, needs: ServerRequirements, folder: Path
) -> AsyncIterator[tuple[Fleet, Path]]:
    """Start or reach the servers, and yield their fleet with the folder for their weights."""
    model = recipe.model.model_copy(update={"dtype": choose_dtype(recipe.model)})
    fleet = Fleet(servers_for(recipe.model_copy(update={"model": model}), needs, folder))
    weights_folder = folder.resolve() / _WEIGHTS_FOLDER
    shutil.rmtree(weights_folder, ignore_errors=True)  # A run that was killed may have left it.
    try:
        await fleet.start()
        yield fleet, weights_folder
    finally:
        try:
            await fleet.leave()
            await _retire(fleet, fleet.history)
        finally:
            await fleet.close()
            shutil.rmtree(weights_folder, ignore_errors=True)


async def _retire(fleet: Fleet, updates: Sequence[WeightUpdate]) -> None:
    """Unload these updates' adapters from the servers, and delete their files."""
    for weights in updates:
        if weights.folder:
            if weights.adapter:
                await asyncio.gather(*(unload_adapter(server, weights.label) for server in fleet.serving))
            await asyncio.to_thread(shutil.rmtree, weights.folder, ignore_errors=True)
            weights.folder = None


def _is_multimodal(model: str, settings: ModelSettings) -> bool:
    config = from_pretrained(transformers.AutoConfig, model, settings)
    return config.get_text_config() is not config
