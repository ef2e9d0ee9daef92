"""What no well-built OpenEnv server does, and what needs no server."""

import json
import socket
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.sync.server import serve

import shellcamp
from shellcamp.core.errors import InputError, ServiceError
from shellcamp.core.openenv import Remote
from shellcamp.environments.openenv.observations import instruction_of, observation_text, tool_output
from shellcamp.environments.openenv.reader import parse_seeds
from shellcamp.environments.openenv.rewards import EpisodeRewards
from shellcamp.tasks.discover import load_local, load_set
from tests.support.evaluation import evaluate, stored

SCHEMA = {"action": {"properties": {"text": {"type": "string"}}}}
WON = json.dumps({"type": "observation", "data": {"observation": {}, "reward": 1, "done": True}})


@pytest.fixture
def scripted():
    """Answers each step with the next of `steps`, or hangs up at None. `heard` has what each client sent."""

    def over_http(connection, request):
        if it.token and request.headers.get("Authorization") != f"Bearer {it.token}":
            return connection.respond(401, "")
        if request.path != "/ws":
            return connection.respond(200 if request.path == "/schema" else 404, json.dumps(SCHEMA))
        return connection.respond(it.refusals.pop(), "") if it.refusals else None

    def talk(connection):
        it.heard.append(heard := [])
        for message in connection:
            heard.append(kind := json.loads(message)["type"])
            if kind == "close" or (answer := it.steps.pop(0) if kind == "step" else WON) is None:
                return
            connection.send(answer)

    with serve(talk, "127.0.0.1", 0, process_request=over_http) as it:
        it.url = f"http://127.0.0.1:{it.socket.getsockname()[1]}"
        it.steps, it.heard, it.refusals, it.token = [], [], [], ""
        threading.Thread(target=it.serve_forever, daemon=True).start()
        yield it


def played(scripted, server, retries=0, **table):
    server.script = [{"content": "go"}]
    model = {"model.name": "m", "model.base_url": server.url, "agent.format": "fenced"}
    evaluate(scripted.url, "tools", rollout__retries=retries, tasks__openenv={"held_out": 0} | table, **model)
    (rollout,) = stored("out")
    return rollout


@pytest.mark.heavy
def test_a_dropped_episode_starts_afresh_and_no_step_is_sent_again(scripted, server):
    scripted.steps = [None, "[]", json.dumps({"type": "error", "data": {"code": "SESSION_ERROR"}}), WON]
    rollout = played(scripted, server, retries=3)
    assert rollout.reward == 1
    for error, words in zip(
        rollout.earlier_errors, ("dropped", "no OpenEnv message", "SESSION_ERROR"), strict=True
    ):
        assert words in error
    assert scripted.heard == [["reset", "step"]] * 3 + [["reset", "step", "close"]]


@pytest.mark.heavy
def test_a_handshake_that_says_full_is_waited_out(scripted, server):
    scripted.refusals, scripted.steps = [503, 429], [WON]
    assert played(scripted, server).reward == 1


@pytest.mark.heavy
def test_the_token_is_sent_and_never_stored(scripted, server, monkeypatch):
    scripted.token, scripted.steps = "s3cret", [WON]
    with pytest.raises(InputError, match=r"HTTP 401.*token_env"):
        played(scripted, server)
    with pytest.raises(InputError, match="holds no token"):
        played(scripted, server, token_env="MY_TOKEN")
    monkeypatch.setenv("MY_TOKEN", "s3cret")
    assert played(scripted, server, token_env="MY_TOKEN").reward == 1
    assert not any(b"s3cret" in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())
    with pytest.raises(InputError, match="token_env") as refusal:
        shellcamp.load_tasks(scripted.url.replace("//", "//me:s3cret@"))
    assert "s3cret" not in str(refusal.value)


@pytest.mark.heavy
@pytest.mark.parametrize("table", [{}, {"families": {"a": {}}}])
def test_an_absent_server_fails_before_any_work(table):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ServiceError, match="no OpenEnv server answers"):
            evaluate(f"http://127.0.0.1:{unused.getsockname()[1]}", "nop", tasks__openenv=table)
    assert not Path("out").exists()


def test_families_need_no_server_and_their_digests_no_address():
    def tasks(**table):
        families = {"a": {"reset": {"n": 1}}, "b": {"url": "ws://127.0.0.1:2/ws"}}
        given = {"url": "http://127.0.0.1:1", "held_out": [3, "5-6"], "families": families} | table
        return load_set("openenv", shellcamp.load_recipe(None, {"tasks.openenv": given}).tasks.openenv)

    found = tasks()
    assert [task.name for task in found] == ["a/3", "a/5", "a/6", "b/3", "b/5", "b/6"]
    assert (found[0].remote.reset, found[3].remote.url) == ({"n": 1, "seed": 3}, "http://127.0.0.1:2")
    assert len(digests := {task.digest for task in found}) == 6
    assert digests == {task.digest for task in tasks(url="http://127.0.0.1:3", timeout=1, reuse=True)}
    assert not digests & {task.digest for task in tasks(instruction="Go.")}
    for bad in (
        {"held_out": "9-1"},
        {"held_out": "test"},
        {"url": ""},
        {"url": "host:80"},
        {"reset": {"seed": 1}},
    ):
        with pytest.raises(InputError, match=r"tasks\.openenv"):
            tasks(**bad)


def test_work_on_files_refuses_a_url():
    with pytest.raises(InputError, match="needs the tasks' files"):
        load_local("http://127.0.0.1:1")


def test_blobs_and_twins_are_not_shown():
    page, picture = "word " * 20, "iVBORw0KGgoAAAANSUhEUgAA" + "abcdefghijklmnop0123" * 60
    seen = {"text": page, "tree": page, "frame": picture, "board": [[0, 1]], "deep": {"rgb": [[0] * 50] * 50}}
    assert observation_text("", seen) == f"text: {page}\nboard: [[0, 1]]"
    assert observation_text("{board} {deep.none}{text.x}", seen) == "[[0, 1]] "


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "{x}", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["result", "content", "text", "error", "metadata"]), inner, max_size=3
        )
    ),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(VALUES, st.lists(st.sampled_from("0129-, ."), max_size=7).map("".join))
def test_any_answer_gives_text_and_a_score_and_any_seeds_a_list_or_a_message(value, text):
    remote, observation = Remote(url="http://x"), {"result": value, "metadata": value}
    (instruction_of(remote, observation) + tool_output(observation)[0]).encode()
    (episode := EpisodeRewards(remote)).add({"reward": value, "done": True})
    assert episode.score().value in (None, value)
    with suppress(InputError):
        assert min(parse_seeds(text, "key")) >= 0


def test_with_ray_the_driver_plays_the_episode(scripted, monkeypatch):
    monkeypatch.delattr("shellcamp.rollout.ray.actors.connect")
    assert evaluate(scripted.url, "nop", ray={}, tasks__openenv__held_out=0).scored == 1
    assert scripted.heard == [["reset", "close"]]
