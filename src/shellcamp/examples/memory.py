"""The journal of the examples that ran, with a summary and a folder of logs beside it."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.files import cache_folder, write_atomic
from shellcamp.examples.finding import MARK, ExampleFile
from shellcamp.examples.records import ExamplePatch, ExampleRun
from shellcamp.store import journal
from shellcamp.store.documents import Corrupt

_HEADING = "<!-- `shellcamp examples` rewrites this file. -->"
_OTHER = "give --memory another file"


def default_memory(folder: Path) -> Path:
    """Neither in the folder nor in the working directory, which may be the same."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "shellcamp/examples" / f"{_slug(folder.name)}-{_hash(folder)}" / "memory.jsonl"


def _slug(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name, flags=re.A)[-60:]


def _hash(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


class ExampleMemory:
    def __init__(self, file: Path) -> None:
        self.file, self.summary, self.files = file, Path(f"{file}.summary.md"), Path(f"{file}.files")
        self.scratch = cache_folder() / "examples" / "work" / _hash(file)
        self.runs: list[ExampleRun] = []
        self._latest: dict[tuple[str, str], ExampleRun] = {}
        self._patches: dict[tuple[str, str], ExamplePatch] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """One command at a time. The lock goes with its process, however that ends."""
        self._refuse_others()
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            lock = self.file.open("ab")
        except OSError as error:
            raise InputError(f"{self.file}: cannot be written ({error.strerror}); {_OTHER}") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self.file}: another shellcamp is using it; wait, or {_OTHER}") from None
            self._read()
            self.files.mkdir(exist_ok=True)
            (self.files / MARK).touch()
            yield

    def _refuse_others(self) -> None:
        if os.path.exists(self.file) and not self.file.is_file():
            raise InputError(f"{self.file}: is not a file; name one, such as {self.file / 'memory.jsonl'}")
        if os.path.lexists(self.summary) and not (
            self.summary.is_file() and _HEADING.encode() in self.summary.read_bytes()[:200]
        ):
            raise InputError(
                f"{self.summary}: exists, and is not a summary of examples; move it, or {_OTHER}"
            )
        if os.path.lexists(self.files) and not (
            self.files.is_dir() and ((self.files / MARK).exists() or not os.listdir(self.files))
        ):
            raise InputError(f"{self.files}: exists, and holds no logs of examples; move it, or {_OTHER}")

    def _read(self) -> None:
        kinds: dict[str, type[ExampleRun | ExamplePatch]] = {"example": ExampleRun, "patch": ExamplePatch}
        try:
            for entry in journal.read(self.file):
                self._apply(kinds[entry["event"]].model_validate(entry))
        except (Corrupt, ValidationError, KeyError) as error:
            raise Corrupt(
                f"{self.file}: damaged, or not a memory of examples; restore it, or {_OTHER}"
            ) from error

    def _apply(self, entry: ExampleRun | ExamplePatch) -> None:
        key = entry.example, entry.digest
        if isinstance(entry, ExampleRun):
            self.runs.append(entry)
            self._latest[key] = entry
            self._patches.pop(key, None)
        else:
            self._patches[key] = entry

    def record(self, entry: ExampleRun | ExamplePatch) -> None:
        journal.append(self.file, "example" if isinstance(entry, ExampleRun) else "patch", entry.model_dump())
        self._apply(entry)

    def run_of(self, example: ExampleFile) -> ExampleRun | None:
        """The last one at its present content."""
        return self._latest.get((example.name, example.digest))

    def patch_of(self, example: ExampleFile) -> ExamplePatch | None:
        """The one that was proposed after that run."""
        return self._patches.get((example.name, example.digest))

    def failures(self, examples: Sequence[ExampleFile]) -> list[ExampleRun]:
        return [run for run in map(self.run_of, examples) if run and not run.ok]

    def new_log(self, example: ExampleFile) -> Path:
        """Logs outlive a memory that was deleted, so the next number may be taken."""
        number = len(self.runs) + 1
        while (log := self.files / f"{number:04}-{_slug(example.name)}.log").exists():
            number += 1
        return log

    def write_summary(self, examples: Sequence[ExampleFile]) -> None:
        def link(name: str | None) -> str:
            return f"[{_text(name)}]({quote(os.fsencode(self.files.name))}/{quote(name)})" if name else ""

        failures = [(_text(r.example), _text(r.reason), link(r.log)) for r in self.failures(examples)]
        patches = [
            (_text(p.example), _text(p.summary), _text(f"{p.outcome} {p.reason}"), link(p.diff), link(p.log))
            for p in map(self.patch_of, examples)
            if p
        ]
        runs = [
            (_text(r.at), _text(r.example), r.outcome, f"{r.seconds:.1f}", link(r.log)) for r in self.runs
        ]
        lines = [_HEADING, "# Examples"]
        lines += _table("Failures to follow up", ("Example", "Why", "Log"), failures)
        lines += _table("Patches to review", ("Example", "Change", "In the sandbox", "Diff", "Log"), patches)
        lines += _table("Runs, newest first", ("When", "Example", "Outcome", "Seconds", "Log"), runs[::-1])
        write_atomic(self.summary, "\n".join(lines) + "\n", durable=False)


def _text(text: str) -> str:
    """No markup, and no escape codes."""
    shown = "".join(each if each.isprintable() else " " for each in text).strip()
    return re.sub(r"[\\`*\[\]<>|&!~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", shown)


def _table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    table = [f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows)]
    return ["", f"## {title}", "", *(table if rows else ["None."])]
