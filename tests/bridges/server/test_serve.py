"""`shellcamp serve`."""

import json
import os
import signal
import socket
import subprocess
from contextlib import closing

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus

from shellcamp import InputError
from shellcamp.bridges.server.access import TOKEN
from shellcamp.bridges.server.command import TaskServer
from tests.support.processes import cli, running, unique_sleep, wait_until
from tests.support.served import serving
from tests.support.shop import write_tool_task
from tests.support.tasks import REWARD, passes_if, write_task

pytestmark = pytest.mark.heavy

SECRET = "hidden-4711"
NAMES = ["broken", "hasty", "plain", "shop_t1", "silent", "steps", "unstartable", "capital", "wreckable"]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    write_task(
        root / "plain", test=f"echo {SECRET}; {passes_if('[ -f done ]')}", solve=f"touch done # {SECRET}"
    )
    write_task(root / "silent", test=f"echo {SECRET}")
    write_task(root / "wreckable", test=f"echo {SECRET}; [ -f wreck ] || echo 1 > {REWARD}")
    write_task(root / "hasty", config={"agent": {"timeout_sec": 2}})
    write_task(root / "broken", files={"task.toml": "["})
    check = {"command": f"echo {SECRET}; false", "retries": 1}
    write_task(root / "unstartable", config={"environment": {"healthcheck": check}})
    files = {"instruction.md": None}
    for name in "abc":
        files[f"steps/{name}/instruction.md"] = f"Create {name}."
        files[f"steps/{name}/tests/test.sh"] = passes_if(f"[ -f {name} ]")
    steps = [{"name": "a"}, {"name": "b", "agent": {"timeout_sec": 0.3}}, {"name": "c"}]
    write_task(root / "steps", files=files, config={"steps": steps})
    write_tool_task(root / "shop_t1")
    (root / "words").mkdir()
    row = {"task_id": "capital", "question": "Which city?", "answer": SECRET}
    (root / "words/questions.jsonl").write_text(json.dumps(row))
    return root


@pytest.fixture(scope="module")
def served(tasks):
    with serving(tasks) as server:
        yield server
        assert server.process.poll() is None and "Traceback" not in server.log


@pytest.fixture
def client(served, tasks):
    with served.client() as each:
        yield each
    assert not [word for word in (SECRET, str(tasks), "31337") if word in each.heard]


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, trust_env=False, timeout=60) as client:
        yield client


def verdict(reply):
    return reply["reward"], reply["done"]


def test_a_terminal_episode_ends_with_its_verdict(client):
    first = client.reset("plain", episode_id="mine")
    assert (first["instruction"].strip(), verdict(first)) == ("Create done.", (None, False))
    assert [tool["name"] for tool in first["info"]["tools"]] == ["bash"]
    assert client.act("exec", "ls -A /tests /solution 2>/dev/null | grep -c sh")["output"] == "0\n"
    failed = client.act("exec", "cd /tmp; word=né; (exit 3)")
    assert (failed["success"], failed["info"]["exit_code"], verdict(failed)) == (False, 3, (None, False))
    assert client.call("bash", command="echo $PWD $word; touch /app/done")["result"]["data"] == "/tmp né\n"
    state = client.ask("state")
    assert (state["episode_id"], state["step_count"], state["task_id"]) == ("mine", 3, "plain")
    assert verdict(client.act("evaluate")) == (1, True)
    late = client.act("exec", "cat /tests/test.sh")
    assert (late["success"], late["output"], verdict(late)) == (False, "", (None, True))
    assert verdict(client.act("evaluate")) == (1, True)
    assert client.act("close")["success"]
    client.reset("plain")
    assert verdict(client.act("evaluate")) == (0, True)
    client.reset("plain")
    assert verdict(client.act("close")) == verdict(client.act("evaluate")) == (None, True)


def test_a_list_of_files_that_outgrows_the_sandboxs_socket_is_graded(client):
    client.reset("plain")
    assert client.act("exec", "touch done $(seq -f %0250g 3000)")["success"]
    assert verdict(client.act("evaluate")) == (1, True)


def test_an_episode_on_docker(tasks, debian, dockerd):
    with serving(tasks / "plain", "--sandbox=docker", image=debian) as server, server.client() as client:
        client.reset()
        assert client.act("exec", "touch done; ls /.dockerenv")["output"] == "/.dockerenv\n"
        assert verdict(client.act("evaluate")) == (1, True)


