"""Find a benchmark's manifest by its `name@version`.

A manifest is a small TOML file that pins a git repository, a commit and the number of tasks. Some ship in
`manifests/`, and users may add their own. `checkouts.py` fetches what a manifest names.
"""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.files import read_toml
from shellcamp.core.validation import invalid_values

SHIPPED = Path(__file__).with_name("manifests")
FOLDERS_VARIABLE = "SHELLCAMP_BENCHMARKS"
"""The environment variable that lists the folders of the user's own manifests."""
NAME = re.compile(r"[a-z0-9][\w.-]*@[\w.-]+", re.I | re.A)
"""Matches a benchmark's `name@version`."""
_FIXES = {
    "url": "give the git repository's URL or folder",
    "revision": "give a full commit id, since a branch or a tag can move",
    "path": "give a folder inside the repository, such as 'tasks'",
    "tasks": "give the number of tasks, without quotes",
    "include": "give a list of the folders or files below `path` to fetch",
    "split": "give the name of a split of AgentBench or InterCode-ALFA, such as 'test'",
    "proxy": "give the reason why a score on these tasks is only a proxy",
    "raw": "give 'nl2bash', 'tldr' or 'agentbench', or drop the key if the repository holds tasks",
    "held_out": "give a list of the benchmarks that no imported task may resemble",
    "licence": "give the name of the data's licence",
    "credit": "give the names of the data's authors",
}
"""The keys that a manifest may have, each with the advice for a wrong value."""


class BenchmarkManifest(BaseModel):
    """Where a benchmark's tasks are fetched from, and how many there must be."""

    model_config = ConfigDict(frozen=True, strict=True, str_strip_whitespace=True)
    name: str
    manifest: Path
    """The file that this was read from."""
    url: Annotated[str, Field(pattern=r"^[^-\x00-\x1f][^\x00-\x1f]*$")]
    revision: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{40}|[0-9a-fA-F]{64})$")]
    path: Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$")] = "."
    """The folder of the tasks inside the repository."""
    tasks: Annotated[int, Field(gt=0)]
    """The number of tasks that the folder must hold."""
    include: list[Annotated[str, Field(pattern=r"^[^/\x00-\x1f][^\x00-\x1f]*$")]] = []
    """The parts of `path` to fetch. By default all of it is fetched."""
    split: str = ""
    """The split to take, for a benchmark that is converted."""
    proxy: str = ""
    """Why a score on these tasks only stands in for the score of the benchmark that they resemble.

    If this is set, reports label the score `proxy`, and give this text as the reason.
    """
    raw: Literal["", "nl2bash", "tldr", "agentbench"] = ""
    """The layout of a raw set, whose rows become tasks only once they are proved. `tasks` counts its rows."""
    held_out: list[str] = []
    """The benchmarks whose tasks no task that is imported from a raw set may resemble."""
    licence: str = ""
    credit: str = ""
    """Who made the data. Each task that is imported from a raw set carries this, and the licence."""

    @property
    def content(self) -> tuple[object, ...]:
        """The values that identify the benchmark. The URL is not among them, so a mirror may serve it."""
        optional = filter(None, (self.include, self.split, self.proxy, self.raw, self.held_out))
        return self.revision, self.path, self.tasks, *optional

    @property
    def is_data_file(self) -> bool:
        """Whether `url` is a TOML file and not a repository. `revision` is then that file's SHA-256."""
        return self.url.endswith(".toml") and os.path.isfile(self.url)

    @property
    def fetched_paths(self) -> list[str]:
        """The paths within the repository that the benchmark needs."""
        return [str(PurePosixPath(self.path, part)) for part in self.include] or [self.path]


def is_benchmark(source: str | Path) -> bool:
    """Tell whether `source` is a manifest's path, or a `name@version` that is no folder."""
    path = Path(source).expanduser()
    if path.is_file():
        return path.suffix.lower() == ".toml" and bool(NAME.fullmatch(path.stem))
    return bool(NAME.fullmatch(str(path))) and not path.exists()


def find_benchmark(source: str | Path) -> BenchmarkManifest:
    """Read the manifest that a `name@version` or a path names.

    A user's manifest that has the name of a shipped one may differ from it only in its `url`.
    """
    shipped = _manifests(SHIPPED)
    if (file := Path(source)).is_file():
        benchmark = _read(file)
    else:
        known = shipped | _own_manifests()
        name = str(source).lower()
        if name not in known:
            raise InputError(
                f"{source}: no such folder, and no manifest of that name ships or is in "
                f"${FOLDERS_VARIABLE}; {suggest(name, known)}"
            )
        benchmark = _read(known[name])
    if benchmark.name in shipped and benchmark.content != _read(shipped[benchmark.name]).content:
        raise InputError(
            f"{benchmark.manifest}: differs in more than its url from the {benchmark.name} that ships; "
            "give the file another name or version"
        )
    return benchmark


def terminal_bench_subset(name: str) -> list[str]:
    """Return the names of the tasks in a subset of Terminal-Bench's first format. `all` lists none."""
    manifests = {
        known.partition("@")[2]: file
        for known, file in _manifests(SHIPPED).items()
        if known.startswith("terminal-bench-1@")
    }
    if name.lower() not in manifests:
        raise InputError(f"Terminal-Bench has no subset {name!r}; {suggest(name, manifests)}")
    return _read(manifests[name.lower()]).include


def _own_manifests() -> dict[str, Path]:
    """Return the user's manifests by name. Of two with one name, that of the earlier folder wins."""
    manifests: dict[str, Path] = {}
    for folder in reversed(os.environ.get(FOLDERS_VARIABLE, "").split(os.pathsep)):
        if not folder:
            continue
        if not Path(folder).expanduser().is_dir():
            raise InputError(f"{FOLDERS_VARIABLE}: no folder {folder}; name the folder of your manifests")
        manifests |= _manifests(Path(folder).expanduser())
    return manifests


def _manifests(folder: Path) -> dict[str, Path]:
    files = (path for path in sorted(folder.iterdir()) if path.suffix.lower() == ".toml")
    return {path.stem.lower(): path for path in files if NAME.fullmatch(path.stem)}


def _read(file: Path) -> BenchmarkManifest:
    """Read and check a manifest. A `url` that is a relative folder starts from the manifest's own."""
    table = {key.lower(): value for key, value in read_toml(file).items()}
    if unknown := table.keys() - _FIXES.keys():
        key = min(unknown)
        raise InputError(f"{file}: unknown key {key!r}; {suggest(key, _FIXES)}")
    try:
        benchmark = BenchmarkManifest(name=file.stem.lower(), manifest=file, **table)
    except ValidationError as error:
        invalid = invalid_values(error)[0]
        fix = _FIXES[invalid.key.partition(".")[0]]
        message = f"{invalid.message()}; {fix}" if invalid.is_missing else invalid.message(fix)
        raise InputError(f"{file}: {message}") from error
    path = PurePosixPath(benchmark.path)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"{file}: path = {benchmark.path!r}; {_FIXES['path']}")
    for part in benchmark.include:
        if ".." in PurePosixPath(part).parts:
            raise InputError(f"{file}: include has {part!r}; {_FIXES['include']}")
    url = benchmark.url
    if not re.match(r"[^/]*:", url):  # For git, it is a URL only if a colon comes before the first slash.
        url = str(file.resolve().parent / os.path.expanduser(url))
    return benchmark.model_copy(
        update={"url": url, "path": str(path), "revision": benchmark.revision.lower()}
    )
