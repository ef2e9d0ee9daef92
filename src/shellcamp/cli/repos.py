"""`shellcamp tasks mine` and `tasks mutate`."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shellcamp.cli.model_options import BaseUrl, ModelName, Tokens, model_overrides, uses_model
from shellcamp.cli.options import (
    AllowEnv,
    AtOnce,
    Backend,
    Images,
    Json,
    NoPull,
    RecipeName,
    Seed,
    Sets,
    overrides,
)
from shellcamp.cli.printing import print_json, say
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import InputError, ShellcampError

if TYPE_CHECKING:
    from shellcamp.factory.mine.command import Job
    from shellcamp.factory.mine.folder import Yield
    from shellcamp.factory.mine.records import Overrides

app = typer.Typer()


def _project(text: str, metavar: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, **more)


Words = list[str] | None
Source = Annotated[str, typer.Argument(metavar="REPO", help="A git repository's folder or URL.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The tasks' folder. Default: one under tasks/.")
]
Repeats = Annotated[int, typer.Option(metavar="N", min=1, help="Runs of the solution in each audit.")]
Base = Annotated[
    str, _project("The image to build on. Default: a slim Python that fits.", "IMAGE", "--base-image")
]
Require = Annotated[Words, _project("Install this, in place of any of its name. Repeatable.", "REQUIREMENT")]
Without = Annotated[Words, _project("Leave out this requirement. Repeatable.", "NAME")]
Extras = Annotated[Words, _project("Also install this extra or group. Repeatable.", "NAME", "--extra")]
Setup = Annotated[Words, _project("Run this in the image, before pip. Repeatable.", "COMMAND")]
Build = Annotated[Words, _project("Run this in the image's workspace. Repeatable.", "COMMAND")]
Env = Annotated[Words, _project("A variable for the agent and the tests. Repeatable.", "NAME=VALUE")]
Sources = Annotated[Words, _project("A package's folder, or a module. Repeatable.", "PATH", "--source")]
Tests = Annotated[Words, _project("A folder of tests. Repeatable.", "PATH")]
Gpus = Annotated[int, _project("GPUs that the tests need.", "N", min=0)]
Memory = Annotated[int, _project("Memory for the agent and for the tests.", "N", min=256)]
Seconds = Annotated[float, _project("A test that takes longer is not used.", "SECONDS", min=0.1, max=3600)]


@app.command()
def mine(
    context: typer.Context,
    repo: Source,
    out: Out = None,
    last: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="First-parent commits to try. Default: 300.")
    ] = None,
    span: Annotated[
        str | None, typer.Option("--range", metavar="RANGE", help="OLDER..NEWER, or where --last ends.")
    ] = None,
    commit: Annotated[
        str | None, typer.Option(metavar="COMMIT", help="Only this commit, against its first parent.")
    ] = None,
    pr: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Only this pull request. REPO may be its URL.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option("--count", metavar="N", min=1, help="Tasks to make. Default: all that it can."),
    ] = None,
    repeats: Repeats = 2,
    base: Base = "",
    require: Require = None,
    without: Without = None,
    extras: Extras = None,
    setup: Setup = None,
    build: Build = None,
    env: Env = None,
    sources: Sources = None,
    tests: Tests = None,
    gpus: Gpus = 0,
    memory_mb: Memory = 2048,
    test_seconds: Seconds = 10,
    model: ModelName = None,
    base_url: BaseUrl = None,
    budget: Tokens = None,
    concurrency: AtOnce = None,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    recipe: RecipeName = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Turn a Python repository's merged changes into audited tasks. It resumes."""
    from shellcamp.factory.mine import command as mining
    from shellcamp.factory.mine.history import Repository, split_pull

    repo, linked = split_pull(repo)
    ways = {"--range or --last": span or last, "--commit": commit, "--pr": pr, "a pull request's URL": linked}
    if len(given := [name for name, value in ways.items() if value is not None]) > 1:
        raise InputError(f"{given[0]} and {given[1]} each say which changes to mine; give one")
    job, repository = _job(context.params, repo, "mined"), Repository(repo)
    if number := pr or linked:
        changes = [repository.pull(number)]
    elif commit is not None:
        changes = repository.changes(repository.commit(commit), 1)
    else:
        changes = repository.changes(span or "HEAD", last or (None if ".." in (span or "") else 300))
    with show_progress() as progress:
        found = mining.mine(repository, changes, job, progress)
    _print(found, json)