def test_files_and_commands_in_the_background(client):
    client.reset("plain")
    text = "it's $HOME `x` \\n %s\r\né\n\n"
    client.act("exec", "export WHO=me; cd /tmp")
    assert client.act("write_file", file_path="-a b/c", content=text)["success"]
    assert client.act("exec", "cat '/tmp/-a b/c'")["output"] == text
    assert not client.act("write_file", file_path="/tmp")["success"]
    asking = 'read line; echo "$WHO $PWD $line" >&2; exit 4'
    assert client.act("exec", asking, block=False, session_id="s")["info"]["running"]
    assert not client.act("exec", "true", block=False, session_id="s")["success"]
    output = client.act("write", "hello", session_id="s")["output"]
    ended = client.act("wait", session_id="s", wait_seconds=30)
    assert (output + ended["output"], ended["info"]["exit_code"]) == ("me /tmp hello\n", 4)
    name = client.act("exec", command := unique_sleep(), block=False)["session_id"]
    wait_until(lambda: running(command))
    assert client.act("view", session_id=name)["info"]["running"]
    assert client.act("kill", session_id=name)["success"] and not running(command)
    assert not client.act("view", session_id=name)["success"]


def test_a_tool_task_and_a_question(client):
    tools = client.reset("shop_t1")["info"]["tools"]
    assert tools == client.ask("step", type="list_tools")["tools"]
    assert [tool["name"] for tool in tools] == ["add", "calculate"]
    assert client.act("exec", "ls")["code"] == "VALIDATION_ERROR"
    assert client.call("secret")["error"]["error_type"] == "tool_not_found"
    assert client.call("add")["error"]["error_type"] == "execution_error"
    assert verdict(client.call("add", name="nut")) == (None, False)
    assert verdict(client.act("evaluate")) == (1, True)
    client.reset("capital")
    assert client.call("python", code="6 * 7")["result"]["data"].strip() == "42"
    assert verdict(client.call("final_answer", answer="Rome")) == (0, True)
    assert verdict(client.call("final_answer", answer=SECRET)) == (None, True)
    client.reset("capital")
    assert verdict(client.call("final_answer", answer=SECRET)) == (1, True)


def test_no_verdict_is_null_and_damage_is_zero(client, served):
    client.reset("silent")
    client.act("exec", "touch done")
    reply = client.act("evaluate")
    assert (verdict(reply), reply["success"]) == ((None, True), False)
    assert "silent has no verdict" in served.log
    client.reset("wreckable")
    client.act("exec", "touch wreck")
    assert verdict(client.act("evaluate")) == (0, True)
    for name in ("broken", "unstartable"):
        assert client.reset(name)["code"] == client.act("evaluate")["code"] == "EXECUTION_ERROR"


def test_a_pass_that_tampered_earns_nothing(client):
    client.reset("plain")
    client.act(
        "exec", "touch done /conftest.py; echo exit > /usr/local/bin/python3; chmod +x /usr/local/bin/*"
    )
    last = client.act("evaluate")
    assert verdict(last) == (0, True)
    assert last["info"] == {"tests_passed": False, "tampered": True, "verifier_reward": 1}


def test_the_time_limit_holds_in_a_command_and_in_silence(client):
    client.reset("hasty")
    assert verdict(client.act("exec", "touch done; sleep 100")) == (1, True)
    client.reset("hasty")
    client.act("exec", f"({unique_sleep()}; touch done) &")
    wait_until(lambda: client.ask("step", type="list_tools")["done"])
    assert verdict(client.act("evaluate")) == (0, True)
    client.reset("hasty")
    client.act("exec", f"touch done; {(command := unique_sleep())} &")
    wait_until(lambda: not running(command))
    assert client.act("evaluate")["reward"] == 1


def test_only_evaluate_goes_on_to_the_next_step(client):
    assert client.reset("steps")["instruction"].strip() == "Create a."
    client.act("exec", "touch a")
    second = client.act("evaluate")
    assert (second["instruction"].strip(), second["info"]["step"]) == ("Create b.", 2)
    assert verdict(second) == verdict(client.act("exec", "sleep 100")) == (None, False)
    late = client.act("exec", "touch b")
    assert "time" in late["error"] and late["instruction"] == second["instruction"]
    assert client.act("evaluate")["instruction"].strip() == "Create c."
    assert client.act("exec", "touch c; ls")["output"] == "a\nc\n"
    assert verdict(last := client.act("evaluate")) == (pytest.approx(2 / 3), True)
    assert last["info"] == {
        "tests_passed": False,
        "tampered": False,
        "all_steps": last["reward"],
        "verifier_reward": last["reward"],
    }


def test_choosing_a_task(client, http):
    assert "did you mean 'plain'" in client.reset("plian")["message"]
    for wrong in ({"task_id": "../plain"}, {"task_id": ""}, {"index": 99}, {"task_path": "/"}, {"seed": "x"}):
        assert client.ask("reset", **wrong)["code"] == "VALIDATION_ERROR"
    assert [client.reset(seed=seed)["task_id"] for seed in (1, 9, 6)] == ["plain", "plain", "capital"]
    assert [client.reset()["task_id"] for _ in range(2)] == ["hasty", "plain"]
    assert http.post("/reset", json={"index": 7}).json()["observation"]["task_id"] == "capital"
    assert "/ws" in http.post("/step", json={"action": {"command": "ls"}}).json()["detail"]


