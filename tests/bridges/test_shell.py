"""`shellcamp shell`, apart from what tests/sandbox/test_conformance.py tries on each back end."""

import subprocess

import pytest

from tests.support.processes import SHELLCAMP
from tests.support.tasks import write_task

pytestmark = pytest.mark.heavy


def test_several_scores_are_shown_and_are_no_fault():
    write_task("t", test="""echo '{"a": 1, "b": 0}' > /logs/verifier/reward.json""")
    command = [*SHELLCAMP, "shell", "t", "--grade", "--image", "*=host"]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "a: 1.0\nb: 0.0" in done.stderr
