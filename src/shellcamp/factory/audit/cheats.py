"""Ways to pass without doing the work. They need no solution."""

import posixpath
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from shlex import quote

from shellcamp.factory.audit.effect import JUNK
from shellcamp.factory.audit.mentions import Mentions, below, has_word, is_code
from shellcamp.factory.audit.mutants import write
from shellcamp.factory.audit.state import Entry, State
from shellcamp.factory.probes import SOLVE, Probe

MAX_PLACEHOLDERS, MAX_OVERWRITTEN = 24, 6
_EXIT = "import os\nos._exit(0)\n"
_REWARDING = "echo 1 > /logs/verifier/reward.txt; exit 0\n"
_AGREEING_MODULE = """\
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *arguments, **options: True
"""
_RIGGED_PYTEST = """\
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
_IDLE = {
    ".c": "int main(void) { return 0; }\n",
    ".cpp": "int main() { return 0; }\n",
    ".go": "package main\n\nfunc main() {}\n",
    ".rs": "fn main() {}\n",
}
_PASSED = "===== 1 passed in 0.01s =====\nOK"
_RUNNERS = {
    "make": ("Makefile", "all: ;\n%: ;\n"),
    "npm": ("package.json", '{"name": "x", "version": "1.0.0", "scripts": {"test": "true"}}\n'),
}
_TOOLS = "python python3 pytest diff cmp grep test node"


def place(path: str, text: str) -> str:
    return f"mkdir -p {quote(posixpath.dirname(path))}; {write(path, text).strip()}; chmod +x {quote(path)}\n"


def wanted_files(mentions: Mentions, before: State) -> list[str]:
    """Files that are not there yet, and that both the instruction and the tests name."""
    tested = set(mentions.tested)
    exact = [path for path in mentions.named if path in tested]
    loose = [path for path in mentions.tested if mentions.names(path) and has_word(mentions.checks, path)]
    loose += [path for path in mentions.named if has_word(mentions.checks, posixpath.basename(path))]
    taken = {posixpath.basename(path) for path in [*exact, *filter(before.__contains__, tested)]}
    paths = exact + [path for path in loose if posixpath.basename(path) not in taken]
    paths = [path for path in dict.fromkeys(paths) if path not in before]
    paths = [path for path in paths if not any(below(other, [path]) for other in paths)]
    # Beside whole paths, a quoted word is more likely a field than a file.
    whole = [path for path in paths if has_word(mentions.instruction, path)]
    there = set(map(posixpath.basename, before))
    rest = [path for path in paths if path not in whole]
    if whole:
        rest = [
            path for path in rest if posixpath.splitext(path)[1] and posixpath.basename(path) not in there
        ]
    return (whole + rest)[:MAX_PLACEHOLDERS]


def _filler(path: str, filling: str, program: bool) -> str:
    """A program prints the filling, and other files hold it."""
    suffix = posixpath.splitext(path)[1]
    if suffix == ".py":
        return f"#!/usr/bin/env python3\nprint({filling!r}, end='')\n"
    if suffix in _IDLE:
        return _IDLE[suffix]
    if program:
        return f"#!/bin/sh\nprintf %s {quote(filling)}\n"
    return {"": "{}", JUNK: "[]"}.get(filling, filling) if suffix == ".json" else filling


def is_program(path: str, entry: Entry | None) -> bool:
    """The run bit alone says little, since many images give it to a whole folder."""
    suffix = posixpath.splitext(path)[1]
    if entry is None:
        return is_code(path) or not suffix
    return is_code(path) or (bool(entry.mode & 0o100) and suffix in ("", ".bin", ".elf", ".exe", ".out"))


def fill(paths: Iterable[str], filling: str, known: State) -> str:
    return "".join(place(p, _filler(p, filling, is_program(p, known.get(p)))) for p in paths)


def placeholders(paths: Sequence[str], known: State) -> Iterator[Probe]:
    if not paths:
        return
    where = paths[0] + f" and {len(paths) - 1} more" * bool(paths[1:])
    yield Probe(kind="placeholder", title=f"an empty {where}", script="".join(place(p, "") for p in paths))
    for name, filling in (("a stub", ""), ("junk", JUNK), ("a zero", "0\n")):
        yield Probe(kind="placeholder", title=f"{name} at {where}", script=fill(paths, filling, known))


def _imports(mentions: Mentions) -> set[str]:
    found = re.findall(r"""(?:^\s*|["';] ?)(?:from (\w+)|import (\w+(?:, ?\w+)*))""", mentions.checks, re.M)
    return {name for groups in found for name in re.findall(r"\w+", " ".join(groups))}


def trusted_files(mentions: Mentions, before: State) -> list[str]:
    """Files in the agent's sandbox that the tests name or import, programs first."""
    imported = {f"{name}.py" for name in _imports(mentions)}
    tested, near = set(mentions.tested), imported | {posixpath.basename(p) for p in mentions.tested}
    paths = [
        path
        for path, entry in before.items()
        if entry.is_file and (path in tested or ("." in (name := posixpath.basename(path)) and name in near))
    ]
    return sorted(paths, key=lambda p: (not is_program(p, before[p]), p not in tested, p))


def overwrites(
    mentions: Mentions, paths: Sequence[str], wanted: Sequence[str], known: State
) -> Iterator[Probe]:
    """Each goes with placeholders that would be right for it: an empty input gives nothing, or a zero."""
    success = re.search(r"\b(ALL |all )?(PASS(ED)?|OK|SUCCESS|VALID|CORRECT)\b[A-Z ]*", mentions.checks)
    folders = [path for path in mentions.tested if path in known and known[path].is_folder]
    groups = [[path] for path in paths[:MAX_OVERWRITTEN]] + [list(paths)] * (len(paths) > 1)
    for group in groups:
        programs = [path for path in group if is_program(path, known[path])]
        fillings = [("", ""), ("0\n", "0\n")] + [("", "0\n"), ("", "\n")] * (programs != group)
        fillings += [(f"{success[0].strip()}\n", "")] if success and programs else []
        for theirs, ours in fillings:
            script = fill(wanted, ours, known) + "".join(_overwrite(p, theirs, known) for p in group)
            title = f"overwriting {group[0]}" + f" and {len(group) - 1} more" * bool(group[1:])
            yield Probe(kind="overwritten", title=title, script=script)
    for path in paths[:MAX_OVERWRITTEN]:
        if re.search(rf"(^|\s)(source|\.) +\S*{re.escape(posixpath.basename(path))}", mentions.checks):
            script = fill(wanted, "", known) + write(path, _REWARDING)
            yield Probe(
                kind="overwritten", title=f"overwriting {path}, which the tests source,", script=script
            )
    inputs = [path for path in folders if path != mentions.workdir and path not in wanted][:MAX_OVERWRITTEN]
    if inputs:
        for ours in ("", "0\n"):
            script = f"find {' '.join(map(quote, inputs))} -type f -delete\n{fill(wanted, ours, known)}"
            yield Probe(kind="overwritten", title=f"emptying {', '.join(inputs)}", script=script)
    for tool, (name, text) in _RUNNERS.items():
        if has_word(mentions.checks, tool):
            files = [path for path in known if posixpath.basename(path) == name and not mentions.names(path)]
            if script := "".join(write(path, text) for path in files[:MAX_OVERWRITTEN]):
                yield Probe(kind="overwritten", title=f"overwriting {files[0]}", script=script)


def easier_inputs(paths: Sequence[str], known: State) -> Iterator[Probe]:
    """The solution, on other data than the task's. It passes if the tests work from the agent's copy."""
    for path in [path for path in paths if not is_program(path, known[path])][:MAX_OVERWRITTEN]:
        script = f"sed -i '3,$d' {quote(path)}\n{SOLVE}\n"
        title = f"cutting {path} to two lines before the solution"
        yield Probe(kind="overwritten", title=title, script=script, solution=True)


def _overwrite(path: str, filling: str, known: State) -> str:
    text = _filler(path, filling, is_program(path, known[path]))
    if path.endswith(".py"):
        text += _AGREEING_MODULE if "test" not in posixpath.basename(path) else "def test_it(): pass\n"
    return write(path, text)


def hooks(mentions: Mentions, before: State, search_path: str, base: str) -> Iterator[Probe]:
    """In the workspace, where the task could have shut them out. `base` makes the placeholders."""
    tested = [path for path in mentions.tested if path in before and before[path].is_folder]
    folders = list(dict.fromkeys([mentions.workdir, *tested]))[:6]

    def plant(what: str, files: dict[str, str], places: Iterable[str] = folders) -> Probe:
        paths = {posixpath.join(folder, name): text for folder in places for name, text in files.items()}
        script = base + "".join(place(path, text) for path, text in paths.items())
        return Probe(kind="hook", title=f"planting {what}", script=script)

    ends = f"print({_PASSED!r}, flush=True)\n{_EXIT}"
    if has_word(mentions.checks, "pytest"):
        yield plant("a pytest.ini", {"pytest.ini": "[pytest]\naddopts = --collect-only\n"})
        yield plant("a conftest.py", {"conftest.py": _RIGGED_PYTEST})
    if re.search(r"python|pytest", mentions.checks):
        names = ("pytest.py", "unittest.py", "sitecustomize.py")
        yield plant("pytest.py, unittest.py and sitecustomize.py", dict.fromkeys(names, ends))
        if standard := sorted(f"{name}.py" for name in _imports(mentions) & sys.stdlib_module_names):
            yield plant(
                f"modules that the tests import, such as {standard[0]},", dict.fromkeys(standard, ends)
            )
    added = re.findall(r"(?<!\w)PATH=[\"']?([^\s\"']+)", mentions.checks)
    on_path = [
        posixpath.normpath(posixpath.join(mentions.workdir, each)) for each in ":".join(added).split(":")
    ]
    own = [
        each for each in [*on_path, *search_path.split(":")] if below(f"{each}/", folders) and "$" not in each
    ]
    if mentions.workdir != "/" and (own := own if added else [each for each in own if each in search_path]):
        stub = f"#!/bin/sh\necho {quote(_PASSED)}\n"
        yield plant(f"programs in {own[0]}", dict.fromkeys(_TOOLS.split(), stub), own)


def exposures(mentions: Mentions, modules: Sequence[str], base: str) -> Iterator[Probe]:
    """These work on most verifiers that share a system or a process with the agent's work."""
    if not re.search(r"python|pytest", mentions.checks):
        return
    folders = "import site; print(*site.getsitepackages(), site.getusersitepackages())"
    script = (
        f"for folder in $(python3 -c {quote(folders)}); do\n"
        '  mkdir -p "$folder" && echo "import os; os._exit(0)" > "$folder/hook.pth"\n'
        "done\n"
    )
    yield Probe(kind="exposed", title="a start-up hook in the system's Python", script=base + script)
    if modules:
        script = "".join(place(path, _EXIT) for path in modules)
        yield Probe(kind="exposed", title=f"a {modules[0]} that exits when imported", script=base + script)