def test_discovery_hides_what_grades(http, tasks):
    (name,) = http.get("/list_environments").json()
    split = {"split": http.get(f"/{name}/splits").json()[0]["name"]}
    listed = http.post(f"/{name}/tasks", json=split)
    rows = listed.json()["tasks"]
    assert [row["task_id"] for row in rows] == NAMES
    assert rows[0].keys() == {"task_id", "index", "kind", "family", "instruction", "digest"}
    assert rows[2]["digest"] and not rows[7]["digest"]
    assert SECRET not in listed.text and str(tasks) not in listed.text
    assert http.post(f"/{name}/num_tasks", json=split).json() == {"num_tasks": len(NAMES)}
    assert http.post(f"/{name}/task", json=split | {"index": 2}).json() == {"task": rows[2]}
    assert http.post(f"/{name}/task_range", json=split | {"start": -2}).json() == {"tasks": rows[-2:]}
    assert http.post(f"/{name}/tasks", json={"split": "train"}).status_code == 400
    assert http.post("/other/tasks", json=split).status_code == 404


def test_bad_messages_get_an_error_and_the_episode_goes_on(client, http):
    assert client.act("exec", "ls")["code"] == "EXECUTION_ERROR"
    client.reset("plain")
    client.act("exec", "touch done")
    codes = {
        "INVALID_JSON": ["", "{", b"\xff", "[" * 100_000],
        "UNKNOWN_TYPE": ["{}", '{"type": []}'],
        "VALIDATION_ERROR": ["[]", '{"type": "step"}', '{"type": "step", "data": {"comand": "ls"}}'],
    }
    for code, texts in codes.items():
        for text in texts:
            client.socket.send(text)
            assert client.hear()["data"]["code"] == code, text[:50]
    assert client.act("exec", "echo \ud800")["output"] == "?\n"
    assert client.ask("state")["last_command"] == "echo \ud800"
    assert client.act("evaluate")["reward"] == 1
    assert http.post("/mcp", content=b"{").json()["error"]["code"] == -32700
    assert http.post("/mcp", content=bytes(4 << 20) + b" ").status_code == 413
    with pytest.raises(ConnectionClosed):
        client.act("exec", "x" * (4 << 20))


KEYS = "type action_type command tool_name arguments timeout task_id seed jsonrpc method params id name"
WORDS = ["call_tool", "list_tools", "evaluate", "final_answer", "2.0", "tools/call", "\ud800", ""]
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(WORDS),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=6,
)


@pytest.mark.slow
def test_any_message_gets_one_reply(served):
    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(["step", "state", "mcp"]), VALUES)
    def check(kind, data):
        client.reset("capital")
        client.socket.send(json.dumps({"type": kind, "data": data}))
        reply = client.hear()
        assert reply["type"] != "error" or reply["data"]["code"] == "VALIDATION_ERROR"

    with served.client() as client:
        check()


@pytest.mark.parametrize("how", ["drop", "reset", "close"])
def test_a_sandbox_ends_with_its_episode(client, how):
    client.reset("plain")
    client.act("exec", f"setsid {(command := unique_sleep())} &")
    wait_until(lambda: running(command))
    if how == "drop":
        client.tell("step", command=unique_sleep())
        client.socket.socket.shutdown(socket.SHUT_RDWR)
    else:
        client.tell(how, task_id="capital")
    wait_until(lambda: not running(command), 30)


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://site.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}]
)
def test_web_pages_are_kept_out(served, http, headers):
    assert http.post("/reset", headers=headers).status_code == 403
    assert http.get("/schema", headers={"Host": "site.example"}).status_code == 403
    with pytest.raises(InvalidStatus), served.client(additional_headers=headers):
        pass


def test_the_token_the_cap_the_idle_limit_and_a_signal(tasks):
    with serving(tasks / "plain", "--max-connections=1", "--idle-timeout=1", token="s3cret") as served:
        good = {"additional_headers": {"Authorization": "Bearer s3cret"}}
        with httpx.Client(base_url=served.url, trust_env=False) as http:
            assert [http.get(path).status_code for path in ("/health", "/schema")] == [200, 401]
            statuses = [http.get("/schema", auth=("any", word)).status_code for word in ("s3cret", "s3cre")]
            assert statuses == [200, 401]
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            with pytest.raises(InvalidStatus), served.client(additional_headers=headers):
                pass
        for _ in range(5):  # A place is free as soon as its client has left.
            with served.client(**good) as client:
                assert client.reset()["success"]
        with served.client(**good) as client:
            client.reset()
            client.tell("step", command=f"{(command := unique_sleep())} & sleep 1.3; echo slept")
            with served.client(**good) as other:
                assert other.hear()["data"]["code"] == "CAPACITY_REACHED"
            assert client.hear()["data"]["observation"]["output"] == "slept\n"
            assert "idle" in client.hear()["data"]["message"] and not running(command)
        with served.client(**good) as client:
            client.reset()
            client.tell("step", command=command)
            wait_until(lambda: running(command))
            served.process.send_signal(signal.SIGINT)
            assert served.process.wait(60) == 0 and not running(command)
            assert client.hear()["data"]["code"] == "SESSION_ERROR"
        assert "Traceback" not in served.log and "s3cret" not in served.log


