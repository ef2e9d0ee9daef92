"""The published training runs that a recipe can reproduce, and how a recipe differs from one.

Each run is a TOML file in `shipped/published/`. A recipe names it in its key `follows`. A departure is one
difference from the published run, as a line of text for the user.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from shellcamp.core.errors import suggest
from shellcamp.core.files import read_toml
from shellcamp.core.task import Record
from shellcamp.recipe.section import AnyCase

_FOLDER = Path(__file__).with_name("shipped") / "published"


class ConditionalDeparture(Record):
    """A departure that applies only if the recipe sets `key` to `value`."""

    key: str
    value: Any
    departure: str


class PublishedRun(Record):
    """The content of one file. A departure reads `what was published: what happens here`."""

    extends: str = ""
    """Another published run, whose departures and settings hold for this one too."""
    departures: tuple[str, ...] = ()
    """What shellcamp does differently, whatever the recipe says."""
    conditional_departures: tuple[ConditionalDeparture, ...] = ()
    settings: dict[str, Any]
    """The published value for each dotted key of a recipe."""


def _check_name(name: str) -> str:
    known = [file.stem for file in _FOLDER.glob("*.toml")]
    if name and name not in known:
        raise ValueError(f"no published run has this name; {suggest(name, known)}")
    return name


PublishedName = Annotated[str, AnyCase, AfterValidator(_check_name)]


def departures(name: str, settings: Mapping[str, Any]) -> list[str]:
    """List where a recipe, given as its settings by dotted key, departs from a published run."""
    run = PublishedRun.model_validate(read_toml(_FOLDER / f"{name}.toml"))
    found = list(run.departures)
    if run.extends:
        found += departures(run.extends, settings)
    for key, published in run.settings.items():
        if settings.get(key) not in (published, None):
            found.append(f"{key} = {published}: this recipe has {settings[key]}")
    for conditional in run.conditional_departures:
        if settings.get(conditional.key) == conditional.value:
            found.append(conditional.departure)
    return found
