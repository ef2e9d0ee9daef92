"""What all of a recipe's tables have in common, and the marks that their fields carry.

A mark is an annotation that tells other packages how to treat a setting. Here the first field is refused
unless a LoRA is trained, and the second may change when a run resumes:

    lora_alpha: Annotated[PositiveFloat, _WITH_LORA] = 32
    steps: Annotated[PositiveInt, MAY_CHANGE] = 30

A mark on a table holds for all keys in it. The docstring below a field is its description, from which
scripts/recipe_reference.py writes the reference. `keys.py` finds the marks of a dotted key.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=0)]
Weight = Annotated[float, Field(ge=0)]
# A choice may come in any letter case. The name of one's own code, with its colon, stays as it is.
AnyCase = BeforeValidator(lambda v: v.strip().lower() if isinstance(v, str) and ":" not in v else v)
Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]
"""A list of strings, for which a single string may stand."""


class Section(BaseModel):
    """A table of settings. It cannot be changed, and it refuses unknown keys."""

    # Pydantic's `use_attribute_docstrings` stays off, since it would parse the source at every start.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Milestone(Enum):
    """A point in a run at which it first stores some kind of result.

    Once the output folder has that result, the settings that it depends on may no longer change.
    """

    FIRST_RESULT = "the folder has a result"
    TRAINING_ROLLOUT = "a training task is used"
    TRAINED_WEIGHTS = "the weights are trained"
    STAGE_AFTER_SFT = "a stage after SFT begins"
    DISTILL_CHECKPOINT = "distillation has trained"
    RL_ROLLOUT = "RL begins"


@dataclass(frozen=True)
class MayChange:
    """Marks a key that may change when a run resumes. A key without it is frozen by the first result."""

    until: Milestone | None = None
    """The milestone after which the key may no longer change. With None, it may always change."""
    proviso: str = ""
    """A condition on the change, such as "if the tasks stay the same".

    It is only text for the reference in the docs. Other code enforces it.
    """


MAY_CHANGE = MayChange()
SAME_TASKS = MayChange(proviso="if the tasks stay the same")
"""Marks a key that says where tasks come from. The tasks are compared by content, so they may move."""


@dataclass(frozen=True)
class OnlyWith:
    """Marks a key that has an effect only if a condition holds. A recipe that sets it in vain is refused."""

    need: str
    """What the recipe must have, in words that follow "It needs"."""
    is_met: Callable[[Any], object]
    """Takes the whole recipe, and tells whether it has that."""
    checked: Literal["always", "for_run", "in_overrides"] = "always"
    """When the key is refused.

    Use `for_run` if something other than `run` reads the key anyway. Use `in_overrides` if a file may hold
    the key ready for an option that only some commands are given, such as `--base-url`.
    """


@dataclass(frozen=True)
class OverrideOf:
    """Marks a table whose keys are those of one of the recipe's own tables, and override them."""

    table: str
    """The name of the table that is overridden, such as "agent"."""
    by_kind: bool = False
    """Whether there are several such tables by name, as there is one for each kind of task."""


class Flag(Enum):
    """The marks that take no arguments."""

    CODE = auto()
    """The value may name the user's own code as `module:attribute`. An edit to that code is a change."""
    FILES = auto()
    """The value lists files, each of which is stored with a digest of its content."""
    PATH = auto()
    """The value may be a path of this machine, which a model card must not show."""
    URL = auto()
    """The value is a URL, which is stored without its user name and password."""
    SECRET = auto()
    """The value may hold credentials, so it is never shown, and only a digest of it is stored."""
    EVALUATED = auto()
    """The key can decide the score of an evaluation, so an evaluation's folder stores it."""
    FOR_LOSSES = auto()
    """The key is read only by the losses that have a parameter of its name."""
    MAY_VARY = auto()
    """A campaign may try other values of the key.

    Such a key changes neither the model's size nor the checks that a campaign's trials must pass.
    """
    SHAPES_TRAINING = auto()
    """The key affects what is learnt, although it may change on resuming.

    So a campaign counts two trials that differ in it as different trials.
    """
    CHOOSES_FOR_RUN = auto()
    """The key chooses tasks only for `run`, so a command that takes TASKS refuses it in `--set`."""