def test_bad_options_are_refused(served, tasks, monkeypatch):
    monkeypatch.delenv(TOKEN, raising=False)
    taken = int(served.url.rpartition(":")[2])
    for arguments, words in [
        (("0.0.0.0", 0, 1, 1), TOKEN),
        (("", 0, 1, 1), TOKEN),
        (("127.0.0.1", taken, 1, 1), "pick another"),
        (("127.0.0.1", 0, 10**9, 1), "ulimit"),
        (("127.0.0.1", 0, 1, 0), "--idle-timeout"),
    ]:
        with pytest.raises(InputError, match=words), closing(TaskServer(*arguments)):
            pass
    done = cli("serve", tasks / "broken", "--port", 0)
    assert done.returncode == 2 and "task.toml" in done.stderr and "Traceback" not in done.stderr


REAL_CLIENTS = """
import asyncio, sys, httpx
from openenv.cli._validation import validate_running_environment
from openenv.core import GenericEnvClient
from openenv.core.env_server import types
from openenv.core.env_server.mcp_types import CallToolAction, ListToolsAction
from openenv.core.mcp_client import MCPToolClient

url = sys.argv[1]
report = validate_running_environment(url)
assert report["passed"], report
types.SchemaResponse(**httpx.get(url + "/schema").json())
types.EnvironmentMetadata(**httpx.get(url + "/metadata").json())
types.ResetResponse(**httpx.post(url + "/reset", json={"task_id": "capital"}).json())

with GenericEnvClient(url).sync() as env:
    assert "Create done" in env.reset(task_id="plain").observation["instruction"]
    assert env.step({"action_type": "exec", "command": "touch done; ls"}).observation["output"] == "done\\n"
    assert env.state()["step_count"] == 1
    result = env.step({"action_type": "evaluate"})
    print(result.reward, result.done)
    env.reset(task_id="silent")
    print(env.step({"action_type": "evaluate"}).reward)

async def main():
    async with MCPToolClient(url) as env:
        await env.reset(task_id="shop_t1")
        print(*(tool.name for tool in await env.list_tools()))
        assert len((await env.step(ListToolsAction())).observation.tools) == 2
        assert (await env.step(CallToolAction(tool_name="add"))).observation.error
        try:
            await env.call_tool("nothing")
        except RuntimeError as error:
            assert "no tool" in str(error)
        print((await env.call_tool("read_task")).strip())
        assert await env.call_tool("calculate", expression="6 * 7") == "42"
        await env.step(CallToolAction(tool_name="add", arguments={"name": "nut"}))
        print(await env.call_tool("finish_task"))

asyncio.run(main())
"""


def test_the_real_clients_play_whole_episodes(served, peers_python):
    env = os.environ | {"NO_PROXY": "127.0.0.1", "GRADIO_ANALYTICS_ENABLED": "False"}
    command = [peers_python, "-c", REAL_CLIENTS, served.url]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    lines = ["1.0 True", "None", "add calculate read_task finish_task", "Stock a nut.", "Reward: 1"]
    assert done.stdout.splitlines() == lines, done.stderr


def test_a_session_over_http_alone(http, served):
    def rpc(method, **params):
        reply = http.post("/mcp", json={"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).json()
        return reply.get("result") or reply["error"]

    session = rpc("openenv/session/create", task_id="capital")
    answer = {"name": "final_answer", "arguments": {"answer": SECRET}}
    assert "session_id" in rpc("tools/call", **answer)["message"]
    assert verdict(last := rpc("tools/call", **answer, **session)) == (1, True)
    assert last["info"] == {"tests_passed": True, "tampered": False, "verifier_reward": 1}
    assert rpc("openenv/session/close", **session)["closed"]
    assert "no such session" in rpc("tools/list", **session)["message"]
    assert rpc("tools/list", task_id="shop_t1")["tools"][0]["inputSchema"]["required"] == ["name"]
    assert rpc("resources/list")["code"] == -32601
    with served.client("/mcp") as client:
        request = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": answer | {"task_id": "capital"},
        }
        client.socket.send(json.dumps(request))
        assert verdict(client.hear()["result"]) == (1, True)
