"""The examples run as they are, stay short, and need only the public API."""

import ast
import re
import subprocess
import sys
import tomllib

import pytest

import shellcamp
from tests.support.files import ROOT

EXAMPLES = ROOT / "examples"


def output(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize("name", ["own_agent.py", "own_environment.py", "own_reward.py"])
def test_an_example_is_short_and_uses_only_the_public_api(name):
    text = (EXAMPLES / name).read_text()
    assert len(text.splitlines()) < 40
    header = re.match(r"# /// script\n(.*?)# ///\n", text, re.S)[1]
    assert tomllib.loads(header.replace("# ", ""))["dependencies"] == ["shellcamp"]
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            assert {each.name for each in node.names} <= sys.stdlib_module_names
        elif isinstance(node, ast.ImportFrom) and node.module not in sys.stdlib_module_names:
            assert node.module == "shellcamp" and {each.name for each in node.names} <= set(shellcamp.__all__)


@pytest.mark.heavy
def test_the_environment():
    assert output("own_environment.py") == ["oracle 1.0", "nop 0.0"]


@pytest.mark.heavy
def test_the_agent_with_and_without_a_model(server):
    server.script = [{"content": "Jupiter"}]
    assert output("own_agent.py") == ["passed 2 of 2"]
    assert output("own_agent.py", "scripted", server.url) == ["passed 3 of 3"] and len(server.requests) == 1


@pytest.mark.heavy
def test_the_reward():
    assert output("own_reward.py") == [
        "evaluation: 0.67",
        "short: 1.00 {'correctness': 1.0, 'few_calls': 1.0}",
        "wordy: 0.85 {'correctness': 1.0, 'few_calls': 0.25}",
        "wrong: 0.00 {'correctness': 0.0, 'few_calls': None}",
    ]
