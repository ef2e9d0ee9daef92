"""Which tasks are trained and evaluated on."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, PositiveFloat, PositiveInt

from shellcamp.core.settings.section import AnyCase, Section
from shellcamp.core.task import Kind

AuditStatus = Literal["sound", "needs_repair", "unproven", "blocked"]
Statuses = Annotated[
    tuple[Annotated[Literal[AuditStatus, "unaudited"], AnyCase], ...],
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
]


class CurriculumSettings(Section):
    train: PositiveInt = 40
    held_out: PositiveInt = 8
    split: Annotated[Literal["dev", "test"], AnyCase] = "test"
    kinds: tuple[Annotated[Kind, AnyCase], ...] = ()
    families: tuple[str, ...] = ()
    unseen: tuple[str, ...] = ()


class MixedSet(Section):
    path: str
    weight: PositiveFloat = 1


class TaskSettings(Section):
    train: str = ""
    mix: dict[str, MixedSet] = {}
    dev: str = ""
    held_out: str = ""
    audit: Statuses = ()
    limit: PositiveInt | None = None
    generate: CurriculumSettings | None = None
