"""The losses, and how `rl.loss` finds one. Nothing here imports torch, so a dry run can check a loss.

Each module of this package is one RL loss, under the module's name. To add one, write a module with a
function `loss`, such as that of `grpo.py`. The user's own `module:attribute` is a function of the same form.

- It takes three tensors with one entry for each token: the learner's log-probs, the sampler's log-probs,
  and the advantages. It returns each token's loss, and whether that token's gradient was masked.
- Each further parameter that is named like a key of `[rl]` gets that key's value.
- If its module sets `NORMALISE_ADVANTAGES = True`, the advantages are divided by their group's standard
  deviation.
- If its module sets `COUNT_ZERO_ADVANTAGES = False`, the summed loss is divided by the number of tokens whose
  advantage is not 0, and not by that of all sampled tokens.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.plugins import load_object
from shellcamp.recipe import LearnerSettings, RlSettings

if TYPE_CHECKING:
    from torch import Tensor

Loss = Callable[["Tensor", "Tensor", "Tensor"], tuple["Tensor", "Tensor"]]
"""A function of the learner's log-probs, the sampler's log-probs and the weights. It returns each token's
loss, and whether that token's gradient was masked. All five tensors are [tokens]."""


def cross_entropy(logprobs: "Tensor", sampled: "Tensor", weights: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Return the loss of supervised training, which masks no token.

    `sampled`, the sampler's log-probs, is unused. It is there because every `Loss` takes it.
    """
    return -weights * logprobs, weights.new_zeros(weights.shape).bool()


def nothing(logprobs: "Tensor", sampled: "Tensor", weights: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Return a loss of zero, for a pass that only measures the learner's log-probs."""
    return cross_entropy(logprobs, sampled, weights.new_zeros(weights.shape))


@dataclass(frozen=True)
class RlLoss:
    """The loss that `rl.loss` names, with its settings. It holds only the name, so it pickles to any rank."""

    name: str
    options: Mapping[str, Any]
    """The values of the keys of `[rl]` that the function reads."""
    normalises_advantages: bool
    counts_zero_advantages: bool
    """Whether tokens with an advantage of 0 count among those by which the summed loss is divided."""

    def __call__(
        self, logprobs: "Tensor", sampled: "Tensor", advantages: "Tensor"
    ) -> tuple["Tensor", "Tensor"]:
        function = _function(self.name)
        try:
            values, masked = function(logprobs, sampled, advantages, **self.options)
            if values.shape != logprobs.shape or masked.shape != logprobs.shape:
                raise ValueError("it must return two tensors, each with one entry for each token")
        except Exception as error:
            if not is_own_loss(self.name):
                raise
            raise InputError(f"rl.loss = {self.name!r} failed: {error!r}; see docs/extending.md") from error
        return values, masked


def loss_names() -> list[str]:
    """Return the names of the built-in losses."""
    return [module.name for module in pkgutil.iter_modules(__path__)]


def require_known_loss(name: str) -> None:
    """Refuse a name that is neither built in nor of the form `module:attribute`. No code is loaded."""
    if not is_own_loss(name) and name not in loss_names():
        raise InputError(
            f"rl.loss = {name!r} is not built in or module:attribute; {suggest(name, loss_names())}"
        )


def load_loss(settings: RlSettings) -> RlLoss:
    """Load the loss that the settings name, and check that it can be called with them."""
    function = _function(settings.loss)
    # For a key that is not set, the function's own default holds.
    options = settings.model_dump(include=_keys_of(function), exclude_none=True)
    try:
        inspect.signature(function).bind("logprobs", "sampled", "advantages", **options)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"rl.loss = {settings.loss!r}: must be a function of (logprobs, sampled, advantages) and of keys "
            f"of [rl] that have a value; {error}"
        ) from error
    module = sys.modules[_reference(settings.loss).partition(":")[0]]
    return RlLoss(
        settings.loss,
        options,
        normalises_advantages=bool(getattr(module, "NORMALISE_ADVANTAGES", False)),
        counts_zero_advantages=bool(getattr(module, "COUNT_ZERO_ADVANTAGES", True)),
    )


def check_loss(settings: RlSettings, learner: LearnerSettings) -> None:
    """Refuse a loss that would fail at the first step, as far as that can be told before it."""
    if settings.loss.startswith("__main__:") and learner.has_ranks:
        raise InputError(
            f"rl.loss = {settings.loss!r}: the learner's ranks cannot import your script; move the loss "
            "into a module"
        )
    with _unless_torch_is_missing():
        load_loss(settings)


def loss_reads(name: str, key: str) -> bool:
    """Tell whether a loss reads this key of `[rl]`. If it needs torch and that is missing, assume so."""
    with _unless_torch_is_missing():
        return key in _keys_of(_function(name))
    return True


def is_own_loss(name: str) -> bool:
    """Tell whether the name is the user's `module:attribute`."""
    return ":" in name


def _reference(name: str) -> str:
    return name if is_own_loss(name) else f"{__name__}.{name}:loss"


def _function(name: str) -> Any:
    require_known_loss(name)
    function = load_object("rl.loss", _reference(name))
    if not callable(function):
        raise InputError(f"rl.loss = {name!r}: is not a function; see docs/extending.md")
    return function


def _keys_of(function: Any) -> set[str]:
    """Return the keys of `[rl]` that the function has parameters for, after its three tensors."""
    try:
        parameters = list(inspect.signature(function).parameters)
    except ValueError:  # Some functions that are written in C have no signature.
        return set()
    return set(parameters[3:]) & RlSettings.model_fields.keys()


@contextmanager
def _unless_torch_is_missing() -> Iterator[None]:
    """Skip the rest of the block if a loss imports torch, and this is a dry run on a machine without it."""
    try:
        yield
    except InputError as error:
        cause = error.__cause__
        if not (isinstance(cause, ModuleNotFoundError) and (cause.name or "").partition(".")[0] == "torch"):
            raise
