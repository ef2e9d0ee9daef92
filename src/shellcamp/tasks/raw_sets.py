"""Fetch and read raw sets: outside data whose rows become tasks only once they are proved in a sandbox.

A raw set is a manifest that has the key `raw`, or a user's file of pairs. A pair is a request in words and
the command that fulfils it. NL2Bash is a published set of pairs, and tldr a collection of manual pages that
consist of examples. AgentBench's training rows are questions, each with a set-up and an example command.
`factory/importing/` does the proving.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import cache_folder, read_inside, write_once
from shellcamp.core.row_files import NoHeader, Unreadable, cell_text, read_rows
from shellcamp.environments.question.rows import KEYS, column_key
from shellcamp.tasks import agentbench
from shellcamp.tasks.benchmarks import BenchmarkManifest, find_benchmark, is_benchmark
from shellcamp.tasks.git import check_out

_REQUEST_KEYS = ("request", "nl", "instruction", "description", "invocation", *KEYS["question"])
_COMMAND_KEYS = ("command", "cmd", "bash")
"""The names that each column of a file of pairs may have. Where a file has several, the first counts."""
_ROWS_SEARCHED_FOR_COLUMNS = 100
"""A JSON row may lack a key, so the first row alone does not show which columns a file has."""
_TLDR_EXAMPLE = re.compile(r"^- (?P<request>.+)\n\n`(?P<command>.+)`$", re.M)


@dataclass(frozen=True)
class Pair:
    """A request, and the command that fulfils it."""

    place: str
    """Where the pair stands in its source, for messages."""
    request: str
    command: str
    program: str = ""
    """The program that the request takes for granted, because it stands on that program's page.

    Only such a pair has placeholders, as in `{{count}}`.
    """


@dataclass(frozen=True)
class AgentBenchRow:
    """One of AgentBench's training rows."""

    place: str
    problem: agentbench.Problem

    @property
    def request(self) -> str:
        """The question that the agent is asked."""
        return self.problem.description


RawRow = Pair | AgentBenchRow


@dataclass(frozen=True)
class RawSet:
    """All rows of a raw set."""

    name: str
    """A short name, with which the names of its tasks begin."""
    rows: Sequence[RawRow | Unreadable]
    credit: dict[str, str] = field(default_factory=dict)
    """The `credit` and the `licence`, if the manifest gives them."""
    held_out: Sequence[str] = ()
    """The benchmarks whose tasks no imported task may resemble."""

    @property
    def readable(self) -> list[RawRow]:
        """The rows that could be read."""
        return [row for row in self.rows if not isinstance(row, Unreadable)]


def is_raw_set(source: str | Path) -> bool:
    """Tell whether a source of tasks is a raw set. Nothing is fetched.

    A file that has a column of answers is a file of questions, whatever other columns it has.
    """
    path = Path(source).expanduser()
    if is_benchmark(path):
        return bool(find_benchmark(path).raw)
    if path.is_file():
        with suppress(InputError, NoHeader):
            names: set[str] = set()
            for found in islice(read_rows(path, _has_pair_columns), _ROWS_SEARCHED_FOR_COLUMNS):
                if isinstance(found, tuple) and isinstance(found[1], dict):
                    names.update(found[1])
            return _has_pair_columns(names) and set(map(column_key, names)).isdisjoint(KEYS["answer"])
    return False


def read_raw_set(source: str | Path) -> RawSet:
    """Read the raw set that a `name@version`, a manifest or a file of pairs holds."""
    path = Path(source).expanduser()
    if is_benchmark(path):
        return _read_named(find_benchmark(path))
    if not path.is_file():
        raise InputError(f"{path}: no such file; give a file of pairs, or a name such as nl2bash@2020-12-23")
    raw_set = RawSet("pair", list(_own_pairs(path)))
    if not raw_set.readable:
        problems = [f"{row.place}: {row.problem}" for row in raw_set.rows if isinstance(row, Unreadable)]
        raise InputError(problems[0] if problems else f"{path}: has no rows; add a request and its command")
    return raw_set


