"""Our client, against servers built with the real `openenv` package."""

import asyncio
import json
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import shellcamp
from shellcamp.agents.spec import spec_named
from shellcamp.core.errors import InputError
from shellcamp.core.openenv import Remote
from shellcamp.environments.openenv.environment import OpenEnvEnvironment
from shellcamp.environments.openenv.pool import ConnectionPools
from shellcamp.rollout.runner import Runner
from shellcamp.runs.task_sets import prepare_tasks
from tests.support.chat_server import call, tool_call
from tests.support.evaluation import evaluate, stored, unused_out

pytestmark = pytest.mark.heavy


def counts(url):
    """Since the last call."""
    return httpx.get(f"{url}/counts", trust_env=False).json()


@pytest.fixture
def play(openenv_url, server):
    """The one rollout of a model with these replies. Text is an action, unless the model calls tools."""

    def play(path, *replies, agent="tools", more=None, **openenv):
        texts = all(isinstance(reply, str) for reply in replies)
        server.script = [{"content": each} if isinstance(each, str) else each for each in (*replies, "")]
        server.requests.clear()
        settings = {"model.name": "m", "model.base_url": server.url, "rollout.retries": 0}
        settings["tasks.openenv"] = {"held_out": 7} | openenv
        if "format" in spec_named(agent).keys:
            settings["agent.format"] = "fenced" if texts else "tools"
        out = unused_out()
        evaluate(f"{openenv_url}/{path}", agent, out, **settings | (more or {}))
        return stored(out)[0]

    return play


