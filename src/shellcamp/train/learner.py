"""The learner, which holds the weights and the optimizer and takes one step on a batch of examples.

The same class runs alone in the run's process, or as one rank of many. Unlike a usual trainer it keeps the
network in eval mode, since dropout would part its log-probs from the sampler's.

A rank is one of the processes over which the model is sharded. In the methods that take a batch, `loss` gives
each token's loss, and their sum is divided by `tokens`. `temperature` must be the one at which the examples
were sampled, so that the learner's log-probs match the sampler's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from shellcamp.core.errors import InputError
from shellcamp.core.records import Example
from shellcamp.engine.adapters import AdapterFiles
from shellcamp.engine.chat import load_error
from shellcamp.engine.chunked_mlp import chunk_mlps
from shellcamp.engine.forward import check_head, fuse_for_training, hidden_states
from shellcamp.engine.head import Head, chunk_rows
from shellcamp.engine.kernels import kernels_error
from shellcamp.engine.linear import speed_up_linears, widen_linears
from shellcamp.engine.loading import LocalModel, Packing, is_hybrid, packing_of, takes_trees
from shellcamp.engine.memory import default_micro_batch_tokens, most_tokens_without_checkpointing
from shellcamp.engine.shards import UnknownLayout, WeightFiles
from shellcamp.engine.weights import adapter_name, as_in_checkpoint, is_from_multimodal, write_model
from shellcamp.recipe import LearnerSettings
from shellcamp.recipe.training import MOST_CONTEXT_WITHOUT_KERNELS
from shellcamp.train.lora import add_adapter
from shellcamp.train.losses import Loss
from shellcamp.train.objective import Objective
from shellcamp.train.optimizer import Optimizer, writing_into
from shellcamp.train.packing import MicroBatches, split_batch
from shellcamp.train.scoring import score
from shellcamp.train.sharding import (
    FsdpRoot,
    assign,
    check_sequence_parallel,
    checkpoint_layers,
    full_tensor,
    own_part,
    read_own_part,
    shard,
)

NamedTensors = Iterator[tuple[str, Tensor]]


class Learner:
    """Trains `model.network` in place, through a new LoRA adapter or on all its weights.

    With `shard_on`, which is the device of this rank, every rank must make the same calls in the same order.
    """

    def __init__(
        self, model: LocalModel, settings: LearnerSettings, seed: int, shard_on: torch.device | None = None
    ) -> None:
        self.model = model
        self._settings = settings
        self._sharded = shard_on is not None
        self._is_first_rank = not self._sharded or torch.distributed.get_rank() == 0
        network = self._network = model.network.requires_grad_(not settings.lora_rank)
        self._adapter = None
        if settings.lora_rank:
            self._adapter = AdapterFiles(add_adapter(network, settings, seed), is_from_multimodal(network))
        else:
            widen_linears(network)
        self._root = FsdpRoot(network)
        if shard_on is not None:
            check_sequence_parallel(network, settings.sequence_parallel)
            shard(self._root, shard_on, settings.sequence_parallel, model.files)
        self._device = network.device
        _check_kernels(model)
        self.parameters = {
            name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad
        }
        """The parameters that are trained, by name."""
        speed_up_linears(network)
        chunk_mlps(network)
        self._root(lambda: check_head(network))
        self._root.release()
        self.optimizer = Optimizer(self.parameters, offload=settings.offload_optimizer)
        fitting_tokens = 0 if settings.activation_checkpointing else self._tokens_that_fit()
        is_alone_on_cpu = self._device.type == "cpu" and not self._sharded
        if is_alone_on_cpu and self._adapter and takes_trees(network):
            fuse_for_training(network, fitting_tokens)
        else:
            checkpoint_layers(network, fitting_tokens)
        self._reference: dict[str, Tensor] = {}
        self._micro_batch_tokens = settings.micro_batch_tokens or default_micro_batch_tokens(
            network, self.optimizer.bytes_to_come()
        )

    def _tokens_that_fit(self) -> int:
        """Return the most tokens that need no checkpointing. Ranks that trade tokens must agree on it."""
        tokens = torch.tensor(
            most_tokens_without_checkpointing(self._network, self.optimizer.bytes_to_come())
        )
        if self._sharded:
            torch.distributed.all_reduce(tokens, torch.distributed.ReduceOp.MIN)
        return int(tokens)

    # Training.

    def step(
        self,
        examples: Sequence[Example],
        loss: Loss,
        *,
        tokens: int,
        learning_rate: float,
        temperature: float = 1,
    ) -> dict[str, float]:
        """Take one step in a single process, and return its metrics. The loss is divided by `tokens`."""
        metrics = self.backward(examples, loss, tokens=tokens, temperature=temperature)
        return metrics | self.update(learning_rate)

    def backward(
        self, examples: Sequence[Example], loss: Loss, *, tokens: int, temperature: float = 1
    ) -> dict[str, float]:
        """Compute a whole batch's gradient in a single process, and return its metrics."""
        (micro_batches,) = split_batch(examples, self._micro_batch_tokens, self.packing())
        metrics = self.accumulate(micro_batches, Objective(loss, tokens, temperature))
        return metrics | {"unpacked_tokens": sum(len(example.ids) for example in examples)}

    def accumulate(self, micro_batches: MicroBatches, objective: Objective) -> dict[str, float]:
        """Add up the gradients of this rank's micro-batches, and return the metrics of all ranks together."""
        statistics = []
        for examples in micro_batches:
            statistics.append(objective.backward(self._root, self._root.pack(examples)))
            self.optimizer.collect_gradients()
        return objective.metrics(statistics, sharded=self._sharded)

    def update(self, learning_rate: float) -> dict[str, float]:
        """Apply the accumulated gradient. If it is not finite, drop it and report `skipped` = 1."""
        norm = self.optimizer.step(learning_rate, self._settings.max_grad_norm)
        return {"grad_norm": norm, "skipped": 0 if math.isfinite(norm) else 1}

    def packing(self) -> Packing:
        """Return how several examples may share a micro-batch."""
        return packing_of(self._network)

    def micro_batch_tokens(self) -> int:
        """Return the most packed tokens in a micro-batch: the setting, or else what suits the free memory."""
        return self._micro_batch_tokens

    def reset_optimizer(self) -> None:
        """Start the optimizer afresh, as a new stage does."""
        self.optimizer.reset()

    @torch.no_grad()
    def logprobs(self, ids: Sequence[int], temperature: float = 1) -> list[float]:
        """Return the log-prob of each token after the first."""
        if len(ids) < 2:
            return []
        tokens = torch.tensor(ids, device=self._network.device)
        hidden = self._root(lambda: hidden_states(self._network, tokens[:-1]))  # [tokens - 1, hidden]
        head = Head(self._network, temperature)
        found = []
        rows = chunk_rows(self._network)
        for chunk, targets in zip(hidden.split(rows), tokens[1:].split(rows), strict=True):
            logprobs, _ = head(chunk, torch.arange(len(chunk), device=tokens.device), targets)
            found += logprobs.tolist()
        self._root.release()
        return found

    # The reference policy.

    def keep_reference(self) -> None:
        """Copy the trained parameters to main memory. With a LoRA, that is the adapter alone."""
        self._reference = {
            name: own_part(parameter).to("cpu", copy=True) for name, parameter in self.parameters.items()
        }

    def score_reference(self, micro_batches: MicroBatches, temperature: float) -> list[float]:
        """Return the log-probs of this rank's trained tokens, under the weights of `keep_reference`."""
        self._swap_reference()
        try:
            return score(self._root, micro_batches, temperature)
        finally:
            self._swap_reference()

    def _swap_reference(self) -> None:
        """Exchange the trained parameters with their kept copies, one at a time."""
        for name, parameter in self.parameters.items():
            present = own_part(parameter)
            kept, self._reference[name] = self._reference[name], present.to("cpu", copy=True)
            present.copy_(kept)

    # Working beside a server.

    def describe_weights(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """Return the name, dtype and shape of each tensor that `send_weights` gives. No data is moved."""

        def placeholder(parameter: Tensor) -> Tensor:
            return torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")

        return [
            (name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            for name, tensor in self._checkpoint_tensors(placeholder)
        ]

    def send_weights(self, send: Callable[[NamedTensors], None]) -> None:
        """Call `send` on the first rank with the trained tensors, which are gathered one at a time."""
        tensors = ((name, tensor.contiguous()) for name, tensor in self._checkpoint_tensors(full_tensor))
        self._use_on_first_rank(send, tensors)

    def _use_on_first_rank(self, use: Callable[[NamedTensors], None], tensors: NamedTensors) -> None:
        """Call `use` on the first rank. All ranks take part in gathering each tensor, even if that fails."""
        try:
            if self._is_first_rank:
                use(tensors)
        finally:
            for _ in tensors:
                pass

    def _checkpoint_tensors(self, gather: Callable[[Tensor], Tensor]) -> NamedTensors:
        """Yield what `gather` makes of each trained parameter, under the names that a checkpoint uses."""
        for name, parameter in self.parameters.items():
            if self._adapter:
                yield adapter_name(name), gather(parameter)
            else:
                yield from as_in_checkpoint(self._network, {name: gather(parameter)}).items()

    def set_resident(self, resident: bool) -> None:
        """Move the weights and the optimizer onto the GPU if `resident`, and otherwise off it.

        On a CPU this does nothing.
        """
        if self._device.type == "cuda":
            device = self._device if resident else torch.device("cpu")
            self._root.to(device)
            self.optimizer.move(device)
            torch.cuda.empty_cache()

    # Checkpoints.

    def export(self, folder: Path) -> None:
        """Write the adapter or the whole model, as peft or transformers would save it."""

        def write(tensors: NamedTensors) -> None:
            with writing_into(folder):
                if self._adapter:
                    self._adapter.write(
                        {adapter_name(name): tensor.cpu() for name, tensor in tensors}, folder
                    )
                else:
                    persistent = self._network.state_dict()
                    buffers = [pair for pair in self._network.named_buffers() if pair[0] in persistent]
                    write_model(self._network, chain(tensors, buffers), folder)

        gathered = ((name, full_tensor(parameter)) for name, parameter in self.parameters.items())
        self._use_on_first_rank(write, gathered)

    def save(self, folder: Path) -> None:
        """Write a checkpoint: the optimizer's state, the weights and the tokenizer."""
        # The first rank's own work comes last. If that fails, no other rank is left waiting for it.
        with writing_into(folder):
            self.optimizer.save(folder)
            self.export(folder)
            if self._is_first_rank:
                self.model.chat.save(folder)

    def load_weights(self, folder: Path) -> None:
        """Read the weights that `export` wrote. If any of them does not fit, none is changed."""
        try:
            if not self._read_own_parts(folder):
                self._read_whole_weights(folder)
        except (OSError, ValueError, SafetensorError) as error:
            raise load_error(str(folder), error) from error
        self.optimizer.copy_model_to_masters()

    def _read_own_parts(self, folder: Path) -> bool:
        """Read only this rank's part of whole weights, and tell whether their layout allowed that."""
        if self._adapter or not self.model.files:
            return False
        try:
            files = WeightFiles(folder, self._network)
        except UnknownLayout:
            return False
        for name, parameter in self.parameters.items():
            read_own_part(files, name, parameter)
        return True

    def _read_whole_weights(self, folder: Path) -> None:
        saved: dict[str, Any]
        if self._adapter:
            adapter = self._adapter.read(folder)
            saved = {name: adapter.get(adapter_name(name)) for name in self.parameters}
        else:
            saved = type(self._network).from_pretrained(folder, dtype=self._network.dtype).state_dict()
        for name, parameter in self.parameters.items():
            if saved.get(name) is None or saved[name].shape != parameter.shape:
                raise InputError(f"{folder}: has no {name} that fits; use its model and learner.lora_rank")
        for name, parameter in self.parameters.items():
            assign(parameter, saved[name])

    def load(self, folder: Path) -> None:
        """Read the weights and the optimizer's state from a checkpoint that `save` wrote."""
        self.load_weights(folder)
        self.optimizer.load(folder)


def _check_kernels(model: LocalModel) -> None:
    """Refuse to train Qwen3.5 on long episodes on a GPU without fla, which would take many times as long."""
    is_long = is_hybrid(model.network) and model.chat.context > MOST_CONTEXT_WITHOUT_KERNELS
    if is_long and model.network.device.type == "cuda" and kernels_error():
        raise InputError(
            f"model.context = {model.chat.context} needs flash-linear-attention's kernels for Qwen3.5 "
            f"on a GPU ({kernels_error()}); run pip install 'shellcamp[train,gpu]', "
            f"or set model.context = {MOST_CONTEXT_WITHOUT_KERNELS}"
        )
