"""One optimizer step on a batch of examples, in one process or as one rank of many."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shellcamp.core.errors import InputError
from shellcamp.core.records import Example
from shellcamp.engine import weights
from shellcamp.engine.adapters import AdapterFiles
from shellcamp.engine.chat import unloadable
from shellcamp.engine.chunked_mlp import split_mlps
from shellcamp.engine.head import Head
from shellcamp.engine.linear import speed_up_training
from shellcamp.engine.loading import LocalModel, check_head, hidden_states, takes_trees
from shellcamp.engine.recurrent import segment_recurrence
from shellcamp.recipe import LearnerSettings
from shellcamp.train.losses import Loss
from shellcamp.train.objective import Objective
from shellcamp.train.optimizer import Optimizer, writing
from shellcamp.train.packing import Share, deal, pack
from shellcamp.train.sharding import Root, assign, checkpoint_layers, shard, whole


def _adapt(network: Any, settings: LearnerSettings, seed: int) -> Any:
    """Adds an adapter to each linear layer but the head, and returns its config. Experts get none."""
    names = {
        name.rpartition(".")[2]
        for name, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not network.get_output_embeddings()
    }
    config = peft.LoraConfig(
        r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=names, task_type="CAUSAL_LM"
    )
    torch.manual_seed(seed)
    return peft.get_peft_model(network, config).eval().peft_config["default"]


class Learner:
    """Trains `model.network` in place. It stays in eval mode: dropout would part it from the sampler.

    With `shard_on`, the device of this rank, every rank must make the same calls in the same order.
    """

    def __init__(
        self, model: LocalModel, settings: LearnerSettings, seed: int, shard_on: torch.device | None = None
    ) -> None:
        self.model, self._settings, self._sharded = model, settings, shard_on is not None
        self._first = not self._sharded or torch.distributed.get_rank() == 0
        network = self._network = model.network.requires_grad_(not settings.lora_rank)
        self._adapter = None
        if settings.lora_rank:
            self._adapter = AdapterFiles(_adapt(network, settings, seed), weights.is_wrapped(network))
        self._root = Root(network)
        if settings.activation_checkpointing:
            checkpoint_layers(network)
        if shard_on is not None:
            shard(self._root, shard_on)
        self._device = network.device
        self.parameters = {name: each for name, each in network.named_parameters() if each.requires_grad}
        speed_up_training(network)
        segment_recurrence(network)
        split_mlps(network)
        self._root(lambda: check_head(network))
        self._root.release()
        self.optimizer = Optimizer(self.parameters)

    def takes_trees(self) -> bool:
        return takes_trees(self._network)

    def reset_optimizer(self) -> None:
        self.optimizer.reset()

    def step(
        self,
        examples: Sequence[Example],
        loss: Loss,
        *,
        tokens: int,
        learning_rate: float,
        temperature: float = 1,
    ) -> dict[str, float]:
        """The loss is summed over the batch and divided by `tokens`."""
        return self.backward(examples, loss, tokens=tokens, temperature=temperature) | self.update(
            learning_rate
        )

    def backward(
        self, examples: Sequence[Example], loss: Loss, *, tokens: int, temperature: float = 1
    ) -> dict[str, float]:
        (share,) = deal(examples, self._settings.micro_batch_tokens, tree=self.takes_trees())
        metrics = self.accumulate(share, Objective(loss, tokens, temperature))
        return metrics | {"unpacked_tokens": sum(len(example.ids) for example in examples)}

    def accumulate(self, share: Share, objective: Objective) -> dict[str, float]:
        reports = []
        for examples in share:
            reports.append(objective.backward(self._root, pack(examples)))
            self.optimizer.collect()
        return objective.metrics(reports, sharded=self._sharded)

    def update(self, learning_rate: float) -> dict[str, float]:
        norm = self.optimizer.step(learning_rate, self._settings.max_grad_norm)
        return {"grad_norm": norm, "skipped": int(not math.isfinite(norm))}

    @torch.no_grad()
    def logprobs(self, ids: Sequence[int], temperature: float = 1) -> list[float]:
        if len(ids) < 2:
            return []
        row = torch.tensor(ids, device=self._network.device)
        hidden = self._root(lambda: hidden_states(self._network, row[:-1]))
        head, found = Head(self._network, temperature), []
        for chunk, targets in zip(hidden.split(head.rows), row[1:].split(head.rows), strict=True):
            found += head(chunk, torch.arange(len(chunk), device=row.device), targets)[0].tolist()
        self._root.release()
        return found

    def _published(self, gather: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            if self._adapter:
                yield weights.adapter_name(name), gather(parameter)
            else:
                yield from weights.published(self._network, {name: gather(parameter)}).items()

    def describe_weights(self) -> list[tuple[str, str, tuple[int, ...]]]:
        blanks = self._published(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"))
        return [(name, str(each.dtype).removeprefix("torch."), tuple(each.shape)) for name, each in blanks]

    def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        tensors = ((name, each.contiguous()) for name, each in self._published(whole))
        try:
            if self._first:
                send(tensors)
        finally:  # Every rank takes part in gathering each one, even if a server has died meanwhile.
            deque(tensors, maxlen=0)

    def set_resident(self, resident: bool) -> None:
        if self._device.type == "cuda":
            device = self._device if resident else torch.device("cpu")
            self._root.to(device)
            self.optimizer.move(device)
            torch.cuda.empty_cache()

    def export(self, folder: Path) -> None:
        """As peft or transformers would save it."""
        tensors = {
            name: kept for name, each in self.parameters.items() if (kept := self._keep(each)) is not None
        }
        if not self._first:
            return
        with writing(folder):
            if self._adapter:
                named = {weights.adapter_name(name): each for name, each in tensors.items()}
                self._adapter.write(named, folder)
            else:
                stored = self._network.state_dict()
                tensors |= {
                    name: each.cpu() for name, each in self._network.named_buffers() if name in stored
                }
                weights.write_model(self._network, tensors, folder)

    def _keep(self, parameter: Tensor) -> Tensor | None:
        tensor = whole(parameter)
        return tensor.cpu() if self._first else None

    def save(self, folder: Path) -> None:
        # What the first rank does alone comes last, so that no other waits for it if it fails.
        with writing(folder):
            self.optimizer.save(folder)
            self.export(folder)
            if self._first:
                self.model.chat.save(folder)

    def load_weights(self, folder: Path) -> None:
        """Reads what `export` wrote."""
        saved: dict[str, Any]
        try:
            if self._adapter:
                file = self._adapter.read(folder)
                saved = {name: file.get(weights.adapter_name(name)) for name in self.parameters}
            else:
                saved = type(self._network).from_pretrained(folder, dtype=self._network.dtype).state_dict()
        except (OSError, ValueError, SafetensorError) as error:
            raise unloadable(str(folder), error) from error
        for name, parameter in self.parameters.items():
            if getattr(saved.get(name), "shape", None) != parameter.shape:
                raise InputError(f"{folder}: has no {name} that fits; use its model and learner.lora_rank")
        for name, parameter in self.parameters.items():
            assign(parameter, saved[name])
        self.optimizer.adopt()

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        self.optimizer.load(folder)
