"""Get the files of one commit."""

import os
import shutil
import subprocess
from pathlib import Path

from shellcamp.core.addresses import without_credentials
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.tasks.benchmarks import Benchmark

# The user's settings must not change the files, and nothing fetched may run.
_OPTIONS = ("core.autocrlf=false", "core.eol=lf", "core.attributesFile=/dev/null", "core.hooksPath=/dev/null")
# Set inside a git hook, where they would point every command at the user's own repository.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_LFS_POINTER = b"version https://git-lfs"


def check_out(benchmark: Benchmark, folder: Path) -> None:
    """Fill the new `folder` with the revision's files, without their history."""
    if not shutil.which("git"):
        raise ShellcampError(f"fetching {benchmark.name} needs git; install it")
    folder.mkdir()
    revision = benchmark.revision
    _git(folder, "init", "--quiet", *["--object-format=sha256"] * (len(revision) == 64))
    _git(folder, "remote", "add", "--", "origin", benchmark.url)
    try:
        _git(folder, "fetch", "--quiet", "--depth=1", "origin", revision)
    except ShellcampError:
        _fetch_all(benchmark, folder)  # Not every server gives out a commit by its id.
    _git(folder, "checkout", "--quiet", "--detach", revision)
    for name in filter(None, _git(folder, "ls-files", "-z", ":(attr:filter=lfs)").split("\0")):
        file = folder / name
        if file.is_relative_to(folder / benchmark.path) and file.is_file() and not file.is_symlink():
            with file.open("rb") as content:
                if content.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise ShellcampError(f"{benchmark.name}: {name} is in Git LFS; run `git lfs install`")
    shutil.rmtree(folder / ".git")


def _fetch_all(benchmark: Benchmark, folder: Path) -> None:
    try:
        _git(folder, "fetch", "--quiet", "--tags", "origin")
    except ShellcampError as error:
        # A folder that is no repository is bad input. A server may just be out of reach.
        kind = InputError if benchmark.url.startswith(("/", "file:")) else ShellcampError
        message = (
            f"{benchmark.manifest}: cannot fetch url = {benchmark.url!r} ({error}); check it, or bring a "
            f"clone at {benchmark.revision[:9]} and give its {benchmark.path!r} in place of {benchmark.name}"
        )
        raise kind(without_credentials(message)) from None
    try:
        _git(folder, "cat-file", "-e", f"{benchmark.revision}^{{commit}}")
    except ShellcampError as error:
        raise InputError(
            f"{benchmark.manifest}: revision = {benchmark.revision!r} is not in the repository; "
            "give a commit that it has"
        ) from error


def _git(folder: Path, *arguments: str) -> str:
    return os.fsdecode(run_git(folder, *arguments))


def run_git(folder: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    env = {name: value for name, value in os.environ.items() if name not in _LOCATIONS}
    env = {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh"} | env | {"GIT_TERMINAL_PROMPT": "0"}
    command = ["git", *(word for option in _OPTIONS for word in ("-c", option)), *arguments]
    done = subprocess.run(command, cwd=folder, env=env, input=stdin, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise ShellcampError(f"git {arguments[0]}: {said}")
    return done.stdout
