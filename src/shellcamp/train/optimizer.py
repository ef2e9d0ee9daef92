"""AdamW without weight decay, on fp32 weights, and its checkpoints, which load at any number of ranks.

A bf16 weight has 8 bits of precision, so a step of 1e-6 would be rounded away. Each such weight therefore has
an fp32 *master*, which gathers the gradients and takes the step, and is then rounded into the model. An fp32
weight is its own master.
"""

import errno
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from shellcamp.core.errors import ShellcampError
from shellcamp.train.sharding import full_tensor, own_part

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """AdamW on the masters of these parameters, which may be sharded.

    With `offload`, Adam's two moments stay in main memory, and visit the GPU one parameter at a time.
    """

    def __init__(self, parameters: Mapping[str, Tensor], *, offload: bool = False) -> None:
        self._offload = offload
        self._low_precision = {
            name: parameter for name, parameter in parameters.items() if parameter.dtype != torch.float32
        }
        copies = {
            name: nn.Parameter(parameter.detach().float()) for name, parameter in self._low_precision.items()
        }
        self._copies = nn.ParameterList(copies.values())  # As a module, they can change devices in place.
        self.masters = {**parameters, **copies}
        self.reset()

    def reset(self) -> None:
        """Forget the moments and the count of steps. The masters stay as they are."""
        self._adam = torch.optim.AdamW(self.masters.values(), weight_decay=0, fused=True)

    def bytes_to_come(self) -> int:
        """Return what this rank's gradients and moments will take on the masters' device."""
        copies = 1 if self._offload else 1 + len(_MOMENTS)
        return copies * sum(own_part(master).nbytes for master in self.masters.values())

    def collect_gradients(self) -> None:
        """Move the gradients to the masters. Call this after each micro-batch, so they add up in fp32."""
        for name, parameter in self._low_precision.items():
            grad = parameter.grad
            if grad is None:
                continue
            parameter.grad = None
            master = self.masters[name]
            if master.grad is None:
                master.grad = grad.float()
            else:
                master.grad.add_(grad)

    def step(self, learning_rate: float, max_norm: float) -> float:
        """Clip the gradient, take a step, and return the norm. If that is not finite, no step is taken."""
        norm = float(full_tensor(nn.utils.clip_grad_norm_(self.masters.values(), max_norm)))
        if math.isfinite(norm):
            self._adam.param_groups[0]["lr"] = learning_rate
            if self._offload:
                self._step_one_at_a_time()
            else:
                self._adam.step()
            self._copy_masters_to_model()
        self._adam.zero_grad()
        return norm

    def _step_one_at_a_time(self) -> None:
        """Step each parameter alone. AdamW skips one without a gradient, so only one has it at a time."""
        grads = {master: master.grad for master in self.masters.values() if master.grad is not None}
        self._adam.zero_grad()
        for master, grad in grads.items():
            master.grad = grad
            self._move_moments(master, master.device)
            self._adam.step()
            self._move_moments(master, torch.device("cpu"))
            master.grad = None

    def _move_moments(self, master: Tensor, device: torch.device) -> None:
        state = self._adam.state[master]
        state.update({key: state[key].to(device) for key in _MOMENTS if key in state})

    @torch.no_grad()
    def _copy_masters_to_model(self) -> None:
        for name, parameter in self._low_precision.items():
            parameter.copy_(self.masters[name])

    @torch.no_grad()
    def copy_model_to_masters(self) -> None:
        """Take up the model's weights, after something other than a step has replaced them."""
        for name, parameter in self._low_precision.items():
            self.masters[name].copy_(parameter)

    def move(self, device: torch.device) -> None:
        """Move the masters and the moments to a device. The model's own weights are left to the caller."""
        self._copies.to(device)
        for state in self._adam.state.values():
            moving = [key for key in state if not (self._offload and key in _MOMENTS)]
            state.update({key: state[key].to(device) for key in moving})

    def save(self, folder: Path) -> None:
        """Write the state into a checkpoint's folder. Each rank writes its own part."""
        # PyTorch would warn if there is only one process.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            writer = _CheckpointWriter(folder / "optimizer")
            state_dict_saver.save({"adam": self._state()}, storage_writer=writer)

    def load(self, folder: Path) -> None:
        """Read the state that `save` wrote, and round the masters into the model."""
        reader = FileSystemReader(folder / "optimizer")
        try:
            saved = reader.read_metadata().state_dict_metadata
            # A checkpoint of a run in float32 has no masters, and its weights are exact.
            state = {
                key: tensor
                for key, tensor in self._state().items()
                if f"adam.{key}" in saved or "master." not in key
            }
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                state_dict_loader.load({"adam": state}, storage_reader=reader)
        except (Exception, CheckpointException) as error:
            reason = _causes(error)[-1]
            raise ShellcampError(f"{folder}: the optimizer's state cannot be read ({reason})") from None
        for count, saved_count in zip(self._step_counts(), state["steps"], strict=True):
            count.copy_(saved_count)
        self._copy_masters_to_model()

    def _state(self) -> dict[str, Tensor]:
        """Return a checkpoint's tensors by name. All but `steps` are the live ones, so loading fills them."""
        state = {f"master.{name}": self.masters[name].detach() for name in self._low_precision}
        for name, master in self.masters.items():
            adam_state = self._adam.state[master]
            if not adam_state:  # AdamW makes its state only at the first step.
                adam_state.update({key: torch.zeros_like(master) for key in _MOMENTS})
                adam_state["step"] = torch.zeros((), device=master.device)
                if self._offload:
                    self._move_moments(master, torch.device("cpu"))
            state |= {f"{key}.{name}": adam_state[key] for key in _MOMENTS}
        return state | {"steps": torch.stack(self._step_counts())}

    def _step_counts(self) -> list[Tensor]:
        return [self._adam.state[master]["step"] for master in self.masters.values()]


@contextmanager
def writing_into(folder: Path) -> Iterator[None]:
    """Make a folder, and turn any library's failure to write there into an OSError or a ShellcampError.

    Each library has an exception of its own for a full disk, and one of them is not even an `Exception`.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except (Exception, CheckpointException) as error:
        causes = _causes(error)
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if any(os.strerror(code) in cause for cause in causes):
                raise OSError(code, os.strerror(code), str(folder)) from None
        if isinstance(error, OSError):
            raise
        raise ShellcampError(f"{folder} cannot be written ({causes[0]}); is the disk full?") from error


class _CheckpointWriter(FileSystemWriter):
    """Recognises a full disk on the rank that meets it. An error's causes never reach the other ranks."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        with writing_into(Path(self.path)):
            return super().write_data(plan, planner)


def _causes(error: Any) -> list[str]:
    """Return the messages of an error and of all that led to it, on every rank, with the outermost first."""
    if isinstance(error, CheckpointException):
        messages = []
        for failure, _ in error.failures.values():
            messages += _causes(failure)
        return messages
    if error.__context__:
        return [str(error), *_causes(error.__context__)]
    return [str(error)]
