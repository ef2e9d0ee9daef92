"""What all of a recipe's tables have in common, and the marks by which a field says what it means.

A field is declared once, with everything that other packages need to know about it:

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
    """A kind of result that a folder has stored. From then on, the settings behind it are fixed."""

    FIRST_RESULT = "the folder has a result"
    TRAINING_ROLLOUT = "a training task is used"
    TRAINED_WEIGHTS = "the weights are trained"
    STAGE_AFTER_SFT = "the next stage begins"
    DISTILL_CHECKPOINT = "distillation has trained"
    RL_ROLLOUT = "RL begins"


@dataclass(frozen=True)
class MayChange:
    """Marks a key that may change when a folder resumes. Without this mark, the first result fixes a key."""

    until: Milestone | None = None
    """The milestone that fixes the key. With None, it may always change."""
    proviso: str = ""
    """What is guarded in the key's place, in words for the reference."""


MAY_CHANGE = MayChange()
SAME_TASKS = MayChange(proviso="if the tasks stay the same")
"""Marks a key that says where tasks come from. The tasks are compared by content, so they may move."""


@dataclass(frozen=True)
class OnlyWith:
    """Marks a key that has no effect unless other keys are set in a certain way. It is then refused."""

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
    by_kind: bool = False
    """Whether there is one such table for each kind of task."""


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
    """A campaign's trials may vary the key, since it changes neither the model's size nor the gates."""
    SHAPES_TRAINING = auto()
    """The key may change on resuming, and another value still makes another trial of a campaign."""
    CHOOSES_FOR_RUN = auto()
    """The key chooses tasks only for `run`, so a command that takes TASKS refuses it in `--set`."""
