"""AdamW on fp32 weights, and its checkpoints, which load at any number of ranks."""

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
from shellcamp.train.sharding import whole

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """A bf16 weight has an fp32 master. It has 8 bits of precision, so a step of 1e-6 would be lost."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._narrow = {name: each for name, each in parameters.items() if each.dtype != torch.float32}
        copies = {name: nn.Parameter(each.detach().float()) for name, each in self._narrow.items()}
        self._copies = nn.ParameterList(copies.values())
        self.masters = {**parameters, **copies}
        self.reset()

    def reset(self) -> None:
        self._adam = torch.optim.AdamW(self.masters.values(), weight_decay=0, fused=True)

    def collect(self) -> None:
        """After each micro-batch, so that gradients add up in fp32."""
        for name, parameter in self._narrow.items():
            master, grad, parameter.grad = self.masters[name], parameter.grad, None
            if grad is not None:
                master.grad = grad.float() if master.grad is None else master.grad.add_(grad)

    def step(self, learning_rate: float, max_norm: float) -> float:
        """Returns the gradient's norm. If that is not finite, nothing has changed."""
        norm = float(whole(nn.utils.clip_grad_norm_(self.masters.values(), max_norm)))
        if math.isfinite(norm):
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
            self._publish()
        self._adam.zero_grad()
        return norm

    @torch.no_grad()
    def _publish(self) -> None:
        for name, parameter in self._narrow.items():
            parameter.copy_(self.masters[name])

    @torch.no_grad()
    def adopt(self) -> None:
        """The model's weights were replaced."""
        for name, parameter in self._narrow.items():
            self.masters[name].copy_(parameter)

    def move(self, device: torch.device) -> None:
        self._copies.to(device)
        for state in self._adam.state.values():
            state.update({key: value.to(device) for key, value in state.items()})

    def _state(self) -> dict[str, Tensor]:
        state = {f"master.{name}": self.masters[name].detach() for name in self._narrow}
        for name, master in self.masters.items():
            own = self._adam.state[master]
            if not own:
                own.update({key: torch.zeros_like(master) for key in _MOMENTS})
                own["step"] = torch.zeros((), device=master.device)
            state |= {f"{key}.{name}": own[key] for key in _MOMENTS}
        return state | {"steps": torch.stack(self._steps())}

    def _steps(self) -> list[Tensor]:
        return [self._adam.state[master]["step"] for master in self.masters.values()]

    def save(self, folder: Path) -> None:
        """Each rank writes its own part."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That there is one process.
            state_dict_saver.save({"adam": self._state()}, storage_writer=_Writer(folder / "optimizer"))

    def load(self, folder: Path) -> None:
        reader = FileSystemReader(folder / "optimizer")
        try:
            saved = reader.read_metadata().state_dict_metadata
            # A run in float32 has no masters, and its weights are exact.
            state = {
                key: each
                for key, each in self._state().items()
                if f"adam.{key}" in saved or "master." not in key
            }
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                state_dict_loader.load({"adam": state}, storage_reader=reader)
        except (Exception, CheckpointException) as error:
            reason = _causes(error)[-1]
            raise ShellcampError(f"{folder}: the optimizer's state cannot be read ({reason})") from None
        for step, value in zip(self._steps(), state["steps"], strict=True):
            step.copy_(value)
        self._publish()


class _Writer(FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        with writing(Path(self.path)):  # An error's causes would be lost on its way to the other ranks.
            return super().write_data(plan, planner)


def _causes(error: Any) -> list[str]:
    if isinstance(error, CheckpointException):
        return [cause for failure, _ in error.failures.values() for cause in _causes(failure)]
    return [str(error), *(_causes(error.__context__) if error.__context__ else ())]


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Each library has an exception of its own for a full disk, and one is not even an `Exception`."""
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
