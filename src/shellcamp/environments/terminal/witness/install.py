"""Pack the witness for a verifier, and make the task's scripts and Python load it.

The witness is our code in `inside/`, which runs beside a task's tests and writes a journal of what they do.
Bash loads it through BASH_ENV, and Python through PYTHONPATH.
"""

import functools
import io
import os
import re
import tarfile
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO

from shellcamp.sandbox import archives
from shellcamp.sandbox.base import JOURNAL, WITNESS

_INSIDE = Path(__file__).with_name("inside")
_MAX_TEXT_BYTES = 1 << 20
_MAX_WATCHED = 200
_WATCHED = re.compile(
    r"(?:^|/)(?:(?:test|run.test|conftest|check)[^/]*\.(?:sh|py)|(?:expected|golden)[^/]*)$"
)
"""Matches the files of the tests that nothing should change while the verifier runs."""
_SCRIPT_EDITS = (
    # A script that sets PYTHONPATH would drop the witness from it.
    (re.compile(rb"(?<![\w$])PYTHONPATH=(?=[^\s;])(?!\"\"|'')"), f"PYTHONPATH={WITNESS}:".encode()),
    # So would a script that empties it, unsets it, or runs Python through `env -i`.
    (re.compile(rb"(?<![\w$])PYTHONPATH=(?:\"\"|'')?(?=[\s;])"), f"PYTHONPATH={WITNESS}".encode()),
    (
        re.compile(rb"(?m)^[ \t]*unset [\w ]*\bPYTHONPATH\b[\w ]*"),
        rb"\g<0>; export PYTHONPATH=" + WITNESS.encode(),
    ),
    (
        re.compile(rb"\benv(?: -u \w+)* (?:-i|-u PYTHONPATH)(?: -u \w+)* (?=[^-].*\b(?:python|pytest))"),
        rb"\g<0>" + f"PYTHONPATH={WITNESS} ".encode(),
    ),
    # An isolated Python ignores PYTHONPATH.
    (
        re.compile(
            rb"\bpython[\d.]*(?: -[Bsu]+)* -[Bsu]*[IE][BEIsu]*(?: -[BEIsu]+)* (?=/tests/|-m (?:py|unit)test)"
        ),
        rb"\g<0>" + f"{WITNESS}/sitecustomize.py ".encode(),
    ),
    # Only bash reads BASH_ENV.
    (
        re.compile(rb"\A#! ?(?:/usr)?/bin/(?:env )?(?:da)?sh\b.*\n"),
        rb"\g<0>" + f". {WITNESS}/shell; ".encode(),
    ),
)
"""Patterns in a test script that would keep the witness from loading, each with its replacement."""


class TestFiles:
    """The files of the tests for one step (instruction) of a task, as the host has them."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.paths: dict[str, Path] = {}
        """Each regular file, by its path below /tests."""
        for folder in folders:
            for parent, _, names in os.walk(folder):
                files = (Path(parent, name) for name in names)
                self.paths |= {str(file.relative_to(folder)): file for file in files if not file.is_symlink()}

    def content(self, name: str) -> bytes:
        """Return a file's bytes. They are empty for a file that is too large to be a script."""
        path = self.paths[name]
        if path.is_file() and path.stat().st_size <= _MAX_TEXT_BYTES:
            return path.read_bytes()
        return b""

    @cached_property
    def scripts(self) -> dict[str, bytes]:
        """The shell scripts that run the tests. Any others may be data, which tests compare with a copy."""
        shells = {
            name: archives.normalize_script(self.content(name)) for name in self.paths if name.endswith(".sh")
        }
        return {
            name: script
            for name, script in shells.items()
            if name in ("test.sh", "run-tests.sh") or re.search(rb"/logs/verifier|pytest", script)
        }

    @cached_property
    def texts(self) -> dict[str, str]:
        """The text of each file, without the lines that are comments."""
        texts = {name: self.content(name).decode(errors="replace") for name in self.paths}
        return {name: re.sub(r"(?m)^[ \t]*#.*\n?", "", text) for name, text in texts.items()}


@functools.cache
def _inside_files() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in _INSIDE.iterdir() if file.is_file()}


def pack_witness(tests: TestFiles) -> IO[bytes]:
    """Return a tar archive of the witness, with its journal and the list of the files that it watches."""
    watched = [name for name in tests.paths if _WATCHED.search(name)][:_MAX_WATCHED]
    listing = os.fsencode("".join(f"/tests/{name}\n" for name in watched))
    files = {name: (data, 0o644) for name, data in _inside_files().items()}
    files["watched"] = listing, 0o644
    # A journal that lacks this first record was removed or replaced.
    files[os.path.basename(JOURNAL)] = b"laid\0", 0o666
    # The witness reports a watched file as changed if it is newer than the list, so the list must be no older
    # than any of them.
    newest = max([time.time() - 1, *(tests.paths[name].stat().st_mtime for name in watched)])
    return archives.pack_files(files, int(newest))


def adapt_scripts(archive: IO[bytes], tests: TestFiles) -> None:
    """Add to a tar archive of the tests a changed copy of each script that would not load the witness."""
    for name, original in tests.scripts.items():
        script = original
        for pattern, replacement in _SCRIPT_EDITS:
            script = pattern.sub(replacement, script)
        if script == original:
            continue
        with tarfile.TarFile(fileobj=archive, mode="a", format=tarfile.GNU_FORMAT) as tar:
            if name in tar.getnames():  # .harborignore may have left it out.
                member = tarfile.TarInfo(name)
                member.size, member.mode = len(script), 0o755
                tar.addfile(member, io.BytesIO(script))
        archive.seek(0)


def witness_variables(env: Mapping[str, str], tests: TestFiles) -> dict[str, str]:
    """Return the variables that make bash and Python load the witness. `env` is what the verifier has."""
    variables = {"BASH_ENV": f"{WITNESS}/shell"}
    if env.get("BASH_ENV"):
        variables["SHELLCAMP_BASH_ENV"] = env["BASH_ENV"]
    if env.get("PYTHONPATH"):
        variables["PYTHONPATH"] = f"{WITNESS}:{env['PYTHONPATH']}"
    # A script that extends an empty PYTHONPATH puts the working directory on it, and may count on that.
    elif not any(re.search(rb"PYTHONPATH=\S*\$\{?PYTHONPATH", script) for script in tests.scripts.values()):
        variables["PYTHONPATH"] = WITNESS
    return variables
