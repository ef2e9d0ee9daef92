"""Read the operations, frames and vocabulary of `data/`. The class `Operation` explains their keys."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict

from shellcamp.factory.curriculum.composed.wordings import Wording, read_wordings

DATA = Path(__file__).with_name("data")

SingleValue = Literal["number", "value", "name", "path", "first"]
Match = Literal[
    "", "lines", "exact", "words", "items", "rows", "counts", "paths", "ranking", "contains", SingleValue
]
"""How an answer is compared with the right one, which judge.sh defines. It is empty if there is no answer."""
SINGLE_VALUES = get_args(SingleValue)


class Operation(BaseModel):
    """One thing to do in a shell, or one part of a composed command. Its texts may hold slots."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    topic: str
    """The name of the data file that holds the operation."""
    run: str | tuple[str, ...]
    """The solution. A list has one command for each turn."""
    say: str
    """The wordings, one to a line."""
    weight: int = 1
    """How often the operation is drawn, beside others of its sort."""
    sort: Literal["", "story", "look", "recover", "steps", "job"] = ""
    """The sort of task, if it takes more than one command or is a story, whose wordings get no frame."""

    # What the task starts with, besides the files that its slots make.
    pick: dict[str, str | tuple[str, ...]] = {}
    """Slots of its own: a range such as "2..9", or choices. A choice may be "WORDS => SHELL"."""
    given: str = ""
    """Slots and features that the task needs, although no text names them, such as "tree.empty"."""
    files: dict[str, str] = {}
    """Further files, by path."""
    setup: str = ""
    """Commands that run once the files are there."""
    needs: tuple[str, ...] = ()
    """Programs that are needed, although no command starts with them."""

    # How it is graded.
    prints: Match = ""
    also: tuple[str, ...] = ()
    """Commands whose output is a right answer too."""
    live: bool = False
    """Whether the answer depends on the machine, so that the verifier has to work it out by running `run`."""
    expect: str = ""
    """A command that the verifier runs for the right answer, in place of `run`."""
    accept: str = ""
    """A condition on `$answer` that replaces the comparison, for an answer that changes by the moment."""
    check: str = ""
    """A command that must print what it prints after the solution. It sees what files do not show."""
    loose: tuple[str, ...] = ()
    """Files whose content is left to `check`."""
    mode_mask: int = 0o7777
    """The permission bits that must be as the solution leaves them."""

    # How it combines with others.
    confirm: str = ""
    """A command that shows that the operation has worked."""
    chains: bool = False
    """Whether the operation can be a step of a longer job."""
    leaves: str = ""
    """The file or folder that the next step of a job may work on, as in "file new" or "dest newdir"."""
    takes: tuple[str, ...] = ()
    """The types of stream that a stage of a pipeline can read."""
    gives: str = ""
    """The type of stream that a source or a stage writes. A stage without it keeps the type."""
    traits: tuple[str, ...] = ()
    """What a part of a search or a pipeline is about. Two parts that share a trait are never combined."""

    @cached_property
    def wordings(self) -> tuple[Wording, ...]:
        """The wordings of all splits."""
        return read_wordings(self.say)

    @property
    def turns(self) -> tuple[str, ...]:
        """The solution's command for each turn."""
        return tuple(turn.strip() for turn in ([self.run] if isinstance(self.run, str) else self.run))

    @property
    def task_sort(self) -> str:
        """The sort of the task that the operation makes on its own."""
        if self.sort:
            return self.sort
        if not self.prints:
            return "change"
        return "question" if self.prints in SINGLE_VALUES else "print"

    @property
    def is_live(self) -> bool:
        """Whether the right answer is only known when the task is graded."""
        return bool(self.live or self.expect or self.accept)


@dataclass(frozen=True)
class Catalogue:
    """All that tasks are composed from."""

    operations: tuple[Operation, ...]
    """The operations that make a task on their own."""
    selectors: tuple[Operation, ...]
    """The tests by which a search finds files."""
    actions: tuple[Operation, ...]
    """What a search does with the files."""
    sources: tuple[Operation, ...]
    """The commands that start a pipeline."""
    stages: tuple[Operation, ...]
    """The commands that follow in a pipeline."""
    frames: Mapping[str, list[str]]
    """The texts that go around a wording, by their use."""
    synonyms: Mapping[str, list[str]]

    @property
    def parts(self) -> tuple[Operation, ...]:
        """The operations that are only used in compositions."""
        return (*self.selectors, *self.actions, *self.sources, *self.stages)


def _read(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text(encoding="utf-8"))


def _operations(tables: Mapping[str, Any], topic: str) -> tuple[Operation, ...]:
    return tuple(Operation(name=name, topic=topic, **table) for name, table in tables.items())


@cache
def catalogue() -> Catalogue:
    """Read the data files, once."""
    operations: list[Operation] = []
    for file in sorted(DATA.glob("operations/*.toml")):
        operations += _operations(_read(file), file.stem)
    searches, pipelines = _read(DATA / "searches.toml"), _read(DATA / "pipelines.toml")
    phrases = _read(DATA / "frames.toml")
    return Catalogue(
        operations=tuple(operations),
        selectors=_operations(searches["selectors"], "search"),
        actions=_operations(searches["actions"], "search"),
        sources=_operations(pipelines["sources"], "pipeline"),
        stages=_operations(pipelines["stages"], "pipeline"),
        frames={use: text.strip().splitlines() for use, text in phrases["frames"].items()},
        synonyms={word: text.split("|") for word, text in phrases["synonyms"].items()},
    )


@cache
def vocabulary() -> dict[str, list[str]]:
    """Return the lists of words from which names and contents are made. A `+` in a word is a space."""
    lists = _read(DATA / "vocabulary.toml")
    return {name: [word.replace("+", " ") for word in text.split()] for name, text in lists.items()}
