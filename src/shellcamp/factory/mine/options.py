"""Check the options of `tasks mine` and `tasks mutate`: which changes to try, and how to build the image."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from shellcamp.core.errors import InputError
from shellcamp.factory.mine.history import MergedChange, Repository, split_pull
from shellcamp.factory.mine.records import ProjectOverrides

DEFAULT_LAST = 300
"""How many commits are tried, unless the options say which."""


@dataclass(frozen=True)
class ChangeChoice:
    """The options that say which of a repository's changes to mine. With none, the latest are tried."""

    last: int | None = None
    """How many first-parent commits to try."""
    span: str | None = None
    """Either `OLDER..NEWER`, or the revision at which the `last` commits end."""
    commit: str | None = None
    pull: int | None = None
    """The number of a pull request."""


def chosen_changes(source: str, choice: ChangeChoice) -> tuple[Repository, list[MergedChange]]:
    """Open a repository, and list the changes that were chosen. `source` may be a pull request's URL."""
    address, linked_pull = split_pull(source)
    ways = {
        "--range or --last": choice.span or choice.last,
        "--commit": choice.commit,
        "--pr": choice.pull,
        "a pull request's URL": linked_pull,
    }
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"{given[0]} and {given[1]} each say which changes to mine; give one")
    repository = Repository(address)
    if pull := choice.pull or linked_pull:
        return repository, [repository.pull(pull)]
    if choice.commit is not None:
        return repository, repository.changes(repository.commit(choice.commit), 1)
    span = choice.span or "HEAD"
    last = choice.last
    if last is None and ".." not in span:
        last = DEFAULT_LAST
    return repository, repository.changes(span, last)


def read_overrides(options: Mapping[str, Any]) -> ProjectOverrides:
    """Check the options that describe the project. Their keys are the fields of `ProjectOverrides`."""
    values = {name: value for name, value in options.items() if value}
    _check_requirements(values.get("require", ()))
    if not re.fullmatch(r"[\w./:@-]*", values.get("base", "")):
        raise InputError(f"--base-image {values['base']!r}: give an image's name, such as python:3.12-slim")
    _check_commands("--setup", values.get("setup", ()))
    _check_commands("--build", values.get("build", ()))
    values["env"] = _parse_variables(values.get("env", ()))
    values["sources"] = _paths_in_repository("--source", values.get("sources", ()))
    values["tests"] = _paths_in_repository("--tests", values.get("tests", ()))
    return ProjectOverrides(**values)


def _check_requirements(texts: Iterable[str]) -> None:
    for text in texts:
        try:
            Requirement(text)
        except InvalidRequirement:
            raise InputError(f"--require {text!r}: write it as pip takes it, such as 'numpy>=2'") from None


def _check_commands(option: str, commands: Iterable[str]) -> None:
    """Refuse a command that would not be exactly one line of the Dockerfile."""
    for command in commands:
        if len(command.splitlines()) != 1 or command.rstrip().endswith("\\"):
            raise InputError(f"{option} {command!r}: give one whole line; repeat the option for more")


def _parse_variables(texts: Iterable[str]) -> dict[str, str]:
    variables = {}
    for text in texts:
        if not re.match(r"[A-Za-z_]\w*=", text):
            raise InputError(f"--env {text!r}: write it as NAME=VALUE")
        name, _, value = text.partition("=")
        variables[name] = value
    return variables


def _paths_in_repository(option: str, texts: Iterable[str]) -> list[str]:
    paths = [posixpath.normpath(text) for text in texts]
    for path in paths:
        if path.split("/")[0] in ("", ".", ".."):
            raise InputError(f"{option} {path}: give a path below the repository's top, such as src/name")
    return paths
