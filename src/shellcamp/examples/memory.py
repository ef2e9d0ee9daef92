"""The memory of `shellcamp examples`: a journal of runs and patches, with a summary and the logs beside it.

An example is a script or a recipe, and a patch is a model's proposed change to one. An entry is keyed by the
example's name and the hash of its content. So an edited example counts as not yet run.
"""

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
_OTHER_FILE = "give --memory another file"
_MARKUP = re.compile(r"[\\`*\[\]<>|&!~$]|(?<![^\W_])_|_(?![^\W_])")
"""A character that Markdown may take for markup. An underscore between two letters or digits is safe."""


def default_memory(folder: Path) -> Path:
    """Return the memory file for a folder. It lies in the user's state folder, so that it litters nothing."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "shellcamp/examples" / f"{_slug(folder.name)}-{_hash(folder)}" / "memory.jsonl"


def _slug(name: str) -> str:
    """Make a short, plain file name from the end of any name."""
    return re.sub(r"[^\w.-]+", "-", name, flags=re.A)[-60:]


def _hash(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


class ExampleMemory:
    """One journal file, with its summary and logs. Its entries are read when `opened()` is entered."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.summary = Path(f"{file}.summary.md")
        self.files = Path(f"{file}.files")
        """The folder of the logs, the diffs and the recipes' runs."""
        self.scratch = cache_folder() / "examples" / "work" / _hash(file)
        """The folder in which the copy of an example runs."""
        self.runs: list[ExampleRun] = []
        self._latest: dict[tuple[str, str], ExampleRun] = {}
        self._patches: dict[tuple[str, str], ExamplePatch] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the memory against other commands, and read it. A killed process leaves no lock behind."""
        self._refuse_foreign_files()
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            lock = self.file.open("ab")
        except OSError as error:
            raise InputError(f"{self.file}: cannot be written ({error.strerror}); {_OTHER_FILE}") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"{self.file}: another shellcamp is using it; wait, or {_OTHER_FILE}"
                ) from None
            self._read()
            self.files.mkdir(exist_ok=True)
            (self.files / MARK).touch()
            yield

    def _refuse_foreign_files(self) -> None:
        """Refuse to go on if something that is not ours lies where the memory would write."""
        if os.path.exists(self.file) and not self.file.is_file():
            raise InputError(f"{self.file}: is not a file; name one, such as {self.file / 'memory.jsonl'}")
        if os.path.lexists(self.summary) and not _is_summary(self.summary):
            raise InputError(
                f"{self.summary}: exists, and is not a summary of examples; move it, or {_OTHER_FILE}"
            )
        if os.path.lexists(self.files) and not _is_folder_for_logs(self.files):
            raise InputError(
                f"{self.files}: exists, and holds no logs of examples; move it, or {_OTHER_FILE}"
            )

    def _read(self) -> None:
        kinds: dict[str, type[ExampleRun | ExamplePatch]] = {"example": ExampleRun, "patch": ExamplePatch}
        try:
            for entry in journal.read(self.file):
                self._apply(kinds[entry["event"]].model_validate(entry))
        except (Corrupt, ValidationError, KeyError) as error:
            raise Corrupt(
                f"{self.file}: damaged, or not a memory of examples; restore it, or {_OTHER_FILE}"
            ) from error

    def _apply(self, entry: ExampleRun | ExamplePatch) -> None:
        """Take in one entry. A new run of an example makes the patch for its earlier run obsolete."""
        key = entry.example, entry.digest
        if isinstance(entry, ExampleRun):
            self.runs.append(entry)
            self._latest[key] = entry
            self._patches.pop(key, None)
        else:
            self._patches[key] = entry

    def record(self, entry: ExampleRun | ExamplePatch) -> None:
        """Append a run or a patch to the journal."""
        journal.append(self.file, "example" if isinstance(entry, ExampleRun) else "patch", entry.model_dump())
        self._apply(entry)

    def run_of(self, example: ExampleFile) -> ExampleRun | None:
        """Return an example's last run with its present content, if it has had one."""
        return self._latest.get((example.name, example.digest))

    def patch_of(self, example: ExampleFile) -> ExamplePatch | None:
        """Return the patch that was proposed after an example's last run, if there is one."""
        return self._patches.get((example.name, example.digest))

    def failures(self, examples: Sequence[ExampleFile]) -> list[ExampleRun]:
        """Return the last run of each of these examples, where that run failed."""
        return [run for run in map(self.run_of, examples) if run and not run.ok]

    def new_log(self, example: ExampleFile) -> Path:
        """Return a path for a new log. A number is skipped if a log from a deleted journal still has it."""
        number = len(self.runs) + 1
        while True:
            log = self.files / f"{number:04}-{_slug(example.name)}.log"
            if not log.exists():
                return log
            number += 1

    def write_summary(self, examples: Sequence[ExampleFile]) -> None:
        """Write the summary anew, with these examples' open failures and patches, and all the runs."""
        failures = [
            (_escape(run.example), _escape(run.reason), self._link(run.log))
            for run in self.failures(examples)
        ]
        patches = []
        for example in examples:
            if patch := self.patch_of(example):
                texts = (patch.example, patch.summary, f"{patch.outcome} {patch.reason}")
                patches.append((*map(_escape, texts), self._link(patch.diff), self._link(patch.log)))
        runs = [
            (_escape(run.at), _escape(run.example), run.outcome, f"{run.seconds:.1f}", self._link(run.log))
            for run in reversed(self.runs)
        ]
        lines = [_HEADING, "# Examples"]
        lines += _table("Failures to follow up", ("Example", "Why", "Log"), failures)
        lines += _table("Patches to review", ("Example", "Change", "In the sandbox", "Diff", "Log"), patches)
        lines += _table("Runs, newest first", ("When", "Example", "Outcome", "Seconds", "Log"), runs)
        write_atomic(self.summary, "\n".join(lines) + "\n", durable=False)

    def _link(self, name: str | None) -> str:
        """Return a Markdown link from the summary to a log or a diff, or "" if there is none."""
        if not name:
            return ""
        return f"[{_escape(name)}]({quote(os.fsencode(self.files.name))}/{quote(name)})"


def _is_summary(path: Path) -> bool:
    return path.is_file() and _HEADING.encode() in path.read_bytes()[:200]


def _is_folder_for_logs(path: Path) -> bool:
    return path.is_dir() and ((path / MARK).exists() or not os.listdir(path))


def _escape(text: str) -> str:
    """Make a text safe for a cell of a Markdown table: no markup, no line breaks and no escape codes."""
    printable = "".join(character if character.isprintable() else " " for character in text).strip()
    return _MARKUP.sub(r"\\\g<0>", printable)


def _table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a section of the summary."""
    heading = ["", f"## {title}", ""]
    if not rows:
        return [*heading, "None."]
    rule = ["---" for _ in headers]
    return heading + [f"| {' | '.join(row)} |" for row in (headers, rule, *rows)]