def _read_named(manifest: BenchmarkManifest) -> RawSet:
    if not manifest.raw:
        raise InputError(f"{manifest.name}: holds tasks already, so it needs no import; use it as it is")
    key = hashlib.sha256(repr(manifest.content).encode()).hexdigest()[:12]
    folder = cache_folder() / "raw" / f"{manifest.name}-{key}"

    def fetch(draft: Path) -> None:
        if missing := check_out(manifest, draft / "files"):
            raise InputError(f"{missing[0]}: missing from this copy of {manifest.name}; fetch a whole one")

    if not folder.exists():
        write_once(folder, fetch)
    readers = {"nl2bash": _nl2bash_pairs, "tldr": _tldr_pairs, "agentbench": _agentbench_rows}
    data = folder / "files" / manifest.path
    if not data.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{manifest.manifest}: path = {manifest.path!r} is a link out of the repository")
    rows: list[RawRow | Unreadable] = list(readers[manifest.raw](data))
    if len(rows) != manifest.tasks:
        raise InputError(
            f"{manifest.manifest}: tasks = {manifest.tasks}, but {data} holds {len(rows)} rows; "
            "correct the count, the path or the revision"
        )
    given = {"credit": manifest.credit, "licence": manifest.licence}
    credit = {key: text for key, text in given.items() if text}
    return RawSet(manifest.name.partition("@")[0], rows, credit, manifest.held_out)


def _nl2bash_pairs(folder: Path) -> Iterator[RawRow]:
    """Read NL2Bash's two files, which have a request and its command on lines of the same number."""
    requests, commands = (read_inside(folder, name).rstrip("\n").split("\n") for name in ("all.nl", "all.cm"))
    if len(requests) != len(commands):
        raise InputError(f"{folder}: all.nl and all.cm differ in their number of lines; use another revision")
    for number, (request, command) in enumerate(zip(requests, commands, strict=True), 1):
        yield Pair(f"all.cm:{number}", request.strip(), command.strip())


def _tldr_pairs(folder: Path) -> Iterator[RawRow]:
    """Read the examples of tldr's pages. Each page is named after its program."""
    for file in sorted(folder.glob("*/*.md")):
        page = str(file.relative_to(folder))
        for number, example in enumerate(_TLDR_EXAMPLE.finditer(read_inside(folder, page)), 1):
            # Brackets mark the letter that an option stands for, as in "E[x]tract".
            request = re.sub(r"\[([A-Za-z]+)\]", r"\1", example["request"]).removesuffix(":")
            yield Pair(f"{page}, example {number}", request, example["command"], program=file.stem)


def _agentbench_rows(folder: Path) -> Iterator[RawRow]:
    for name, problem in agentbench.read_problems(folder, "train").items():
        yield AgentBenchRow(name, problem)


def _own_pairs(file: Path) -> Iterator[Pair | Unreadable]:
    """Read a user's table or JSON rows."""
    try:
        for found in read_rows(file, _has_pair_columns):
            if isinstance(found, Unreadable):
                yield found
                continue
            place, row = found
            cells = {column_key(name): cell for name, cell in row.items()} if isinstance(row, dict) else {}
            request, command = _first_text(cells, _REQUEST_KEYS), _first_text(cells, _COMMAND_KEYS)
            if request and command:
                yield Pair(place, request, command)
            else:
                yield Unreadable(place, "lacks a text in `request` or in `command`; fill in both")
    except NoHeader as error:
        raise InputError(
            f"{file}: starts with {str(error)!r}, and is neither JSON nor a table of pairs; "
            "name two columns `request` and `command`"
        ) from None


def _has_pair_columns(names: Iterable[str]) -> bool:
    keys = set(map(column_key, names))
    return not keys.isdisjoint(_REQUEST_KEYS) and not keys.isdisjoint(_COMMAND_KEYS)


def _first_text(cells: dict[str, object], keys: Sequence[str]) -> str:
    """Return the text in the first of these columns that the row has."""
    cell = next((cells[key] for key in keys if key in cells), None)
    return cell_text(cell) if isinstance(cell, str) else ""
