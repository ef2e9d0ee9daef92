"""The tools and mcp agents, and tools served to the official MCP client."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

import shellcamp
from shellcamp import AgentSettings, Message, Result, Score, Tool, ToolCall, Turn, serve_mcp
from shellcamp.agents.external_client import ExternalClientAgent
from shellcamp.agents.spec import make_agent
from shellcamp.agents.tools import fenced_calls, replies_for_calls
from shellcamp.core.errors import SandboxError
from shellcamp.core.records import Key
from shellcamp.environments.tools.reader import gold_calls
from shellcamp.export.export import export
from shellcamp.formats.chat_data import read_conversations
from shellcamp.models.recorder import RecordingModel
from shellcamp.recipe import SamplingSettings
from shellcamp.rollout.play import run_one
from tests.support.evaluation import evaluate, stored
from tests.support.processes import SHELLCAMP, wait_until
from tests.support.tasks import BLANK_TASK, passes_if, write_task

both = pytest.mark.parametrize("name", ["tools", "mcp"])


class Desk:
    instruction, warnings = "Add up.", ()

    def __init__(self, *more):
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
        self.tools = [Tool(name=n, description="Does it.", parameters=schema) for n in ("add", *more)]
        self.calls, self.busy = [], False

    async def call(self, tool, arguments, *, timeout=None):
        assert not self.busy
        self.calls.append((tool, arguments))
        if tool == "fail":
            raise SandboxError("/secret/path is lost")
        try:
            self.busy = True
            await asyncio.sleep(60 if tool == "hang" else 0.001)
        finally:
            await asyncio.sleep(0.001)
            self.busy = False
        return Result(
            output=str(len(self.calls)), exit_code=int("bad" in arguments), timed_out=tool == "slow"
        )

    async def grade(self):
        return [Score(name="reward", value=not self.busy)]

    async def start(self):
        pass

    close = start


class Script:
    def __init__(self, replies, native):
        self.replies, self.native_tools = list(replies), native

    async def respond(self, request):
        return Turn(reply=self.replies.pop(0) if len(self.replies) > 1 else self.replies[0])


def calling(*calls):
    made = [ToolCall(id=f"c{n}", name=name, arguments=given) for n, (name, given) in enumerate(calls)]
    return Message(role="assistant", tool_calls=made)


def saying(text):
    return Message(role="assistant", content=text)


async def roll(name, desk, *replies, native=True, **settings):
    settings = AgentSettings(name=name, **settings)
    model = RecordingModel(Script(replies, native), SamplingSettings(), settings, 0)
    return await run_one(
        BLANK_TASK, Key(task="t"), make_agent(settings), model, lambda _: desk, settings.timeout
    )


@both
async def test_each_call_of_a_reply_gets_its_observation(name):
    desk = Desk("slow")
    first = calling(("add", {"n": 1}), ("add", '{"n": '), ("ad", {}), ("add", {"bad": 1}), ("slow", ""))
    rollout = await roll(name, desk, first, saying("Done."))
    assert (rollout.stop, rollout.turns[0].tools) == ("submitted", tuple(desk.tools))
    assert desk.calls == [("add", {"n": 1}), ("add", {"bad": 1}), ("slow", {})]
    assert [(each.tool_call_id, each.content) for each in rollout.turns[1].messages] == [
        ("c0", "1"),
        ("c1", "Format error. The arguments of add must be one JSON object."),
        ("c2", "Format error. There is no tool 'ad'; did you mean 'add'?"),
        ("c3", "2\n[failed]"),
        ("c4", "3\n[stopped after 120 s]"),
    ]


@both
async def test_limits_are_graded_and_faults_are_not(name):
    limited = await roll(name, Desk(), calling(("add", {})), max_turns=2)
    slipping = await roll(name, Desk(), calling(("", "junk")))
    late = await roll(name, desk := Desk("hang"), calling(("hang", {})), timeout=2 if name == "mcp" else 0.5)
    assert [(each.stop, each.reward) for each in (limited, slipping, late)] == [
        ("max_turns", 1),
        ("format_errors", 1),
        ("timeout", 1),
    ]
    assert desk.calls == [("hang", {})]
    broken = await roll(name, Desk("fail"), calling(("fail", {})))
    assert (broken.reward, broken.error_kind, len(broken.turns)) == (None, "sandbox", 1)


async def test_arguments_that_mcp_cannot_carry_are_an_observation():
    deep = json.loads("[" * 240 + "]" * 240)
    odd = calling(*(("add", {"n": value}) for value in (float("nan"), "x" * (5 << 20), deep)))
    rollout = await roll("mcp", Desk(), odd, saying(""))
    assert rollout.stop == "submitted", rollout.error
    assert all("cannot carry" in each.content for each in rollout.turns[1].messages[:2])


async def test_the_answer_is_the_call_or_else_the_last_text():
    await roll("tools", desk := Desk("final_answer"), saying(" 42\n"))
    assert desk.calls == [("final_answer", {"answer": "42"})]
    replies = calling(("final_answer", {"bad": 1})), calling(("final_answer", {"answer": 7}), ("add", {}))
    await roll("tools", desk := Desk("final_answer"), *replies, saying("8"))
    assert desk.calls == [("final_answer", {"bad": 1}), ("final_answer", {"answer": 7})]


async def test_a_call_that_the_server_left_in_the_text_is_no_answer():
    replies = saying('<tool_call>{"name": "add"'), saying('<tool_call>{"name": "add"}</tool_call>')
    rollout = await roll("tools", desk := Desk("final_answer"), *replies, saying("2"))
    assert desk.calls == [("add", {}), ("final_answer", {"answer": "2"})]
    (slip,) = rollout.turns[1].messages
    assert slip.role == "user" and slip.content.startswith("Format error.")


@pytest.mark.parametrize("native", [True, False])
async def test_a_demonstration_makes_its_calls(native):
    calls = [("add", {"n": 'é ```\n```json\n"'}), ("add", {})]
    for wanted in (calls, [*calls, ("final_answer", {"answer": "2"})], []):
        replies = replies_for_calls(wanted, AgentSettings(), native)
        desk = Desk(*{name for name, _ in wanted} - {"add"})
        rollout = await roll("tools", desk, *replies, native=native, system="Be brief.")
        assert desk.calls == wanted and [turn.reply for turn in rollout.turns] == replies
        assert ('"name": "add"' in rollout.turns[0].messages[0].content) != native


def test_calls_are_found_in_fences():
    call = '{"name": "add", "arguments": {"n": 1}}'
    for text, names in {
        f"First:\r\n```JSON\r\n{call}\r\n```\r\nThen:\n```\n{call}```": ["add", "add"],
        f"```json {call} ```": ["add"],
        call: ["add"],
        f"```json\n[{call}, {call}]\n```": ["add", "add"],
        f"So:\n<tool_call>\n{call}\n</tool_call>": ["add"],
        "[1, 2]": [],
        '```json\n{"name": "add", "argu': [""],
        f"```python\n{call}\n```": [],
        "It is\n```\n42\n```": [],
    }.items():
        assert [each.name for each in fenced_calls(text)] == names, text


@asynccontextmanager
async def connected(url, token, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_server_gives_its_tools_only_and_only_for_its_token(mode):
    desk = Desk("fail")
    with pytest.raises(SandboxError, match="is lost"):
        async with serve_mcp(desk) as ours, serve_mcp(Desk()) as other:
            assert ours.url.startswith("http://127.0.0.1:")
            async with httpx2.AsyncClient(trust_env=False) as http:
                for headers in ({}, other.headers):
                    assert (await http.post(ours.url, json={}, headers=headers)).status_code == 401
            async with connected(ours.url, ours.token, mode=mode) as client:
                assert [tool.name for tool in (await client.list_tools()).tools] == ["add", "fail"]
                assert not (client.server_capabilities.resources or client.server_capabilities.prompts)
                sums = await asyncio.gather(*(client.call_tool("add", {"n": n}) for n in range(3)))
                hidden, failed = await client.call_tool("grade"), await client.call_tool("fail")
    assert sorted(each.content[0].text for each in sums) == ["1", "2", "3"]
    assert hidden.is_error and failed.is_error and "secret" not in failed.model_dump_json()
    assert [name for name, _ in desk.calls] == ["add", "add", "add", "fail"]


async def test_a_client_goes_through_the_steps_until_a_limit():
    class Steps(Desk):
        agent_seconds = None

        async def next_step(self):
            first, self.instruction = self.instruction == "Add up.", "Again."
            return first

    settings = AgentSettings(max_turns=3)
    visitor, desk = ExternalClientAgent(settings), Steps("read_task")
    model = RecordingModel(visitor, SamplingSettings(), settings, 0)
    work = asyncio.create_task(run_one(BLANK_TASK, Key(task="t"), visitor, model, lambda _: desk, None))
    work.add_done_callback(lambda _: visitor.close())
    results = [await visitor.call(n, {}) for n in ("add", "finish_task", "read_task_", "read_task", "add")]
    assert [results[n].output for n in (0, 2, 3)] == ["1", "Again.", "2"] and "is over" in results[4].output
    assert ((await work).stop, len(desk.calls)) == ("max_turns", 2)


def fence(name, arguments):
    return {"content": f"```json\n{json.dumps({'name': name, 'arguments': arguments})}\n```"}


@pytest.mark.heavy
def test_both_kinds_are_solved_exported_and_read_back(server):
    shellcamp.generate_tasks(Path("all"), count=1, kinds=["tools"])
    task = shellcamp.load_tasks("all")[0]
    Path("set").mkdir()
    task.path.rename("set/tool")
    Path("set/questions.csv").write_text("question,answer,file\nWhat is in it?,Lima,city.txt\n")
    Path("set/city.txt").write_text("lima")
    (question, task) = shellcamp.load_tasks("set")
    code = "final_answer(open('city.txt').read())"
    gold = [fence(*each) for each in gold_calls(task)]
    server.script = [fence("python", {"code": code}), *gold, {"content": "Done."}]
    model = {"model__name": "m", "model__base_url": server.url, "agent__format": "fenced"}
    report = evaluate("set", "tools", rollout__concurrency=1, agent__kinds__tools__name="mcp", **model)
    assert (report.passed, len(server.requests)) == (2, len(gold) + 2), report.rollouts
    files = [json.loads(Path("atif", n).read_text()) for n in export(Path("out"), "atif", Path("atif")).files]
    by_task = {each["extra"]["task"]: each for each in files}
    assert [by_task[each.name]["agent"]["name"] for each in (question, task)] == ["tools", "mcp"]
    assert "observation" in by_task[task.name]["steps"][2]
    direct, exported = ([each.messages for each in read_conversations(Path(p))] for p in ("out", "atif"))
    assert len(direct) == 2 and sorted(direct, key=len) == sorted(exported, key=len)


@pytest.mark.heavy
async def test_a_client_on_stdio_is_graded_even_if_it_kills_the_server(monkeypatch):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.05)
    monkeypatch.setattr("mcp.client.stdio.FORCE_KILL_TIMEOUT", 0.05)
    write_task("t", test="sleep 0.7; " + passes_if("[ -f done ]"))
    arguments = [*SHELLCAMP[1:], "mcp", "t", "--out", "out", "--image", "*=host"]
    program = StdioServerParameters(command=SHELLCAMP[0], args=arguments, env=dict(os.environ))
    async with Client(program) as client:
        assert [t.name for t in (await client.list_tools()).tools] == ["read_task", "bash", "finish_task"]
        assert (await client.call_tool("read_task")).content[0].text.strip() == "Create done."
        assert (await client.call_tool("bash", {"command": "touch done; echo hi; false"})).is_error
    wait_until(lambda: stored("out"), 30)
    (rollout,) = stored("out")
    assert (rollout.reward, rollout.stop) == (1, "client_left")
    assert rollout.turns[1].messages[0].content == "hi\n[failed]"


@pytest.mark.heavy
async def test_each_start_on_a_port_is_a_new_attempt_in_one_folder():
    Path("q.csv").write_text("id,question,answer\na,One?,1\nb,Two?,2\n")
    command = [*SHELLCAMP, "mcp", "q.csv", "--task", "b", "--port", "0", "--out", "out"]
    for call in (("read_task", {}), ("final_answer", {"answer": "2"})):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
            try:
                async with connected(**json.loads(program.stdout.readline())) as client:
                    assert not (await client.call_tool(*call)).is_error
                if call[0] == "read_task":
                    program.send_signal(signal.SIGINT)
                assert program.wait(60) == 0
            finally:
                program.kill()
    rows = shellcamp.report("out").rollouts
    assert [(row.task, row.attempt, row.reward) for row in rows] == [("b", 0, 0), ("b", 1, 1)]