def said(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


def test_one_string_is_the_whole_reply_and_blobs_stay_out(play, server):
    rollout = play("guess", "earn 0", "```\n7\n```", "never sent")
    assert (rollout.key.task, rollout.reward, rollout.stop) == ("Guess/7", 1, "submitted")
    assert said(server)[1:] == ["goal: Say 7.\npage: guess", "earn 0", "page: noted"]
    assert "a number" in said(server)[0]
    play("guess", "earn 0", instruction="Now: {goal}", observation="{page}!", more={"agent.system": ""})
    assert said(server) == ["Now: Say 7.", "earn 0", "noted!"]


def test_tools_come_from_the_schema_and_tasks_from_the_list(openenv_url, server):
    server.script = [tool_call("step", x=-1), tool_call("step", x=10), tool_call("step", x=10)]
    settings = {"model.name": "m", "model.base_url": server.url, "rollout.concurrency": 1}
    report = evaluate(f"{openenv_url}/listed".replace("http", "ws") + "/ws", "tools", **settings)
    assert {row.task: row.reward for row in report.rollouts} == {"test-0": 1, "test-1": 0, "test-2": 0}
    (offered,) = server.requests[0]["tools"]
    assert set(offered["function"]["parameters"]["properties"]) == {"x", "y"}
    assert server.requests[1]["messages"][-1]["content"].startswith(
        "Invalid action: x: Input should be greater"
    )
    assert not any("secret" in file.read_text() for file in Path("out").rglob("*.json"))


@pytest.mark.parametrize("path", ["adder", "adder/mcp", "both/mcp"])
def test_an_mcp_environment_offers_its_own_tools(play, server, path):
    closing = {"closing_action": {"text": "grade"}} if "both" in path else {}
    rollout = play(
        path, tool_call("add", a="x"), tool_call("add", a=7, b=2), tool_call("submit", total=9), **closing
    )
    assert rollout.reward == 1, rollout.error
    assert [each["function"]["name"] for each in server.requests[0]["tools"]][:2] == ["add", "submit"]
    assert said(server)[1] == "task: Submit 7 plus 2." and said(server)[5] == "9"
    assert [each.failed for each in rollout.calls] == [True, False, False]


@pytest.mark.slow
def test_the_code_agent_stops_where_the_episode_does(play, openenv_url):
    rollout = play("adder", "```python\nsubmit(add(7, 1) + 1)\nadd(0, 0)\n```", agent="code")
    assert (rollout.reward, rollout.stop, len(rollout.turns)) == (1, "submitted", 1), rollout.error


@pytest.mark.parametrize(
    ("actions", "settings", "reward"),
    [
        (["end true"], {}, 1),
        (["earn 2", "earn null", "end 0.5"], {}, 0.5),
        (["earn 2", "earn null", "end 0.5"], {"reward": "sum"}, 2.5),
        (["earn 2", "end -1"], {"reward": "MAX"}, 2),
        (["earn 1", "end null"], {}, None),
        (["end nan"], {}, None),
        ([], {}, 0),
        (["earn null"], {}, 0),
        (["raise"], {}, 0),
        (["earn 0.25"], {}, 0.25),
        (["earn 0.25"], {"unfinished": -1}, -1),
        (["earn null"], {"closing_action": {"text": "earn 0.75"}}, 0.75),
        (["earn 1"], {"closing_action": {"text": "earn null"}}, None),
        (["end 0"], {"closing_action": {"text": "earn 1"}}, 0),
    ],
)
def test_no_verdict_is_no_zero_and_stopping_dodges_none(play, actions, settings, reward):
    rollout = play("guess", *actions, **settings)
    assert rollout.reward == reward
    assert rollout.error_kind == ("verifier" if reward is None else None)


def test_an_action_that_kills_the_session_is_the_agents_doing(play):
    rollout = play("guess", "earn 1", "rude", "7")
    assert (rollout.reward, rollout.stop) == (0, "format_errors")


@pytest.mark.slow
def test_what_may_bend_a_reward_is_warned_of(play, server):
    assert "tasks.openenv.unfinished" in play("guess", "end -1").warnings[0]
    assert "closing_action" in play("guess", "earn null").warnings[0]
    assert "'pgae'" in play("guess", "7", observation="{pgae}").warnings[0]
    assert "raised" in play("guess", "raise").warnings[0] and "illegal move" in said(server)[-1]


def test_tbench2_env_gets_bash_and_a_closing_evaluate(play, server):
    assert play("shell", call("false"), call("touch done\nsubmit"), agent="bash").reward == 1
    assert said(server)[1::2] == ["Create done.", "ran false\n[exit 1]"]
    assert play("shell", call("wreck\nsubmit"), agent="bash").reward is None
    named = {"a": {"reset": {"task_id": "a"}}}
    assert play("shell", call("touch done\nsubmit"), agent="bash", families=named).reward == 1
    assert play("shell", tool_call("bash", command="touch done"), families={"a": {}}).reward == 1
    hung = play("shell", call("touch done"), call("sleep"), agent="bash", more={"agent.command_timeout": 0.5})
    assert (hung.reward, hung.stop) == (0, "timeout")


def test_a_slow_step_is_the_servers_fault_unless_the_recipe_says_otherwise(play, openenv_url):
    counts(openenv_url)
    late = play("guess", "wait 2", "7", more={"agent.command_timeout": 0.3})
    assert (late.reward, late.error_kind) == (None, "service") and "tasks.openenv.timeout" in late.error
    assert counts(openenv_url) == {"made": 1, "reset": 1, "wait": 1}
    blamed = play("guess", "earn 1", "wait 2", on_timeout="unfinished", more={"agent.command_timeout": 0.5})
    assert blamed.reward == 0


async def test_the_connection_outlives_odd_actions_and_a_step_under_way_is_heard_out(openenv_url):
    remote = Remote(url=f"{openenv_url}/guess", closing_action={"text": "end 2"}, reward="sum")
    environment = OpenEnvEnvironment(remote, ConnectionPools())
    await environment.start()
    assert "MiB" in (await environment.call("step", {"text": "x" * (17 << 20)})).output
    assert "Invalid action" in (await environment.call("step", {"text": ["\ud800", float("nan")]})).output
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(environment.call("step", {"text": "wait 0.3"}), 0.001)
    (score,) = await environment.grade()
    await environment.close()
    assert score.value == 3


@pytest.mark.parametrize("reuse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_concurrency_above_capacity_waits_and_uses_up_no_retry(openenv_url, server, reuse):
    server.script = [{"content": "end 1"}]
    settings = {
        "model.name": "m",
        "model.base_url": server.url,
        "agent.format": "fenced",
        "rollout.retries": 0,
    }
    settings |= {"rollout.concurrency": 8, "tasks.openenv": {"held_out": "0-11", "reuse": reuse, "wait": 30}}
    counts(openenv_url)
    report = evaluate(f"{openenv_url}/small", "tools", **settings)
    assert (report.passed, report.errors) == (12, 0)
    assert counts(openenv_url) == {"made": 1 if reuse else 12, "reset": 12, "end": 12}
    del settings["agent.format"]  # The agent `nop` does not read it.
    assert evaluate(f"{openenv_url}/small", "nop", "again", **settings).scored == 12  # No seat was kept.


def test_a_server_that_others_keep_full_is_given_up(play, openenv_url):
    with ExitStack() as stack:
        for _ in range(100):  # The last test's episode may still be leaving.
            other = stack.enter_context(connect(f"ws{openenv_url[4:]}/small/ws", proxy=None))
            with suppress(ConnectionClosed):
                other.send('{"type": "state"}')
            if json.loads(other.recv())["type"] == "state":
                break
        rollout = play("small", "7", wait=0.2)
    assert rollout.reward is None and "was full for 0.2 s" in rollout.error


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"instruction": "{gaol}"}, "task", "did you mean 'goal'"),
        ({"expect": {"page": "other"}}, "task", "page is 'guess', without the expected 'other'"),
        ({"closing_action": {"txt": ""}}, "task", "closing_action"),
        ({"reset": {"title": "broken"}}, "service", "reset failed: no such page"),
    ],
)
def test_a_table_that_does_not_fit_the_server_is_named(play, settings, kind, message):
    rollout = play("guess", **settings)
    assert rollout.error_kind == kind and message in rollout.error


