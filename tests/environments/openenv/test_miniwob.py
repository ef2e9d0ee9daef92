"""MiniWoB in real Chromium, through examples/miniwob_server.py and our OpenEnv client."""

import json
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from websockets.sync.client import connect

import shellcamp
from shellcamp.core.children import free_port
from tests.support.evaluation import stored
from tests.support.files import ROOT
from tests.support.processes import background_process, descendants, wait_until
from tests.support.services import lacking, need

pytestmark = [pytest.mark.heavy, pytest.mark.slow, pytest.mark.xdist_group("miniwob")]


@pytest.fixture(scope="module")
def miniwob(tmp_path_factory):
    """The server's port and process."""
    chromium, log = need("chromium-headless-shell"), tmp_path_factory.mktemp("miniwob") / "log"
    if not (uv := ROOT / ".venv-uv/bin/uv").exists():
        lacking("there is no .venv-uv; run `make peers`")
    port = free_port()
    script = [ROOT / "examples/miniwob_server.py", f"--port={port}", f"--chromium={chromium}", "--browsers=1"]
    with background_process([uv, "run", "--script", *script], log) as process:

        def listening():
            assert process.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listening, 600)
        yield port, process


@pytest.fixture
def ask(miniwob):
    with connect(f"ws://127.0.0.1:{miniwob[0]}/ws", proxy=None) as connection:

        def ask(kind, **data):
            connection.send(json.dumps({"type": kind, "data": data}))
            return json.loads(connection.recv(120))["data"]

        yield ask


def play(miniwob, server, replies, task, seed, page=None):
    """One episode with the recipe's agent and templates."""
    server.script = [{"content": reply} for reply in replies]
    family = {"reset": {"task_name": task}, "expect": {"url": f"/{page or task}.html"}}
    keys = {"model.name": "m", "model.base_url": server.url, "agent.max_turns": len(replies)}
    recipe = shellcamp.load_recipe("miniwob", keys | {"tasks.openenv.held_out": seed}).model_dump()
    recipe["tasks"]["openenv"]["families"] = {task: family}
    shellcamp.evaluate(f"http://127.0.0.1:{miniwob[0]}", shellcamp.Recipe(**recipe), "out")
    (rollout,) = stored("out")
    return rollout


@pytest.mark.parametrize(("reply", "reward"), [("click('18')", 1), ("click('12')", 0), ("click('99')", 0)])
def test_only_the_right_button_is_rewarded(miniwob, server, reply, reward):
    assert play(miniwob, server, [reply], "click-button", 1).reward == reward
    page = server.requests[0]["messages"][-1]["content"]
    assert "button 'cancel': click('18')" in page and page.endswith('Click on the "cancel" button.')
    assert "file:" not in page


def test_an_episode_of_two_steps(miniwob, server):
    rollout = play(miniwob, server, ["fill('14', 'Kanesha')", "click('15')"], "enter-text", 1)
    assert (rollout.reward, rollout.stop) == (1, "submitted")
    assert "value='Kanesha'" in server.requests[1]["messages"][-1]["content"]


def test_another_task_than_the_one_expected_is_never_scored(miniwob, server):
    rollout = play(miniwob, server, ["click('12')"], "focus-text", 1, page="click-button")
    assert rollout.reward is None and "plays another task" in rollout.error


def test_the_server_runs_no_code_and_opens_no_file(ask):
    assert "no task '../x'" in ask("reset", task_name="../x")["message"]
    first = ask("reset", task_name="enter-text", seed=1)["observation"]
    Path("secret").write_text("secret")
    secret, made = Path("secret").resolve(), Path("made").resolve()
    for action in (
        f"goto('{secret.as_uri()}')",
        f"upload_file('14', '{secret}')",
        f"open('{made}', 'w')",
        f"click(open('{made}', 'w'))",
        "new_tab()",
        "noop(1000)",
    ):
        answer = ask("step", action_str=action)
        assert answer["observation"]["last_action_error"] and not answer["done"]
        assert (answer["observation"]["url"], answer["observation"]["text"]) == (first["url"], first["text"])
    assert not made.exists()


def is_chromium(pid):
    try:
        return "chromium" in Path(f"/proc/{pid}/comm").read_text()
    except (FileNotFoundError, ProcessLookupError):  # It has ended since it was listed.
        return False


def test_a_browser_that_dies_gives_no_verdict_and_is_started_again(miniwob, ask):
    ask("reset", task_name="focus-text", seed=1)
    browsers = [pid for pid in descendants(miniwob[1].pid) if is_chromium(pid)]
    assert browsers
    for pid in browsers:  # The first may be only the script that started it.
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    answer = ask("step", action_str="click('12')")
    assert (answer["reward"], answer["done"]) == (None, True)
    ask("reset", task_name="focus-text", seed=1)
    assert ask("step", action_str="click('12')")["reward"] == 1
