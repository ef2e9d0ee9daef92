"""The clients of the commands that wait for one: `serve`, `view`, `mcp` and `shell`.

A client gets the command's process and the size of its input. It checks the answers, and ends the command.
"""

import json
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from websockets.sync.client import ClientConnection, connect

from wide.scripted_model import DRAFT, command_of_turn

Client = Callable[[Popen, int], None]
_SESSIONS = 16
"""How many episodes are played at once. `eval` plays as many."""


@contextmanager
def _address(server: Popen) -> Iterator[str]:
    """Yield the address that a server has printed, and then stop the server as Ctrl-C would."""
    yield json.loads(server.stdout.readline())["url"].rstrip("/")
    os.kill(server.pid, signal.SIGINT)


def _fetch(url: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    request = Request(url, data, {"content-type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=600) as response:
        return response.read().decode()


def _ask(session: ClientConnection, kind: str, **data: object) -> dict[str, Any]:
    session.send(json.dumps({"type": kind, "data": data}))
    reply = json.loads(session.recv(timeout=600))
    assert reply["type"] == "observation", reply
    return reply["data"]


def _play(server: Popen, tasks: int, act: Callable[[ClientConnection, str], None]) -> list[float]:
    """Play each task of `serve`, and return the rewards. `act` gets the session and the id of the task."""

    def play_share(first: int) -> list[float]:
        rewards = []
        with connect(f"{url.replace('http', 'ws')}/ws", proxy=None, compression=None) as session:
            for index in range(first, tasks, _SESSIONS):
                act(session, _ask(session, "reset", index=index)["observation"]["task_id"])
                rewards.append(_ask(session, "step", action_type="evaluate")["reward"])
        return rewards

    with _address(server) as url, ThreadPoolExecutor(_SESSIONS) as pool:
        return [reward for share in pool.map(play_share, range(min(tasks, _SESSIONS))) for reward in share]


def list_tasks(server: Popen, size: int) -> None:
    """Ask `serve` for all its tasks."""
    with _address(server) as url:
        assert _fetch(f"{url}/shellcamp/tasks", {"split": "all"}).count('"task_id"') == size


def solve_shell_tasks(server: Popen, size: int) -> None:
    """Solve each of the tasks of `inputs.shell_tasks`."""

    def act(session: ClientConnection, _: str) -> None:
        _ask(session, "step", action_type="exec", command=DRAFT["solution"])

    assert _play(server, size, act) == [1] * size


def solve_tool_tasks(server: Popen, size: int) -> None:
    """Make the gold calls of each tool task."""

    def act(session: ClientConnection, task: str) -> None:
        gold = Path(f"/proc/{server.pid}/cwd/input/{task}/gold.json")
        for name, arguments in json.loads(gold.read_bytes()):
            _ask(session, "step", type="call_tool", tool_name=name, arguments=arguments)

    assert _play(server, size, act) == [1] * size


def answer_questions(server: Popen, size: int) -> None:
    """Answer each question with 42."""

    def act(session: ClientConnection, _: str) -> None:
        _ask(session, "step", type="call_tool", tool_name="final_answer", arguments={"answer": "42"})

    assert None not in _play(server, size, act)


def long_episode(server: Popen, size: int) -> None:
    """Run `size` commands in one episode."""

    def act(session: ClientConnection, _: str) -> None:
        for turn in range(size):
            seen = _ask(session, "step", action_type="exec", command=command_of_turn(turn))["observation"]
            assert f"turn {turn}" in seen["output"], seen

    assert None not in _play(server, 1, act)


def browse(viewer: Popen, size: int) -> None:
    """Open the first page of `view` and the list of rollouts, and search for a text that none has."""
    with _address(viewer) as url:
        assert f"{size:,}" in _fetch(f"{url}/")
        assert "task-" in _fetch(f"{url}/rollouts?at=&reward=failed")
        assert ">0 found" in _fetch(f"{url}/rollouts?at=&text=in+no+rollout")


def type_commands(shell: Popen, size: int) -> None:
    """Type `size` commands into `shellcamp shell`."""
    for turn in range(size):
        shell.stdin.write(f"{command_of_turn(turn)}\n".encode())
        shell.stdin.flush()
        while f"line 10 of turn {turn}\n".encode() not in (line := shell.stdout.readline()):
            assert line, "the shell has ended"
    shell.stdin.write(b"exit\n")
    shell.stdin.close()


def call_over_mcp(server: Popen, size: int) -> None:
    """Call the tool `bash` of `shellcamp mcp` `size` times, over its standard streams."""

    def send(**message: object) -> None:
        server.stdin.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")
        server.stdin.flush()

    client = {"name": "benchmark", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    send(id="hello", method="initialize", params=hello)
    server.stdout.readline()
    send(method="notifications/initialized")
    for turn in range(size):
        call = {"name": "bash", "arguments": {"command": command_of_turn(turn)}}
        send(id=turn, method="tools/call", params=call)
        answer = server.stdout.readline().decode()
        assert f"turn {turn}" in answer, answer
    server.stdin.close()
