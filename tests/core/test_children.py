"""A child process gets its arguments whole, and ends with its owner."""

import subprocess
import sys
from pathlib import Path

import pytest

from shellcamp.core.children import Child
from tests.support.processes import wait_until

SPAWNS = ["bash", "-c", "sleep 600 & echo $! > pid; wait"]


def alive():
    status = Path(f"/proc/{Path('pid').read_text().strip()}/status")
    return status.exists() and "zombie" not in status.read_text()


def started():
    return Path("pid").exists() and Path("pid").read_text()


@pytest.mark.heavy
def test_arguments_environment_and_status_pass_through_a_launcher(tmp_path):
    argv = ["bash", "-c", 'printf "%s|%s|%s" "$0" "$WORD" "$HOST"; exit 3', "a 'b' $c"]
    child = Child(argv, tmp_path / "log", env={"WORD": "x\n$(y)"}, host="n1", launcher=["env", "HOST={host}"])
    wait_until(lambda: child.status is not None)
    assert child.status == 3 and child.tail() == "a 'b' $c|x\n$(y)|n1"
    child.close()


def test_closing_ends_the_programs_children_too(tmp_path):
    child = Child(SPAWNS, tmp_path / "log")
    wait_until(started)
    assert alive()
    child.close()
    wait_until(lambda: not alive())


@pytest.mark.heavy
def test_it_ends_when_its_owner_is_killed():
    code = f"import time, {Child.__module__} as m; c = m.Child({SPAWNS}, m.Path('log')); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", code]) as owner:
        wait_until(started)
        assert alive()
        owner.kill()
    wait_until(lambda: not alive())
