"""Shard a network over the ranks with FSDP2, and checkpoint its activations.

Everything but `shard` also works in a single process, so the learner has one code path for both.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from shellcamp.core.errors import InputError
from shellcamp.core.records import Example
from shellcamp.engine.loading import is_hybrid, packing_of
from shellcamp.engine.sequence_parallel import SequenceGroup
from shellcamp.engine.shards import WeightFiles
from shellcamp.train.packing import PackedBatch, pack

_OVERHEAD_LAYERS = 2
"""What checkpointed layers still keep, and what a backward pass needs, in the activations of whole layers."""


class FsdpRoot(nn.Module):
    """The outermost FSDP module, through which all work on the network goes.

    The learner calls the network's body and its head apart, and never the network's own `forward`. So this
    module's `forward` runs any function. FSDP gathers the embeddings and the head when it is called, and
    keeps them until `release` or a backward pass.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.sequence_group = SequenceGroup()
        """The ranks that share each micro-batch with this one."""

    def pack(self, examples: Sequence[Example]) -> PackedBatch:
        """Pack a micro-batch in the way that suits the network and the ranks that share it."""
        return pack(examples, packing_of(self.network), self.sequence_group.size)

    def forward(self, work: Callable[[], Any]) -> Any:
        """Call `work` with the embeddings and the head gathered."""
        return work()

    def release(self) -> None:
        """Shard the embeddings and the head again, after work that has no backward pass."""
        if isinstance(self, FSDPModule):
            self.reshard()


def check_sequence_parallel(network: Any, size: int) -> None:
    """Refuse a model whose heads cannot be divided among `size` ranks."""
    if size == 1:
        return
    config = network.config
    if packing_of(network) == "alone":
        raise InputError(
            f"learner.sequence_parallel = {size} is not supported for this {config.model_type} model; "
            "set it to 1"
        )
    heads = config.num_attention_heads
    if is_hybrid(network):
        heads = math.gcd(heads, config.linear_num_key_heads)
    if heads % size:
        raise InputError(
            f"learner.sequence_parallel = {size} does not divide the model's heads; "
            f"choose a divisor of {heads}"
        )


def shard(root: FsdpRoot, device: torch.device, sequence_parallel: int, files: WeightFiles | None) -> None:
    """Keep this rank's part of each weight, on `device`. Weights on the meta device come from `files`."""
    network = root.network
    tensors = [*network.named_parameters(), *network.named_buffers()]
    present = {name: tensor.detach() for name, tensor in tensors if not tensor.is_meta} if files else {}
    if sequence_parallel > 1:
        root.sequence_group = SequenceGroup.join(sequence_parallel, device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    modules: list[Any] = [*_decoder_layers(root.network), root]
    for module in modules:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not root)
        # The loss is divided by the whole batch's tokens already, so the ranks' gradients just add up.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    if files:
        root.to_empty(device=device)  # This also empties the adapter and the buffers.
        for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
            if name in present:
                assign(tensor, present[name])
            else:
                read_own_part(files, name.replace(".base_layer.", "."), tensor)


def read_own_part(files: WeightFiles, name: str, parameter: Tensor) -> None:
    """Fill this rank's part of a sharded parameter. FSDP cuts the first axis as `torch.chunk` does."""
    rows = math.ceil(len(parameter) / dist.get_world_size())
    files.fill(name, own_part(parameter), rows * dist.get_rank())


def full_tensor(tensor: Tensor) -> Tensor:
    """Return a tensor detached and unsharded. If it is sharded, every rank must make this call."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def assign(parameter: Tensor, value: Tensor) -> None:
    """Copy an unsharded `value` into a parameter. If that is sharded, this rank takes only its own part."""
    if isinstance(parameter, DTensor):
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    parameter.copy_(value)


@torch.no_grad()
def own_part(parameter: Tensor) -> Tensor:
    """Return this rank's part of a parameter, which is all of an unsharded one. It shares its memory."""
    return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach()


def checkpoint_layers(network: Any, fitting_tokens: int) -> None:
    """Make layers keep only their input, and compute their activations again in the backward pass.

    All layers' activations fit for `fitting_tokens`. The more tokens there are beyond that, the fewer of the
    last layers keep theirs. The switch that transformers has for this works only in training mode, which
    would also turn on dropout.
    """
    layers = _decoder_layers(network)
    all_layers = len(layers) + _OVERHEAD_LAYERS
    for index, layer in enumerate(layers):
        from_tokens = fitting_tokens * all_layers // (all_layers - index)
        if is_hybrid(network):
            layer.checkpoint_from = from_tokens  # `engine/hybrid.py` knows which parts to compute again.
        else:
            layer.forward = partial(_checkpointed, layer.forward, from_tokens)


def _checkpointed(
    forward: Callable[..., Any], from_tokens: int, hidden_states: Tensor, *arguments: Any, **options: Any
) -> Any:
    if hidden_states.shape[-2] < from_tokens or not torch.is_grad_enabled():
        return forward(hidden_states, *arguments, **options)
    return checkpoint(forward, hidden_states, *arguments, use_reentrant=False, **options)


def _decoder_layers(network: Any) -> list[Any]:
    layer_classes = network._no_split_modules or ()
    # FSDP gives a sharded module a subclass of its own.
    return [
        module
        for module in network.modules()
        if any(each.__name__ in layer_classes for each in type(module).__mro__)
    ]