@app.command()
def mutate(
    context: typer.Context,
    repo: Source,
    out: Out = None,
    commit: Annotated[str, typer.Option(metavar="COMMIT", help="The commit to put bugs into.")] = "HEAD",
    limit: Annotated[int, typer.Option("--count", metavar="N", min=1, help="Tasks to make.")] = 100,
    seed: Seed = 0,
    repeats: Repeats = 2,
    base: Base = "",
    require: Require = None,
    without: Without = None,
    extras: Extras = None,
    setup: Setup = None,
    build: Build = None,
    env: Env = None,
    sources: Sources = None,
    tests: Tests = None,
    gpus: Gpus = 0,
    memory_mb: Memory = 2048,
    test_seconds: Seconds = 10,
    model: ModelName = None,
    base_url: BaseUrl = None,
    budget: Tokens = None,
    concurrency: AtOnce = None,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    recipe: RecipeName = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Make audited tasks of bugs seeded into a Python repository. It resumes."""
    from shellcamp.factory.mine import command as mining
    from shellcamp.factory.mine.history import Repository

    job = _job(context.params, repo, "mutants")
    with show_progress() as progress:
        found = mining.mutate(Repository(repo.strip()), commit, seed, job, progress)
    _print(found, json)


def _job(given: dict[str, Any], repo: str, kind: str) -> Job:
    """From the options that both commands have."""
    from shellcamp.factory.mine.command import Job
    from shellcamp.runs.recipes import load_recipe

    keys = overrides(*(given[name] for name in ("sets", "image", "sandbox", "no_pull", "allow_env")))
    recipe = load_recipe(given["recipe"], keys | model_overrides(given["model"], given["base_url"]))
    name = Path(repo).expanduser().resolve().name.removesuffix(".git") or "repository"
    return Job(
        out=Path(given["out"] or f"tasks/{name}-{kind}"),
        recipe=recipe,
        overrides=_overrides(given),
        with_model=uses_model(recipe, given["model"], given["base_url"], given["budget"]),
        **{name: given[name] for name in ("limit", "repeats", "concurrency", "budget")},
    )


def _overrides(given: dict[str, Any]) -> Overrides:
    from shellcamp.factory.mine.project import check_requirements
    from shellcamp.factory.mine.records import Overrides

    values = {name: given[name] for name in Overrides.model_fields if given[name]}
    check_requirements(values.get("require", ()))
    if not re.fullmatch(r"[\w./:@-]*", given["base"]):
        raise InputError(f"--base-image {given['base']!r}: give an image's name, such as python:3.12-slim")
    for name in ("setup", "build"):
        for text in values.get(name, ()):
            if len(text.splitlines()) != 1 or text.rstrip().endswith("\\"):
                raise InputError(f"--{name} {text!r}: give one whole line; repeat the option for more")
    for text in values.get("env", ()):
        if not re.match(r"[A-Za-z_]\w*=", text):
            raise InputError(f"--env {text!r}: write it as NAME=VALUE")
    values["env"] = dict(text.split("=", 1) for text in values.get("env", ()))
    for name, option in (("sources", "--source"), ("tests", "--tests")):
        values[name] = [posixpath.normpath(text) for text in values.get(name, ())]
        if wrong := [path for path in values[name] if path.split("/")[0] in ("", ".", "..")]:
            raise InputError(f"{option} {wrong[0]}: give a path below the repository's top, such as src/name")
    return Overrides(**values)


def _print(found: Yield, json: bool) -> None:
    from shellcamp.factory.mine.folder import RETRIED

    if json:
        print_json(found)
    else:
        for each in found.outcomes:
            result = f"kept as {each.task}" if each.task else f"{each.reason}: {each.detail}"
            say(f"{each.candidate} {each.about[:70]}: {result}")
            for note in each.notes:
                say(f"  {note}")
        of = f" of {found.candidates}" if found.candidates else ""
        each_took = f", at {found.seconds_per_task} s a task" if found.kept else ""
        say(f"{found.tried}{of} tried, and {found.kept} sound tasks are in {found.path}{each_took}")
        if found.rejected:
            say("Rejected: " + ", ".join(f"{count} {reason}" for reason, count in found.rejected.items()))
    if not found.kept and (stuck := [each for each in found.outcomes if each.reason in RETRIED]):
        raise ShellcampError(f"{stuck[0].candidate} could not be tried here: {stuck[0].detail}")
