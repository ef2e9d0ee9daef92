"""Tasks, a scripted chat server and the command line, for tests."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tomli_w

import shellcamp
from shellcamp.sandbox.backend import open_cache
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.rewards import TrainingReward

HOST = {"sandbox.images": {"*": "host"}}
SHELLCAMP = [sys.executable, "-m", "shellcamp"]
REWARD = "/logs/verifier/reward.txt"


def passes_if(condition):
    return f"if {condition}; then echo 1 > {REWARD}; else echo 0 > {REWARD}; fi"


def write_task(folder, *, test=None, solve="touch done", instruction="Create done.", files=None, config=None):
    settings = {"environment": {"docker_image": "base:1", "workdir": "/app", "network_mode": "no-network"}}
    for key, value in (config or {}).items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    contents = {
        "task.toml": tomli_w.dumps(settings),
        "instruction.md": instruction + "\n",
        "tests/test.sh": f"#!/bin/bash\n{test or passes_if('[ -f done ]')}\n",
        "solution/solve.sh": solve and f"#!/bin/bash\n{solve}\n",
    } | (files or {})
    for name, text in contents.items():
        if text is not None:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
    return Path(folder)


def evaluate(tasks, agent="oracle", out="out", **settings):
    """Dotted keys are spelt with two underscores."""
    overrides = HOST | {"agent.name": agent} | {k.replace("__", "."): v for k, v in settings.items()}
    return shellcamp.evaluate(tasks, shellcamp.load_recipe(None, overrides), out)


def grade(agent="oracle", on=None, **task):
    """The one rollout of a new task. `on` is a back end's settings."""
    out = f"out{len(list(Path().glob('out*'))) or ''}"
    evaluate(write_task("t", **task), agent, out, **on or {})
    (rollout,) = stored(out)
    return rollout


@contextmanager
def private_cache(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHELLCAMP_CACHE", str(folder))
        yield
        open_cache().builders["native"].tidy()
        # An ordinary user cannot just delete the layers.
        native = [entry.image.id for entry in open_cache().entries() if entry.backend == "native"]
        for image in dict.fromkeys(native):
            open_cache().builders["native"].remove(image)


def stored(folder):
    return list(RolloutStore(Path(folder, "rollouts")))


def paid(group, **rl):
    """The training rewards of a group, under these keys of `[rl]`."""
    task = shellcamp.Task(name="t", family="t", digest="", instruction="", path=Path())
    reward = TrainingReward(shellcamp.Recipe(rl=rl), Path("judgements"))
    return [payment.total for _, payment in asyncio.run(reward(task, group))]


def cli(*arguments):
    return subprocess.run([*SHELLCAMP, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def running(marker):
    return subprocess.run(["pgrep", "-f", marker], capture_output=True).returncode == 0


def call(command):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    return {"content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]}


class FakeServer(ThreadingHTTPServer):
    """Answers from `script`: a message, or a status with a body. The last entry repeats."""

    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.script, self.requests, self.headers = [], [], []
        self.url = f"http://{address}:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")

    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        server.headers.append(dict(self.headers))
        entry = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        if isinstance(entry, dict):
            choice = {"message": {"role": "assistant"} | entry, "finish_reason": "stop"}
            entry = 200, json.dumps({"choices": [choice], "usage": {"completion_tokens": 10}})
        self.send_response(entry[0])
        self.send_header("content-length", str(len(entry[1].encode())))
        self.end_headers()
        self.wfile.write(entry[1].encode())

    def log_message(self, *_):
        pass
