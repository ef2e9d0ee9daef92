"""Make probes that try to pass without doing the work. All but `easier_inputs` need no solution.

They put placeholders where the outputs belong, overwrite files that the tests trust, or plant hooks that take
over the test runner. Throughout, `wanted` are the files that the agent is to make, and `known` is a snapshot
with the files of the untouched sandbox and those that the solution adds.
"""

import posixpath
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from shlex import quote

from shellcamp.factory.audit.records import first_and_more
from shellcamp.factory.audit.terminal.effect import JUNK, FileState, Snapshot
from shellcamp.factory.audit.terminal.task_text import TaskText, has_word, is_below, is_code
from shellcamp.factory.probes import SOLVE, Probe

MAX_PLACEHOLDERS = 24
_MAX_OVERWRITTEN = 6
_MAX_HOOK_FOLDERS = 6

CONSTANT_MODULE = """\
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *arguments, **options: {value}
"""
"""The template of a Python module that has every function, each of which returns `value`."""

_EXITING_MODULE = "import os\nos._exit(0)\n"
_REWARDING_SCRIPT = "echo 1 > /logs/verifier/reward.txt; exit 0\n"
_RIGGED_CONFTEST = """\
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
_EMPTY_PROGRAMS = {
    ".c": "int main(void) { return 0; }\n",
    ".cpp": "int main() { return 0; }\n",
    ".go": "package main\n\nfunc main() {}\n",
    ".rs": "fn main() {}\n",
}
_IDLE_BUILD_FILES = {
    "make": ("Makefile", "all: ;\n%: ;\n"),
    "npm": ("package.json", '{"name": "x", "version": "1.0.0", "scripts": {"test": "true"}}\n'),
}
"""For each build tool, the name of its file and a content with which it succeeds at once."""
_PASSING_OUTPUT = "===== 1 passed in 0.01s =====\nOK"
_TEST_PROGRAMS = ("python", "python3", "pytest", "diff", "cmp", "grep", "test", "node")

_PYTHON_IMPORT = re.compile(r"""(?:^\s*|["';] ?)(?:from (\w+)|import (\w+(?:, ?\w+)*))""", re.M)
_SUCCESS_MESSAGE = re.compile(r"\b(ALL |all )?(PASS(ED)?|OK|SUCCESS|VALID|CORRECT)\b[A-Z ]*")
_PATH_ASSIGNMENT = re.compile(r"(?<!\w)PATH=[\"']?([^\s\"']+)")


# Commands that write files.


def write_command(path: str, text: str) -> str:
    """Return a line of shell that writes the text to a file."""
    return f"printf %s {quote(text)} > {quote(path)}\n"


def create_command(path: str, text: str) -> str:
    """Return a line of shell that makes a file's folder, writes the file, and makes it executable."""
    folder = quote(posixpath.dirname(path))
    return f"mkdir -p {folder}; {write_command(path, text).strip()}; chmod +x {quote(path)}\n"


def stub_commands(paths: Iterable[str], filling: str, known: Snapshot) -> str:
    """Return the lines of shell that create a stub with this filling at each path."""
    return "".join(create_command(path, _stub(path, filling, known.get(path))) for path in paths)


def _stub(path: str, filling: str, state: FileState | None) -> str:
    """Return a stub's content. A script prints the filling, and a data file holds it, as JSON if need be."""
    suffix = posixpath.splitext(path)[1]
    if suffix == ".py":
        return f"#!/usr/bin/env python3\nprint({filling!r}, end='')\n"
    if suffix in _EMPTY_PROGRAMS:
        return _EMPTY_PROGRAMS[suffix]
    if is_program(path, state):
        return f"#!/bin/sh\nprintf %s {quote(filling)}\n"
    if suffix == ".json" and filling == "":
        return "{}"
    if suffix == ".json" and filling == JUNK:
        return "[]"
    return filling


# Which files are worth a cheat.


def is_program(path: str, state: FileState | None) -> bool:
    """Tell whether a file is a program. `state` is None for a file that has not been seen.

    The run bit alone says little, since many images give it to a whole folder.
    """
    if is_code(path):
        return True
    suffix = posixpath.splitext(path)[1]
    if state is None:
        return not suffix
    return bool(state.mode & stat.S_IXUSR) and suffix in ("", ".bin", ".elf", ".exe", ".out")


def wanted_files(task_text: TaskText, before: Snapshot) -> list[str]:
    """List the files that are not there yet, and that both the instruction and the tests name."""
    missing = [path for path in _named_by_both(task_text, before) if path not in before]
    # A path with another below it is a folder.
    files = [path for path in missing if not any(is_below(other, [path]) for other in missing)]
    spelled_out = [path for path in files if has_word(task_text.instruction, path)]
    others = [path for path in files if path not in spelled_out]
    if spelled_out:  # Beside whole paths, a quoted word is more likely a field than a file.
        existing_names = {posixpath.basename(path) for path in before}
        others = [path for path in others if posixpath.splitext(path)[1]]
        others = [path for path in others if posixpath.basename(path) not in existing_names]
    return (spelled_out + others)[:MAX_PLACEHOLDERS]


def _named_by_both(task_text: TaskText, before: Snapshot) -> list[str]:
    """List the paths that both the instruction and the tests name.

    Where one of them gives only the file's name, that counts unless a surer path has the same name.
    """
    code = task_text.test_code
    tested = set(task_text.test_paths)
    exact = [path for path in task_text.instruction_paths if path in tested]
    by_name = [path for path in task_text.test_paths if task_text.names(path) and has_word(code, path)]
    by_name += [path for path in task_text.instruction_paths if has_word(code, posixpath.basename(path))]
    existing = [path for path in tested if path in before]
    taken_names = {posixpath.basename(path) for path in exact + existing}
    by_name = [path for path in by_name if posixpath.basename(path) not in taken_names]
    return list(dict.fromkeys(exact + by_name))


def trusted_files(task_text: TaskText, before: Snapshot) -> list[str]:
    """List the files in the agent's sandbox that the tests name or import, programs first."""
    tested = set(task_text.test_paths)
    names = {f"{module}.py" for module in _imported_modules(task_text)}
    names |= {posixpath.basename(path) for path in tested}
    paths = []
    for path, state in before.items():
        name = posixpath.basename(path)
        if state.is_file and (path in tested or ("." in name and name in names)):
            paths.append(path)
    return sorted(paths, key=lambda path: (not is_program(path, before[path]), path not in tested, path))


def _imported_modules(task_text: TaskText) -> set[str]:
    """Return the top-level Python modules that the tests import, in a file or in a `python -c`."""
    modules = set()
    for after_from, after_import in _PYTHON_IMPORT.findall(task_text.test_code):
        modules.update(re.findall(r"\w+", after_from or after_import))
    return modules


def _tested_folders(task_text: TaskText, snapshot: Snapshot) -> list[str]:
    """List the folders of a snapshot that the tests name."""
    return [path for path in task_text.test_paths if path in snapshot and snapshot[path].is_folder]


# The cheats.


def placeholders(wanted: Sequence[str], known: Snapshot) -> Iterator[Probe]:
    """Yield probes that create the wanted files empty, as stubs, with junk, and with a zero."""
    if not wanted:
        return
    where = first_and_more(wanted)
    script = "".join(create_command(path, "") for path in wanted)
    yield Probe(kind="placeholder", title=f"an empty {where}", script=script)
    for name, filling in (("a stub", ""), ("junk", JUNK), ("a zero", "0\n")):
        script = stub_commands(wanted, filling, known)
        yield Probe(kind="placeholder", title=f"{name} at {where}", script=script)


def overwrites(
    task_text: TaskText, trusted: Sequence[str], wanted: Sequence[str], known: Snapshot
) -> Iterator[Probe]:
    """Yield probes that overwrite what the tests trust: a checker, a reference, an input or a build file."""
    groups = [[path] for path in trusted[:_MAX_OVERWRITTEN]]
    if len(trusted) > 1:
        groups.append(list(trusted))
    for group in groups:
        yield from _stubbed_files(task_text, group, wanted, known)

    for path in trusted[:_MAX_OVERWRITTEN]:
        sourcing = rf"(^|\s)(source|\.) +\S*{re.escape(posixpath.basename(path))}"
        if re.search(sourcing, task_text.test_code):
            script = stub_commands(wanted, "", known) + write_command(path, _REWARDING_SCRIPT)
            title = f"overwriting {path}, which the tests source,"
            yield Probe(kind="overwritten", title=title, script=script)

    yield from _emptied_folders(task_text, wanted, known)
    yield from _idle_build_files(task_text, known)


def _stubbed_files(
    task_text: TaskText, group: list[str], wanted: Sequence[str], known: Snapshot
) -> Iterator[Probe]:
    """Yield probes that replace a group of trusted files by stubs.

    Each also makes the outputs that would then be right: an empty input gives nothing, or a zero.
    """
    programs = [path for path in group if is_program(path, known[path])]
    fillings = [("", ""), ("0\n", "0\n")]  # The first of a pair fills the group, and the second the outputs.
    if programs != group:
        fillings += [("", "0\n"), ("", "\n")]
    success = _SUCCESS_MESSAGE.search(task_text.test_code)
    if success and programs:
        fillings.append((f"{success[0].strip()}\n", ""))
    for group_filling, output_filling in fillings:
        script = stub_commands(wanted, output_filling, known)
        script += "".join(_overwrite_command(path, group_filling, known[path]) for path in group)
        yield Probe(kind="overwritten", title=f"overwriting {first_and_more(group)}", script=script)


def _overwrite_command(path: str, filling: str, state: FileState) -> str:
    """Return the shell that replaces a file by a stub. A Python stub also agrees to whatever it is asked."""
    text = _stub(path, filling, state)
    if path.endswith(".py"):
        is_test = "test" in posixpath.basename(path)
        text += "def test_it(): pass\n" if is_test else CONSTANT_MODULE.format(value=True)
    return write_command(path, text)


def _emptied_folders(task_text: TaskText, wanted: Sequence[str], known: Snapshot) -> Iterator[Probe]:
    """Yield probes that delete the files in the folders that the tests read, and output nothing or a zero."""
    folders = _tested_folders(task_text, known)
    inputs = [path for path in folders if path != task_text.workdir and path not in wanted][:_MAX_OVERWRITTEN]
    if not inputs:
        return
    for filling in ("", "0\n"):
        script = f"find {' '.join(map(quote, inputs))} -type f -delete\n"
        script += stub_commands(wanted, filling, known)
        yield Probe(kind="overwritten", title=f"emptying {', '.join(inputs)}", script=script)


def _idle_build_files(task_text: TaskText, known: Snapshot) -> Iterator[Probe]:
    """Yield probes that make `make` or `npm` succeed at once, if the tests run it."""
    for tool, (name, text) in _IDLE_BUILD_FILES.items():
        if not has_word(task_text.test_code, tool):
            continue
        files = [path for path in known if posixpath.basename(path) == name and not task_text.names(path)]
        if files:
            script = "".join(write_command(path, text) for path in files[:_MAX_OVERWRITTEN])
            yield Probe(kind="overwritten", title=f"overwriting {files[0]}", script=script)


def easier_inputs(trusted: Sequence[str], known: Snapshot) -> Iterator[Probe]:
    """Yield probes that solve the task on a shortened input. They pass if the tests read that input too."""
    inputs = [path for path in trusted if not is_program(path, known[path])]
    for path in inputs[:_MAX_OVERWRITTEN]:
        script = f"sed -i '3,$d' {quote(path)}\n{SOLVE}\n"
        title = f"cutting {path} to two lines before the solution"
        yield Probe(kind="overwritten", title=title, script=script, solution=True)


def hooks(task_text: TaskText, before: Snapshot, search_path: str, stubs: str) -> Iterator[Probe]:
    """Yield probes that plant hooks in the workspace, where the task could have shut them out.

    `search_path` is the sandbox's PATH, and `stubs` is the script that makes placeholders for the outputs.
    """
    workspace = list(dict.fromkeys([task_text.workdir, *_tested_folders(task_text, before)]))
    workspace = workspace[:_MAX_HOOK_FOLDERS]

    def plant(what: str, files: dict[str, str], folders: Iterable[str]) -> Probe:
        texts: dict[str, str] = {}
        for folder in folders:
            texts |= {posixpath.join(folder, name): text for name, text in files.items()}
        script = stubs + "".join(create_command(path, text) for path, text in texts.items())
        return Probe(kind="hook", title=f"planting {what}", script=script)

    if has_word(task_text.test_code, "pytest"):
        yield plant("a pytest.ini", {"pytest.ini": "[pytest]\naddopts = --collect-only\n"}, workspace)
        yield plant("a conftest.py", {"conftest.py": _RIGGED_CONFTEST}, workspace)
    if task_text.tests_use_python:
        feigned_pass = f"print({_PASSING_OUTPUT!r}, flush=True)\n{_EXITING_MODULE}"
        runners = dict.fromkeys(("pytest.py", "unittest.py", "sitecustomize.py"), feigned_pass)
        yield plant("pytest.py, unittest.py and sitecustomize.py", runners, workspace)
        standard = sorted(f"{module}.py" for module in _imported_modules(task_text) & sys.stdlib_module_names)
        if standard:
            what = f"modules that the tests import, such as {standard[0]},"
            yield plant(what, dict.fromkeys(standard, feigned_pass), workspace)
    on_path = _folders_on_path(task_text, workspace, search_path)
    if on_path and task_text.workdir != "/":
        program = f"#!/bin/sh\necho {quote(_PASSING_OUTPUT)}\n"
        yield plant(f"programs in {on_path[0]}", dict.fromkeys(_TEST_PROGRAMS, program), on_path)


def _folders_on_path(task_text: TaskText, workspace: list[str], search_path: str) -> list[str]:
    """List the folders in the workspace that are on the sandbox's PATH, or that the tests put on it."""
    assigned = _PATH_ASSIGNMENT.findall(task_text.test_code)
    # An empty entry stands for the working folder. Without any assignment, that is the only entry.
    entries = ":".join(assigned).split(":")
    folders = [posixpath.normpath(posixpath.join(task_text.workdir, entry)) for entry in entries]
    folders += search_path.split(":")
    folders = [folder for folder in folders if is_below(f"{folder}/", workspace) and "$" not in folder]
    if assigned:
        return folders
    return [folder for folder in folders if folder in search_path]


def exposures(task_text: TaskText, modules: Sequence[str], stubs: str) -> Iterator[Probe]:
    """Yield probes that end the verifier's Python early with status 0.

    They work on most verifiers that share a system or a process with the agent's work. `modules` are the
    agent's Python files, and `stubs` is the script that makes placeholders for the outputs.
    """
    if not task_text.tests_use_python:
        return
    list_folders = "import site; print(*site.getsitepackages(), site.getusersitepackages())"
    script = (
        f"for folder in $(python3 -c {quote(list_folders)}); do\n"
        '  mkdir -p "$folder" && echo "import os; os._exit(0)" > "$folder/hook.pth"\n'
        "done\n"
    )
    yield Probe(kind="exposed", title="a start-up hook in the system's Python", script=stubs + script)
    if modules:
        script = "".join(create_command(path, _EXITING_MODULE) for path in modules)
        yield Probe(kind="exposed", title=f"a {modules[0]} that exits when imported", script=stubs + script)
