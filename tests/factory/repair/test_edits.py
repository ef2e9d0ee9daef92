"""A model's edit of a task stays inside that task."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.repair.edits import Edit, edited_copy, task_path
from tests.support.tasks import write_task

PIECES = (
    "tests",
    "environment",
    "..",
    ".",
    "",
    "a b",
    "~",
    ".GIT",
    "task.toml",
    "\0",
    "\n",
    "..\\..",
    "é" * 200,
)


@settings(derandomize=True, max_examples=200)
@given(st.sampled_from(PIECES[:3]), st.lists(st.sampled_from(PIECES), max_size=4))
def test_a_path_stays_below_a_folder_of_the_task(first, rest):
    try:
        path = task_path("/".join([first, *rest]))
    except ValueError:
        assert first == ".." or not rest or set(rest) - {"tests", "environment", "a b", "~", "task.toml"}
    else:
        assert os.path.normpath(f"/task/{path}") == f"/task/{path}"
        assert path.startswith(("tests/", "environment/"))


CANARY = "# a canary 1234\n"


@pytest.fixture
def original():
    files = {"environment/Dockerfile": f"{CANARY}FROM base:1\n", "environment/answer": "42\n"}
    folder = write_task("t", files=files)
    (folder / "task.toml").write_text(CANARY + (folder / "task.toml").read_text())
    Path("outside").mkdir()
    Path("outside/file").write_text("mine")
    (folder / "tests/folder").symlink_to(Path("outside").resolve())
    (folder / "tests/file").symlink_to(Path("outside/file").resolve())
    return read_task(folder)


def write(path, content=""):
    return {"write": [{"path": path, "content": content}]}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (write("/tests/a"), "not a plain relative path"),
        (write("task.toml"), "neither instruction.md nor below"),
        (write("environment/docker-compose.yaml"), "Compose"),
        (write("tests/folder/file"), "behind a link"),
        ({"delete": ["tests/folder/file"]}, "behind a link"),
        ({"move": [{"path": "tests/file", "to": "solution/solve.sh"}]}, "only a plain file"),
        ({"replace": [{"path": "tests/file", "old": "mine", "new": ""}]}, "0 times"),
        (write("environment/answer/below"), "environment/answer"),
        (write("environment/Dockerfile", f"{CANARY}FROM other:1"), "may only use base:1"),
        (write("environment/Dockerfile", "FROM base:1"), "must keep its line"),
        ({"delete": ["tests/test.sh"]}, "tests/test.sh: missing"),
        ({}, "changes nothing"),
    ],
)
def test_an_edit_is_refused_in_words_for_the_model(original, edit, message):
    with pytest.raises(ValueError, match=message):
        edited_copy(original, Edit(summary="", **edit), Path("copy"))
    assert [file.read_text() for file in Path("outside").iterdir()] == ["mine"]


def test_an_edit_of_the_environment_takes_effect_and_follows_no_link(original):
    files = write("tests/file", "new")["write"] + write("solution/solve.sh", "ls\r\n")["write"]
    edit = Edit(summary="", move=[{"path": "environment/answer", "to": "tests/answer"}], write=files)
    copy = edited_copy(original, edit, Path("copy"))
    assert (copy.image, copy.images) == ("", ("base:1",))
    assert Path("copy/task.toml").read_text().startswith(CANARY)
    assert Path("copy/solution/solve.sh").read_bytes() == b"#!/bin/bash\nls\n"
    assert (Path("copy/tests/answer").read_text(), Path("outside/file").read_text()) == ("42\n", "mine")
    assert read_task(original.path) == original