def sets(**tasks):
    recipe = shellcamp.load_recipe(None, {"agent.name": "tools", "rl.steps": 1, "tasks": tasks})
    return prepare_tasks(recipe, Runner(recipe), Path("made"), build=False)


@pytest.mark.slow
def test_one_url_gives_sets_that_do_not_overlap(openenv_url):
    listed = sets(train=f"{openenv_url}/listed", held_out=f"{openenv_url}/listed")
    assert [len(listed.train), len(listed.held_out)] == [4, 3]
    seeded = sets(openenv={"url": f"{openenv_url}/guess"})
    assert [len(seeded.train), len(seeded.held_out)] == [1000, 20]
    assert (
        seeded.held_out[0].digest
        == shellcamp.load_tasks(f"{openenv_url}/guess".replace("127.0.0.1", "localhost"))[0].digest
    )
    for table in (
        {"url": f"{openenv_url}/guess", "train": "19-30"},
        {"url": f"{openenv_url}/listed", "train": "TEST"},
    ):
        with pytest.raises(InputError, match="is also a training task"):
            sets(openenv=table)
    with pytest.raises(InputError, match="did you mean 'train'"):
        sets(openenv={"url": f"{openenv_url}/listed", "train": "trian"})


def test_an_agent_that_needs_a_shell_is_told_which_fits(openenv_url, server):
    with pytest.raises(InputError, match="use --agent tools"):
        evaluate(f"{openenv_url}/guess", "bash", model__name="m", model__base_url=server.url)


def test_the_browser_agent_scores_nothing_on_another_server(play):
    rollout = play("guess", "click('7')", agent="browser")
    assert rollout.reward is None and "needs a BrowserGym server" in rollout.error


def test_an_evaluation_resumes_at_another_address(openenv_url):
    assert evaluate(f"{openenv_url}/guess", "nop", tasks__openenv__held_out="0-1").scored == 2
    counts(openenv_url)
    report = evaluate(
        f"{openenv_url}/guess".replace("127.0.0.1", "localhost"), "nop", tasks__openenv__held_out="0-2"
    )
    assert (report.scored, counts(openenv_url)["reset"]) == (3, 1)
    assert any("OpenEnv" in reason for reason in report.label_reasons)
    with pytest.raises(InputError, match="has changed"):
        evaluate(f"{openenv_url}/guess", "nop", tasks__openenv={"held_out": "0-2", "reward": "sum"})


@pytest.mark.slow
def test_rl_trains_on_a_server(openenv_url, guesser):
    families = {side: {"reset": {"title": side}} for side in ("left", "right")}
    table = {"url": f"{openenv_url}/guess", "instruction": "{page}", "held_out": "0-15", "families": families}
    settings = {
        "model": {"name": str(guesser), "context": 128, "device": "cpu"},
        "sampling": {"max_tokens": 16, "temperature": 0.9},
        "agent": {"name": "tools", "format": "fenced", "system": "", "max_turns": 1},
        "rl": {"steps": 6, "groups": 4, "group_size": 8, "max_groups": 8, "learning_rate": 2e-3},
        "tasks.openenv": table,
    }
    shellcamp.run(shellcamp.load_recipe(None, settings), "out")
    before, after = (sum(each.reward for each in stored(f"out/eval/{stage}")) for stage in ("base", "rl"))
    assert after > before + 8
