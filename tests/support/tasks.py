"""Small terminal tasks and questions."""

from pathlib import Path

import tomli_w

import shellcamp
from tests.support.files import write_files, write_jsonl

REWARD = "/logs/verifier/reward.txt"
BLANK_TASK = shellcamp.Task(name="t", family="t", digest="", instruction="", path=Path())


def passes_if(condition):
    """Return a verifier's script that gives reward 1 if a shell condition holds, and 0 otherwise."""
    return f"if {condition}; then echo 1 > {REWARD}; else echo 0 > {REWARD}; fi"


def write_task(folder, *, test=None, solve="touch done", instruction="Create done.", files=None, config=None):
    """Write a terminal task, which by default is to create the file `done`, and return its folder.

    `config` is merged into task.toml. `files` adds files, replaces them, or drops them with None.
    """
    settings = {"environment": {"docker_image": "base:1", "workdir": "/app", "network_mode": "no-network"}}
    for key, value in (config or {}).items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    contents = {
        "task.toml": tomli_w.dumps(settings),
        "instruction.md": instruction + "\n",
        "tests/test.sh": f"#!/bin/bash\n{test or passes_if('[ -f done ]')}\n",
        "solution/solve.sh": solve and f"#!/bin/bash\n{solve}\n",
    } | (files or {})
    return write_files(folder, contents)


def write_question(answer="42", **more):
    """Write a file with one question, and return its name. `more` holds further columns."""
    return str(write_jsonl("q.jsonl", {"question": "What is it?", "answer": answer} | more))
