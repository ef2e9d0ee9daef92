"""FSDP2 and activation checkpointing. All but `shard` also work in a single process."""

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


class Root(nn.Module):
    """FSDP gathers the embeddings and the head when this is called, and keeps them until `release`."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()

    def release(self) -> None:
        """A backward pass does this by itself."""
        if isinstance(self, FSDPModule):
            self.reshard()


def _layers(network: Any) -> list[Any]:
    return [each for each in network.modules() if type(each).__name__ in (network._no_split_modules or ())]


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, **options)


def checkpoint_layers(network: Any) -> None:
    """transformers' own switch works only in training mode, which would also turn on dropout."""
    for layer in _layers(network):
        layer.forward = partial(_recomputed, layer.forward)


def shard(root: Root, device: torch.device) -> None:
    """Moves the model to `device` a layer at a time, and keeps this rank's part."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    modules: list[Any] = [*_layers(root.network), root]
    for module in modules:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not root)
        # The loss is divided by the whole batch's tokens already, so the ranks' gradients just add up.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call it."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def assign(parameter: Tensor, value: Tensor) -> None:
    if isinstance(parameter, DTensor):
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    parameter.copy_(value)
