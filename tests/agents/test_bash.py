"""The bash agent on a scripted chat server, in real sandboxes."""

from pathlib import Path

import pytest

from shellcamp import InputError
from shellcamp.models import chat_connection
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, observations, stored
from tests.support.tasks import write_task

pytestmark = pytest.mark.heavy


@pytest.fixture
def play(server, monkeypatch):
    monkeypatch.setattr(chat_connection, "FIRST_WAIT_SECONDS", 0.01)

    def play(*script, **settings):
        server.script = list(script)
        evaluate(write_task("t"), "bash", **{"model__name": "m", "model__base_url": server.url} | settings)
        (rollout,) = stored("out")
        return rollout

    return play


def test_tool_calls(play, server):
    rollout = play(call("cd /tmp; echo hi; false"), call("touch /app/done; pwd"), call("submit"))
    assert (rollout.stop, rollout.reward) == ("submitted", 1)
    assert observations(rollout) == ["hi\n[exit 1]", "/tmp\n[exit 0]"]
    assert [turn.parent for turn in rollout.turns] == [None, 0, 1]
    (tool,) = server.requests[0]["tools"]
    assert (tool["function"]["name"], tool["function"]["parameters"]["required"]) == ("bash", ["command"])
    assert server.requests[1]["messages"][-1]["tool_call_id"] == "c1"


@pytest.mark.parametrize(("submit_on_failure", "turns", "reward"), [(True, 1, 0), (False, 3, 1)])
def test_a_failed_command_can_hold_back_its_submit(play, submit_on_failure, turns, reward):
    script = call("echo oops; false\nsubmit"), call("touch done; false\nsubmit"), call("submit")
    rollout = play(*script, agent__submit_on_failure=submit_on_failure)
    assert (rollout.stop, len(rollout.turns), rollout.reward) == ("submitted", turns, reward)
    assert observations(rollout) == ["oops\n[exit 1]", "[exit 1]"][: turns - 1]


@pytest.mark.parametrize(
    "reply",
    [
        "Sure.\n```bash\ntouch done\nsubmit\n```\nDone.",
        "```Bash\r\ntouch done\r\nsubmit\r\n```",
        "```\ntouch done\n submit \n\n```",
        "```text\nignored\n```\n````sh\ncat > done <<'E'\n```\nE\nsubmit\n````",
    ],
)
def test_fenced_block(play, server, reply):
    rollout = play({"content": reply}, agent__format="fenced")
    assert (rollout.stop, rollout.reward, len(rollout.turns)) == ("submitted", 1, 1)
    assert "tools" not in server.requests[0]


@pytest.mark.parametrize(
    "slip",
    [
        {"content": "I am thinking. \ud800"},
        {"tool_calls": [{"id": "c1", "function": {"name": "bash", "arguments": "{oops"}}]},
        {"tool_calls": [{"id": "c1", "function": {"name": "bash", "arguments": '{"command": 1}'}}]},
        {"tool_calls": [{"id": "c1", "function": {"name": "python", "arguments": '{"command": "ls"}'}}]},
    ],
)
def test_a_format_error_is_feedback(play, slip):
    rollout = play(slip, call("touch done\nsubmit"))
    assert rollout.reward == 1 and observations(rollout)[0].startswith("Format error")


def test_two_blocks_are_a_format_error(play):
    rollout = play({"content": "```bash\ntouch done\n```\n```bash\nls\n```"}, agent__format="fenced")
    assert (rollout.stop, rollout.reward, len(rollout.turns)) == ("format_errors", 0, 3)


def test_output_cannot_submit_and_is_cut_to_head_and_tail(play):
    rollout = play(call("seq 1000; echo submit"), call("submit"), agent__max_output=20)
    assert observations(rollout) == ["1\n2\n3\n4\n5\n\n[... output cut ...]\n000\nsubmit\n[exit 0]"]


def test_a_command_timeout_is_an_observation(play):
    rollout = play(call("sleep 60"), call("touch done\nsubmit"), agent__command_timeout=3)
    assert rollout.reward == 1 and observations(rollout)[0].startswith("[killed after 3 s]")


@pytest.mark.parametrize(
    ("then", "settings", "stop"),
    [
        (call("true"), {"agent__max_turns": 3}, "max_turns"),
        (call("true"), {"agent__max_tokens": 25}, "max_tokens"),
        (call("sleep 60"), {"agent__timeout": 2}, "timeout"),
        ((400, "This exceeds the maximum context length."), {}, "context"),
    ],
)
def test_an_agent_at_a_limit_is_graded(play, server, then, settings, stop):
    rollout = play(call("touch done"), then, **settings)
    assert (rollout.stop, rollout.reward) == (stop, 1)
    if stop == "max_tokens":
        assert [request["max_tokens"] for request in server.requests] == [25, 15, 5]


def test_passing_faults_are_retried_without_rerunning_commands(play):
    faults = (429, "slow down"), (503, ""), (200, "<html>"), (200, '{"choices": []}')
    rollout = play(call("echo x >> done"), *faults, call("cat done"), call("submit"))
    assert (rollout.reward, rollout.earlier_errors, observations(rollout)[1]) == (1, (), "x\n[exit 0]")


@pytest.mark.parametrize(("status", "requests"), [(500, 3), (401, 1)])
def test_a_lasting_fault_is_an_error(play, server, status, requests):
    rollout = play((status, "no"), model__retries=2, rollout__retries=0)
    assert (rollout.reward, rollout.error_kind, len(server.requests)) == (None, "model", requests)


def test_secrets_are_sent_but_never_stored(play, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hunter2")
    play((401, "no"))
    assert server.headers[0]["Authorization"] == "Bearer sk-hunter2"
    play((401, "no"), model__base_url=server.url.replace("//", "//me:hunter2@"))
    assert not any("hunter2" in path.read_text() for path in Path("out").rglob("*.json"))


@pytest.mark.parametrize("before", [(), (call("true"),)])
def test_time_lost_to_an_outage_is_an_error(play, before):
    rollout = play(*before, (503, "down"), agent__timeout=1, model__retries=50, rollout__retries=0)
    assert rollout.reward is None and "503" in rollout.error


def test_a_first_prompt_that_does_not_fit_is_an_error(play):
    rollout = play((400, "This exceeds the maximum context length."))
    assert rollout.reward is None and "sampling.max_tokens" in rollout.error


@pytest.mark.parametrize("url", ["localhost:1", "http://localhost:abc/v1", "http://localhost:99999"])
def test_a_malformed_url_is_bad_input(play, url):
    with pytest.raises(InputError, match="http://HOST:PORT"):
        play(model__base_url=url)


def test_a_server_that_refuses_tools_gets_fenced_blocks(play, server):
    refusal = 400, '{"error": {"message": "library/m:latest does not support tools"}}'
    rollout = play(refusal, {"content": "```bash\ntouch done\nsubmit\n```"}, rollout__retries=0)
    assert (rollout.reward, rollout.earlier_errors) == (1, ()) and "not support tools" in str(rollout.notes)
    assert ["tools" in request for request in server.requests] == [True, False]
