"""A child process gets its arguments whole, and ends with its owner."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shellcamp.core.children import Child, TetheredProcess
from tests.support.processes import wait_until

SPAWNS = ["bash", "-c", "sleep 600 & echo $! > pid; wait"]


def alive():
    status = Path(f"/proc/{Path('pid').read_text().strip()}/status")
    try:
        return "zombie" not in status.read_text()
    except (FileNotFoundError, ProcessLookupError):  # The second means that it ended during the read.
        return False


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
@pytest.mark.parametrize("start", ["Child({}, m.Path('log'))", "TetheredProcess({}, grace_seconds=5)"])
def test_it_ends_when_its_owner_is_killed(start):
    code = f"import time, {Child.__module__} as m; c = m.{start.format(SPAWNS)}; time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", code]) as owner:
        wait_until(started)
        assert alive()
        owner.kill()
    wait_until(lambda: not alive())


STUBBORN = ["bash", "-c", "trap '' TERM; sleep 600 & echo $! > pid; wait"]


def test_a_tethered_process_has_its_own_streams_and_status():
    Path("rc").write_text("echo from a start-up file")
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    argv = ["sh", "-c", 'read line; echo "$line $0"; echo warned >&2; kill -9 $$', "a 'b' $c"]
    with TetheredProcess(argv, grace_seconds=0, env=os.environ | {"BASH_ENV": "rc"}, **streams) as process:
        assert process.communicate(b"said\n") == (b"said a 'b' $c\n", b"warned\n")
    assert process.returncode == 137


@pytest.mark.parametrize(("program", "status"), [("true", 0), ("false", 1), ("/no/such/program", 127)])
def test_the_tether_adds_nothing_to_the_output_of_a_quick_program(program, status):
    for _ in range(30):
        with TetheredProcess([program], grace_seconds=0, stderr=subprocess.PIPE) as process:
            lines = process.communicate()[1].decode().splitlines()
        assert process.returncode == status
        assert [program in line for line in lines] == ([True] if status == 127 else [])


def test_the_tether_needs_nothing_of_the_programs_environment():
    argv = [sys.executable, "-Sc", "import os; print(os.environ['PATH'], 'PWD' in os.environ)"]
    with TetheredProcess(argv, grace_seconds=0, env={"PATH": "/nowhere"}, stdout=subprocess.PIPE) as process:
        assert process.communicate()[0] == b"/nowhere False\n"


def test_a_tethered_process_that_ignores_sigterm_is_killed_with_its_children():
    with TetheredProcess(STUBBORN, grace_seconds=0):
        wait_until(started)
        assert alive()
    wait_until(lambda: not alive())


def test_a_tethered_process_may_be_stopped_at_once():
    for _ in range(20):
        with TetheredProcess(["sleep", "600"], grace_seconds=0) as process:
            pass
        assert process.returncode in (137, 143)
