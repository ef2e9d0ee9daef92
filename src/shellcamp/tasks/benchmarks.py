"""Benchmarks by name: the manifests that say where their tasks are."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.files import read_toml
from shellcamp.core.validation import invalid_values

SHIPPED = Path(__file__).with_name("manifests")
FOLDERS_VARIABLE = "SHELLCAMP_BENCHMARKS"
NAME = re.compile(r"[a-z0-9][\w.-]*@[\w.-]+", re.I | re.A)
_FIXES = {
    "url": "give the git repository's URL or folder",
    "revision": "give a full commit id, since a branch or a tag can move",
    "path": "give a folder inside the repository, such as 'tasks'",
    "tasks": "give the number of tasks, without quotes",
    "include": "give a list of the folders or files below `path` to fetch",
    "split": "give the name of a split of AgentBench or InterCode-ALFA, such as 'test'",
    "proxy": "give the reason why a score on these tasks is only a proxy",
}


class BenchmarkManifest(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, str_strip_whitespace=True)
    name: str
    manifest: Path
    url: Annotated[str, Field(pattern=r"^[^-\x00-\x1f][^\x00-\x1f]*$")]
    revision: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{40}|[0-9a-fA-F]{64})$")]
    path: Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$")] = "."
    tasks: Annotated[int, Field(gt=0)]

    include: list[Annotated[str, Field(pattern=r"^[^/\x00-\x1f][^\x00-\x1f]*$")]] = []
    """If given, only these parts of `path` are fetched."""
    split: str = ""
    """For a benchmark that is converted: which of its splits this is."""
    proxy: str = ""
    """Why a score on these tasks only stands in for the score of the benchmark that they resemble."""

    @property
    def content(self) -> tuple[object, ...]:
        """What makes it this benchmark. The URL is not part of that, so a mirror may serve it."""
        return self.revision, self.path, self.tasks, *filter(None, (self.include, self.split, self.proxy))

    @property
    def fetched_paths(self) -> list[str]:
        """The paths within the repository that the benchmark needs."""
        return [str(PurePosixPath(self.path, part)) for part in self.include] or [self.path]


def is_benchmark(source: str | Path) -> bool:
    """A manifest's path, or a `name@version` that is no folder."""
    path = Path(source).expanduser()
    if path.is_file():
        return path.suffix.lower() == ".toml" and bool(NAME.fullmatch(path.stem))
    return bool(NAME.fullmatch(str(path))) and not path.exists()


def find_benchmark(source: str | Path) -> BenchmarkManifest:
    """By its `name@version`, or by the path of its manifest."""
    shipped = _manifests(SHIPPED)
    if (file := Path(source)).is_file():
        benchmark = _read(file)
    else:
        known = dict(shipped)
        for folder in filter(None, reversed(os.environ.get(FOLDERS_VARIABLE, "").split(os.pathsep))):
            if not Path(folder).expanduser().is_dir():
                raise InputError(f"{FOLDERS_VARIABLE}: no folder {folder}; name the folder of your manifests")
            known |= _manifests(Path(folder).expanduser())
        if (name := str(source).lower()) not in known:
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
    """Give the names of the tasks in a subset of Terminal-Bench's first format. `all` gives none."""
    manifests = {
        known.partition("@")[2]: file
        for known, file in _manifests(SHIPPED).items()
        if known.startswith("terminal-bench-1@")
    }
    if name.lower() not in manifests:
        raise InputError(f"Terminal-Bench has no subset {name!r}; {suggest(name, manifests)}")
    return _read(manifests[name.lower()]).include


def _manifests(folder: Path) -> dict[str, Path]:
    files = (path for path in sorted(folder.iterdir()) if path.suffix.lower() == ".toml")
    return {path.stem.lower(): path for path in files if NAME.fullmatch(path.stem)}


def _read(file: Path) -> BenchmarkManifest:
    table = {key.lower(): value for key, value in read_toml(file).items()}
    for key in sorted(table.keys() - _FIXES.keys()):
        raise InputError(f"{file}: unknown key {key!r}; {suggest(key, _FIXES)}")
    try:
        benchmark = BenchmarkManifest(name=file.stem.lower(), manifest=file, **table)
    except ValidationError as error:
        invalid = invalid_values(error)[0]
        fix = _FIXES[invalid.key.partition(".")[0]]
        message = f"{invalid.message()}; {fix}" if invalid.is_missing else invalid.message(fix)
        raise InputError(f"{file}: {message}") from error
    path, url = PurePosixPath(benchmark.path), benchmark.url
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"{file}: path = {benchmark.path!r}; {_FIXES['path']}")
    for part in benchmark.include:
        if ".." in PurePosixPath(part).parts:
            raise InputError(f"{file}: include has {part!r}; {_FIXES['include']}")
    if not re.match(r"[^/]*:", url):  # As git tells a folder from a URL.
        url = str(file.resolve().parent / os.path.expanduser(url))
    return benchmark.model_copy(
        update={"url": url, "path": str(path), "revision": benchmark.revision.lower()}
    )
