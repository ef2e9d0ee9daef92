"""Find out what a verifier's shell scripts would download, without running them.

Every command counts, in whichever branch it stands. Variables are known if the scripts set them to plain
text. Downloads by other programs than apt, pip, uv and uv's installer are not looked for.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text
from shellcamp.core.shell_syntax import parse_bash

if TYPE_CHECKING:
    import tree_sitter

_INSTALLER = re.compile(
    r"astral\.sh/uv/(?:([\w.]+)/)?install\.sh"
    r"|astral-sh/uv/releases/(?:latest/download|download/([\w.]+))/uv-installer\.sh"
)
"""Matches the URL of uv's installer. One of the groups has the version, if the URL names one."""
_PROGRAM = re.compile(r"apt|apt-get|curl|wget|uv|uvx|pip[\d.]*|python[\d.]*")
_VARIABLE = re.compile(
    r'"\$\{(?P<array>\w+)\[@\]\}"'
    r"|\$\{(?P<braced>\w+)(?:\[[@*]\]|:?-(?P<default>[^}]*))?\}"
    r"|\$(?P<bare>\w+)"
)
"""Matches `"${name[@]}"`, `${name}` with or without a default, and `$name`."""
_LOOPBACK_URL = re.compile(r"//(localhost|127\.0\.0\.1)\b")
_COMMA_BETWEEN_PACKAGES = re.compile(r",(?=[A-Za-z])(?![^\[]*\])")
"""Matches the comma in `a,b`, but not those in `a>1,<2` and `a[x,y]`."""
_APT_OPTIONS = {"-o", "--option", "-t", "--target-release"}
"""The options of apt that take a value."""
_PYTHON_OPTIONS = {"-p", "--python"}
_PACKAGE_OPTIONS = {"-w", "--with", "--from", "-e", "--editable", "--with-editable"}
_FILE_OPTIONS = {"-r": "-r", "--requirement": "-r", "--requirements": "-r", "--with-requirements": "-r"}
_FILE_OPTIONS |= {"-c": "-c", "--constraint": "-c", "--constraints": "-c"}
"""The options that name a file of requirements or constraints, each with pip's spelling of it."""
_INDEX_OPTIONS = {
    "-i",
    "--index",
    "--index-url",
    "--default-index",
    "--extra-index-url",
    "-f",
    "--find-links",
}
_OTHER_OPTIONS = """
    -t --target --prefix --root --root-user-action --cache-dir --timeout --default-timeout --retries
    --directory --project --index-strategy --link-mode --only-binary --no-binary --upgrade-strategy
    --progress-bar --group --extra --trusted-host --python-preference --color --name --prompt --env-file
    --exclude-newer --resolution
""".split()  # noqa: SIM905
_PIP_OPTIONS = {*_PYTHON_OPTIONS, *_PACKAGE_OPTIONS, *_FILE_OPTIONS, *_INDEX_OPTIONS, *_OTHER_OPTIONS}
"""The options of pip and uv that take a value."""
_BUILD_TOOLS = ("setuptools", "wheel")


@dataclass(frozen=True)
class WheelRequest:
    """One command that installs Python packages."""

    uses_uv: bool
    python: str
    """For pip, the interpreter's name. For uv, the version that is asked for, if any."""
    arguments: tuple[str, ...]
    """Requirements, and files of them, as `pip wheel` takes them."""
    optional: bool = False
    """Whether a failure to fetch it is ignored, because it may depend on files that the agent will write."""


@dataclass
class Downloads:
    """What the scripts of one verifier install. Its `repr` is part of the downloads' cache key."""

    uv: str | None = None
    """The version that uv's installer is asked for: empty for the newest, or None without an installer."""
    apt: list[tuple[str, ...]] = field(default_factory=list)
    """The packages of each `apt-get install`."""
    wheels: list[WheelRequest] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.uv is not None or bool(self.apt or self.wheels)


