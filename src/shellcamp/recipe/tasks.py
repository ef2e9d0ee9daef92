"""Which tasks are trained and evaluated on."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt

from shellcamp.core.openenv import Play, server_url
from shellcamp.recipe.agent import Names
from shellcamp.recipe.section import AnyCase, Count, Section

AuditStatus = Literal["sound", "needs_repair", "unproven", "blocked"]
Statuses = Annotated[
    tuple[Annotated[Literal[AuditStatus, "unaudited"], AnyCase], ...],
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
]


def _listed(value: Any) -> Any:
    """A number, or text such as "0, 2-4", is a list too."""
    if isinstance(value, str):
        spans = [re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", each) for each in value.replace(",", " ").split()]
        tiers = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else () for span in spans]
        if not all(tiers):
            raise ValueError("give tiers as numbers or ranges, such as 0,2-4")
        return [tier for some in tiers for tier in some]
    return [value] if isinstance(value, int) else value


Tiers = Annotated[
    tuple[Count, ...], BeforeValidator(_listed), AfterValidator(lambda tiers: tuple(sorted(set(tiers))))
]


class CurriculumSettings(Section):
    train: PositiveInt = 40
    held_out: Count = 8
    """Held-out tasks of each family. It defaults to 0 in a recipe that has `[eval.sets]`."""
    split: Annotated[Literal["dev", "test"], AnyCase] = "test"
    kinds: tuple[Annotated[Literal["terminal", "tools", "question"], AnyCase], ...] = ()
    families: tuple[str, ...] = ()
    unseen: tuple[str, ...] = ()


class MixedSet(Section):
    path: str
    weight: PositiveFloat = 1


def _as_text(value: Any) -> Any:
    return (
        ",".join(map(str, value)) if isinstance(value, list) else str(value) if type(value) is int else value
    )


ServerUrl = Annotated[str, AfterValidator(lambda url: url and server_url(url))]
SeedsOrSplit = Annotated[str, BeforeValidator(_as_text)]


class OpenEnvFamily(Section):
    url: ServerUrl = ""
    reset: dict[str, JsonValue] = {}
    expect: dict[str, str] = {}


class OpenEnvSettings(Play, Section):
    url: ServerUrl = ""
    train: SeedsOrSplit = ""
    dev: SeedsOrSplit = ""
    held_out: SeedsOrSplit = ""
    families: dict[str, OpenEnvFamily] = {}

    @property
    def has_servers(self) -> bool:
        return bool(self.url or self.families)


class TaskSettings(Section):
    train: str = ""
    mix: dict[str, MixedSet] = {}
    dev: str = ""
    held_out: str = ""
    held_out_share: Annotated[float, Field(ge=0, lt=1)] = 0
    """Of the families of `train`, which are then evaluated and never trained on."""
    tiers: Tiers = ()
    train_tiers: Tiers = ()
    """Narrows the training tasks alone, so that scores stay comparable."""
    audit: Statuses = ()
    select: Names = ()
    """Globs of task names. With any, only the tasks that match one are taken."""
    limit: PositiveInt | None = None
    """The most tasks to take from each set, spread over its families."""
    generate: CurriculumSettings | None = None
    openenv: OpenEnvSettings | None = None
