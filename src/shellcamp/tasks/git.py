"""Run git, and check out the files of a benchmark's commit without their history.

A `benchmark` argument is its manifest, which names the repository, the commit and the folders to fetch.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from shellcamp.core.addresses import without_credentials
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.tasks.benchmarks import BenchmarkManifest

# The user's settings must not change the files, and nothing fetched may run.
_OPTIONS = ("core.autocrlf=false", "core.eol=lf", "core.attributesFile=/dev/null", "core.hooksPath=/dev/null")
# A git hook has these variables set, and they would point every command at the user's own repository.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_ALTERNATES = ".git/objects/info/alternates"
_LFS_POINTER = b"version https://git-lfs"
_SHA256_DIGITS = 64


def check_out(benchmark: BenchmarkManifest, folder: Path) -> list[str]:
    """Fill the new `folder` with the files that the benchmark needs, without their history.

    Return the paths whose content the repository lacks, as copies that leave out large files do.
    """
    if not shutil.which("git"):
        raise ShellcampError(f"fetching {benchmark.name} needs git; install it")
    folder.mkdir()
    options = ["--object-format=sha256"] if len(benchmark.revision) == _SHA256_DIGITS else []
    _git(folder, "init", "--quiet", *options)
    _git(folder, "remote", "add", "--", "origin", benchmark.url)
    _bring_commit(benchmark, folder)
    names = _paths(
        folder, "ls-tree", "-rz", "--name-only", benchmark.revision, "--", *benchmark.fetched_paths
    )
    if benchmark.fetched_paths != ["."]:
        _git(folder, "sparse-checkout", "set", "--no-cone", *map(_pattern, benchmark.fetched_paths))
    failure = None
    try:
        _git(folder, "checkout", "--quiet", "--detach", benchmark.revision)
    except ShellcampError as error:  # git still writes every file that it has.
        failure = error
    missing = [name for name in names if not os.path.lexists(folder / name)]
    if failure and not (missing and _borrows_objects(folder)):
        raise failure
    _refuse_lfs_pointers(benchmark, folder)
    shutil.rmtree(folder / ".git")
    return missing


def _refuse_lfs_pointers(benchmark: BenchmarkManifest, folder: Path) -> None:
    """Raise an error if a file of Git LFS came as its pointer, and not with its content."""
    for name in _paths(folder, "ls-files", "-z", ":(attr:filter=lfs)"):
        file = folder / name
        if file.is_file() and not file.is_symlink():
            with file.open("rb") as content:
                if content.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise ShellcampError(f"{benchmark.name}: {name} is in Git LFS; run `git lfs install`")


def _pattern(path: str) -> str:
    """Write a path as a pattern of a sparse checkout that matches nothing else."""
    return "/" + re.sub(r"([*?[\\ ])", r"\\\1", path)


def _borrows_objects(folder: Path) -> bool:
    """Tell whether the repository reads its objects from another one on this machine."""
    return (folder / _ALTERNATES).exists()


def _bring_commit(benchmark: BenchmarkManifest, folder: Path) -> None:
    """Make the revision readable in `folder`. A server sends the content of files only as it is needed."""
    source = Path(_git(folder, "ls-remote", "--get-url", "origin").strip().removeprefix("file://"))
    try:
        if source.is_absolute() and source.is_dir():
            # git refuses to send from a repository that lacks files, so its objects are read in place.
            objects = _git(source, "rev-parse", "--path-format=absolute", "--git-path", "objects")
            (folder / _ALTERNATES).write_text(objects)
            _git(folder, "cat-file", "-e", f"{benchmark.revision}^{{commit}}")
        else:
            _git(folder, "fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", benchmark.revision)
    except ShellcampError:
        _fetch_all(benchmark, folder)  # Not every server gives out a commit by its id.


def _fetch_all(benchmark: BenchmarkManifest, folder: Path) -> None:
    """Fetch the whole history, and check that the revision is in it."""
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


def _paths(folder: Path, *arguments: str) -> list[str]:
    """Run a git command that has `-z`, and return the paths that it lists."""
    return [path for path in _git(folder, *arguments).split("\0") if path]


def _git(folder: Path, *arguments: str) -> str:
    return os.fsdecode(run_git(folder, *arguments))


def run_git(folder: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    """Run git in `folder` without hooks or prompts, and return its output. A failure is raised."""
    env = {name: value for name, value in os.environ.items() if name not in _LOCATIONS}
    env = {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh"} | env | {"GIT_TERMINAL_PROMPT": "0"}
    command = ["git"]
    for option in _OPTIONS:
        command += ["-c", option]
    command += arguments
    done = subprocess.run(command, cwd=folder, env=env, input=stdin, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise ShellcampError(f"git {arguments[0]}: {said}")
    return done.stdout