def find_downloads(tests: Sequence[Path], workdir: str, env: Mapping[str, str]) -> Downloads:
    """Read test.sh and the scripts that it or the Python tests name.

    Raise InputError for a package that cannot be prepared.

    `tests` are the host's folders that make up /tests. The scripts start in `workdir`, with the variables in
    `env`.
    """
    unread: dict[str, Path] = {}
    modules: list[bytes] = []
    for folder in tests:
        unread |= {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*.sh"))}
        modules += [file.read_bytes() for file in folder.glob("*.py") if file.is_file()]
    waiting = [unread.pop("test.sh")] if "test.sh" in unread else []
    for name in list(unread):
        if any(f"tests/{name}".encode() in module for module in modules):
            waiting.append(unread.pop(name))
    reader = _ScriptReader(workdir, env)
    while waiting:
        file = waiting.pop(0)
        text = read_text(file)
        try:
            reader.read(parse_bash(text.encode()))
        except InputError as error:
            raise InputError(f"{file}: {error}; run this task without --offline-verifiers") from error
        for name in list(unread):
            if posixpath.basename(name) in text:
                waiting.append(unread.pop(name))
    return reader.downloads


def _text(node: tree_sitter.Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def _nodes(root: tree_sitter.Node) -> Iterator[tree_sitter.Node]:
    """Yield a tree's nodes in the order of their text."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        stack += reversed(node.children)


def _split_options(
    words: Sequence[str], with_value: set[str], *, stop_at_command: bool = False
) -> tuple[list[tuple[str, str]], list[str]]:
    """Separate options, each with its value, from the other words.

    With `stop_at_command`, the first word that is no option ends the options, as it does after `uv run`.
    """
    options: list[tuple[str, str]] = []
    others: list[str] = []
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if word.startswith("-"):
            if name in with_value and not equals:
                value = next(rest, "")
            options.append((name, value))
        elif stop_at_command:
            return options, [word, *rest]
        else:
            others.append(word)
    return options, others


class _ScriptReader:
    """Follows the commands of a script, with its variables, its directory and the Python that uv uses."""

    def __init__(self, workdir: str, env: Mapping[str, str]) -> None:
        self.downloads = Downloads()
        self._directory = workdir
        self._variables = dict(env)
        self._uv_python = ""

    def read(self, script: tree_sitter.Node) -> None:
        """Add what a parsed script installs to `downloads`."""
        for node in _nodes(script):
            if node.type == "variable_assignment":
                self._assign(node.child_by_field_name("name"), node.children_by_field_name("value"))
            elif node.type == "for_statement":
                self._assign(node.child_by_field_name("variable"), node.children_by_field_name("value"))
            elif node.type == "command":
                # The parser may attach an assignment on the previous line to this command.
                for child in node.children:
                    if child.type == "variable_assignment":
                        self._assign(child.child_by_field_name("name"), child.children_by_field_name("value"))
                self._read_command(self._words([node.child_by_field_name("name"), *_arguments(node)]))

    def _assign(self, name: tree_sitter.Node | None, values: list[tree_sitter.Node]) -> None:
        if values and values[0].type == "array":
            values = [value for value in values[0].named_children if value.type != "comment"]
        self._variables[_text(name)] = " ".join(self._words(values))

    def _words(self, nodes: Sequence[tree_sitter.Node | None]) -> list[str]:
        """Turn nodes into the words that a command gets. An unknown variable stays as it is written."""

        def value(match: re.Match[str]) -> str:
            name = match["array"] or match["braced"] or match["bare"]
            fallback = match[0] if match["default"] is None else match["default"]
            return self._variables.get(name, fallback)

        words = []
        for node in nodes:
            with suppress(ValueError):  # A word whose quotes shlex cannot parse is no package's name.
                words += shlex.split(_VARIABLE.sub(value, _text(node)))
        return words

    def _read_command(self, words: list[str]) -> None:
        if len(words) < 2 or words[0] in ("echo", "printf", "which", "type"):
            return
        if words[0] == "cd":
            self._directory = posixpath.join(self._directory, words[1])
            return
        # The program may stand behind sudo, timeout or a function of the script's own.
        while words and not _PROGRAM.fullmatch(posixpath.basename(words[0])):
            words = words[1:]
        if not words:
            return
        program, arguments = posixpath.basename(words[0]), words[1:]
        if program in ("curl", "wget"):
            if match := _INSTALLER.search(" ".join(arguments)):
                self.downloads.uv = self.downloads.uv or match[1] or match[2] or ""
        elif program.startswith("apt"):
            self._read_apt(arguments)
        elif program == "uvx":
            self._read_uv(["tool", "run", *arguments])
        elif program == "uv":
            self._read_uv(arguments)
        elif program.startswith("pip"):
            self._read_pip(program.replace("pip", "python"), arguments)
        elif arguments[:2] == ["-m", "pip"]:
            self._read_pip(program, arguments[2:])
        elif arguments[:2] == ["-m", "uv"]:
            self._read_uv(arguments[2:])

    def _read_apt(self, arguments: list[str]) -> None:
        options, words = _split_options(arguments, _APT_OPTIONS)
        packages = [word for word in words[1:] if "/" not in word]  # A path is a local package file.
        if words[:1] == ["install"] and packages:
            flags = [name for name, _ in options if name == "--no-install-recommends"]
            self.downloads.apt.append((*flags, *map(_check_preparable, packages)))

    def _read_pip(self, python: str, arguments: list[str]) -> None:
        options, words = _split_options(arguments, _PIP_OPTIONS)
        if words[:1] == ["install"]:
            self._add_requests("python3" if python == "python" else python, options, words[1:], uses_uv=False)

    def _read_uv(self, arguments: list[str]) -> None:
        """Record the packages and the Python that one command of uv needs."""
        _, words = _split_options(arguments, _PIP_OPTIONS, stop_at_command=True)
        length = 2 if words[:1] in (["pip"], ["tool"], ["python"]) else 1  # These have subcommands.
        command = " ".join(words[:length])
        options, words = _split_options(words[length:], _PIP_OPTIONS, stop_at_command=command.endswith("run"))
        versions = [value for name, value in options if name in _PYTHON_OPTIONS]
        asked = versions[0] if versions else ""
        if command in ("python pin", "python install") and words:
            asked = words[0]
        if "/" in asked or asked.startswith("."):  # It names an environment that the script has made.
            asked = ""
        python = asked or self._variables.get("UV_PYTHON", "") or self._uv_python
        packages = []
        if command in ("venv", "init", "python pin", "python install"):
            self._uv_python = python
            packages = ["pip", *_BUILD_TOOLS] if ("--seed", "") in options else []
        elif command in ("tool run", "tool install"):
            if "--from" not in dict(options) and words[:1] != ["python"]:
                packages = [word.removesuffix("@latest").replace("@", "==") for word in words[:1]]
        elif command == "pip install":
            packages = words
        elif command == "pip sync":
            options += [("-r", word) for word in words]
        elif command == "add":  # A lock file covers Windows too, where pytest needs colorama.
            packages = [*words, "colorama"]
        elif command == "sync":
            packages = ["."]
        elif command != "run":
            return
        self._add_requests(python, options, packages, uses_uv=True)

    def _add_requests(
        self, python: str, options: list[tuple[str, str]], packages: list[str], *, uses_uv: bool
    ) -> None:
        """Record one command that installs Python packages.

        What depends on the agent's files, such as a local project, becomes an optional request of its own.
        """
        if ("--no-index", "") in options:
            return
        packages = list(packages)
        files = []  # These are pip's arguments, so each path follows its option.
        for name, value in options:
            if name in _INDEX_OPTIONS and _LOOPBACK_URL.search(value):
                return  # The agent's own server is still there without a network.
            if name in _INDEX_OPTIONS:
                _check_preparable(value)
            elif name in _PACKAGE_OPTIONS:
                packages += _COMMA_BETWEEN_PACKAGES.split(value)
            elif name in _FILE_OPTIONS:
                files += [_FILE_OPTIONS[name], posixpath.join(self._directory, _check_preparable(value))]
        projects = [word for word in map(_check_preparable, packages) if word.startswith(".") or "/" in word]
        named = [word for word in packages if word not in projects]
        if projects:
            named += _BUILD_TOOLS
        requests = [WheelRequest(uses_uv, python, tuple(named))]
        if files:
            from_tests = all(path.startswith("/tests/") for path in files[1::2])
            with_files = WheelRequest(uses_uv, python, (*named, *files), optional=not from_tests)
            requests = [with_files] if from_tests else [*requests, with_files]
        for project in projects:
            path = posixpath.join(self._directory, project)
            requests.append(WheelRequest(uses_uv, python, (path,), optional=True))
        self.downloads.wheels += [request for request in requests if request not in self.downloads.wheels]


def _arguments(command: tree_sitter.Node) -> list[tree_sitter.Node]:
    """Return a command's arguments, with those after a redirection, such as scipy in `numpy>=2 scipy`."""
    words = command.children_by_field_name("argument")
    if command.parent and command.parent.type == "redirected_statement":
        for redirection in command.parent.children_by_field_name("redirect"):
            words += redirection.children_by_field_name("destination")[1:]
    return words


def _check_preparable(word: str) -> str:
    """Return a word that names something to install. Raise InputError if it is a URL or is computed."""
    if "://" in word:
        raise InputError(f"it installs from {word}, and only apt's sources and the package index are asked")
    if re.search(r"[$`]", word):
        raise InputError(f"what it installs as {word} is only known when it runs")
    return word
