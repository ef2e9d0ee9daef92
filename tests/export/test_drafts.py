"""An export appears whole or not at all."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from shellcamp.export import trajectories
from shellcamp.export.export import export
from tests.support.evaluation import evaluate
from tests.support.tasks import write_task

pytestmark = pytest.mark.heavy

# The export gets a signal when it has written its first file.
SIGNALLED = """
import os, sys
from shellcamp.cli.main import main
from shellcamp.export import trajectories
number, convert, calls = int(sys.argv.pop()), trajectories.trajectory, []
def trajectory(*arguments, **options):
    if calls:
        os.kill(os.getpid(), number)
    calls.append(1)
    return convert(*arguments, **options)
trajectories.trajectory = trajectory
main()
"""


@pytest.fixture(autouse=True)
def results(own_folder):
    evaluate(write_task("t"), "nop", "out", eval__attempts=3)


def files_below(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def test_a_signal_leaves_nothing_and_what_a_kill_hides_is_cleared():
    argv = [sys.executable, "-c", SIGNALLED, "export", "out", "--format=atif", "--out=to/atif"]
    assert subprocess.run([*argv, str(int(signal.SIGTERM))]).returncode
    assert files_below("to") == []
    assert subprocess.run([*argv, str(int(signal.SIGKILL))]).returncode
    assert os.listdir("to") == [".atif.partial"]
    assert len(export("out", "atif", "to/atif").files) == 3
    assert os.listdir("to") == ["atif"] and len(files_below("to/atif")) == 3


def test_a_full_disk_leaves_an_existing_folder_as_it_was(monkeypatch):
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    replies = iter([{}, {}])

    def two_and_no_more(*_, **__):
        if (reply := next(replies, None)) is None:
            raise OSError(28, "No space left on device")
        return reply

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(trajectories, "trajectory", two_and_no_more)
        export("out", "atif", "mine")
    assert files_below("mine") == ["notes.txt"]
    written = export("out", "atif", "mine").files
    assert files_below("mine") == sorted([*written, "notes.txt"])
