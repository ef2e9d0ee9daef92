"""Shard a network over the ranks with FSDP2, and checkpoint its activations.

Everything but `shard` also works in a single process, so the learner has one code path for both.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint


class FsdpRoot(nn.Module):
    """The outermost FSDP module, through which all work on the network goes.

    The learner calls the network's body and its head apart, and never the network's own `forward`. So this
    module's `forward` runs any function. FSDP gathers the embeddings and the head when it is called, and
    keeps them until `release` or a backward pass.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Any]) -> Any:
        """Call `work` with the embeddings and the head gathered."""
        return work()

    def release(self) -> None:
        """Shard the embeddings and the head again, after work that has no backward pass."""
        if isinstance(self, FSDPModule):
            self.reshard()


def shard(root: FsdpRoot, device: torch.device) -> None:
    """Move the model to `device` a layer at a time, and keep only this rank's part of each."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    modules: list[Any] = [*_decoder_layers(root.network), root]
    for module in modules:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not root)
        # The loss is divided by the whole batch's tokens already, so the ranks' gradients just add up.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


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


def checkpoint_layers(network: Any, from_tokens: int) -> None:
    """Make each layer keep only its input, and compute its activations again in the backward pass.

    That holds for micro-batches of at least `from_tokens`. The switch that transformers has for this works
    only in training mode, which would also turn on dropout.
    """
    for layer in _decoder_layers(network):
        layer.forward = partial(_checkpointed, layer.forward, from_tokens)


def _checkpointed(
    forward: Callable[..., Any], from_tokens: int, hidden_states: Tensor, *arguments: Any, **options: Any
) -> Any:
    if hidden_states.shape[-2] < from_tokens or not torch.is_grad_enabled():
        return forward(hidden_states, *arguments, **options)
    return checkpoint(forward, hidden_states, *arguments, use_reentrant=False, **options)


def _decoder_layers(network: Any) -> list[Any]:
    layer_classes = network._no_split_modules or ()
    return [module for module in network.modules() if type(module).__name__ in layer_classes]
