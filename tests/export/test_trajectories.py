"""The `atif` export."""

import json
from pathlib import Path

import pytest

from shellcamp import InputError, Message, Rollout, Score, ToolCall, Turn
from shellcamp.core.records import Key
from shellcamp.export.export import export
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, begin
from tests.support.chat_server import call
from tests.support.evaluation import evaluate
from tests.support.peers import run_harbor
from tests.support.processes import cli
from tests.support.tasks import write_task


def exported(run="out", out="atif"):
    result = export(Path(run), "atif", Path(out))
    return [json.loads(Path(out, name).read_text()) for name in result.files]


def chat(server, script, out="out", **settings):
    server.script = script
    evaluate(write_task("t"), "bash", out, model__name="m", model__base_url=server.url, **settings)
    return out


def with_tools(server, out="out"):
    slip = call("")
    slip["tool_calls"][0]["function"]["arguments"] = '{"command": '
    return chat(server, [slip, call("echo hi") | {"reasoning": "Greet."}, call("touch done\nsubmit")], out)


def with_fences(server, out="out"):
    replies = [{"content": f"```bash\n{command}\n```"} for command in ("echo hi", "submit")]
    return chat(server, replies, out, agent__format="fenced")


def with_branches(out="out", kind="eval", stage=""):
    """Turns 1 and 2 both follow turn 0, and turn 3 starts again from a rewritten history."""

    def turn(n, parent, *messages):
        reply = Message(role="assistant", content=f"reply {n}")
        ids = {"prompt_ids": (n, n), "sampled_ids": (10 + n,), "logprobs": (-n / 2,), "versions": (1, 2)}
        return Turn(parent=parent, messages=messages, reply=reply, tokens=1, **ids)

    ask = Message(role="user", content="Go on.")
    summary = Message(role="assistant", tool_calls=[ToolCall(id="a", name="f", arguments={})])
    stray = Message(role="tool", content="late", tool_call_id="gone")
    turns = [turn(0, None, ask), turn(1, 0, ask), turn(2, 0, stray), turn(3, None, stray, summary, ask)]
    Path(out).mkdir()
    begin(Path(out), Manifest(kind=kind, settings={"agent.name": "mine:Agent"}))
    scores = [Score(name="reward", value=0.5)]
    rollout = Rollout(key=Key(task="../a b/é"), turns=turns, stop="submitted", reward=0.5, scores=scores)
    RolloutStore(Path(out, stage, "rollouts")).put(rollout)
    return out


def without_turns(out="out"):
    write_task("set/good")
    write_task("set/silent", test="true")
    evaluate("set", out=out, rollout__retries=0)
    return out


@pytest.mark.heavy
def test_tool_calls_and_their_output(server):
    (trajectory,) = exported(with_tools(server))
    system, user, slip, echo, _ = trajectory["steps"]
    assert (system["source"], user["message"], trajectory["extra"]["reward"]) == ("system", "Create done.", 1)
    assert slip["tool_calls"][0]["extra"] == {"malformed_arguments": '{"command": '}
    assert (echo["tool_calls"][0]["arguments"], echo["reasoning_content"]) == (
        {"command": "echo hi"},
        "Greet.",
    )
    assert echo["observation"]["results"] == [{"content": "hi\n[exit 0]", "source_call_id": "c1"}]
    assert trajectory["agent"]["tool_definitions"] == server.requests[0]["tools"]


@pytest.mark.heavy
def test_a_fenced_commands_output_is_an_observation(server):
    (trajectory,) = exported(with_fences(server))
    assert [step["source"] for step in trajectory["steps"]] == ["system", "user", "agent", "agent"]
    assert trajectory["steps"][2]["observation"]["results"] == [{"content": "hi\n[exit 0]"}]


def test_every_turn_of_a_tree_appears_once_with_its_whole_prompt():
    (main,) = exported(with_branches())
    steps = [step for line in (*main["subagent_trajectories"], main) for step in line["steps"]]
    sampled = [step for step in steps if step["source"] == "agent" and not step.get("is_copied_context")]
    assert len(sampled) == 4
    fields = ("prompt_token_ids", "completion_token_ids", "logprobs")
    assert {step["message"]: [step["metrics"][key] for key in fields] for step in sampled} == {
        "reply 0": [[0, 0], [10], [0]],
        "reply 1": [[0, 0, 10, 1, 1], [11], [-0.5]],
        "reply 2": [[0, 0, 10, 2, 2], [12], [-1]],
        "reply 3": [[3, 3], [13], [-1.5]],
    }
    assert main["steps"][-1]["message"] == "reply 3"


@pytest.mark.heavy
def test_rollouts_without_turns_and_errors_are_exported():
    done = cli("export", without_turns(), "--format", "ATIF", "--out", "atif", "--json")
    assert json.loads(done.stdout)["trajectories"] == len(list(Path("atif").iterdir())) == 2
    good, silent = (each["extra"] for each in exported())
    assert (good["reward"], silent["reward"], silent["error_kind"]) == (1, None, "verifier")


def test_a_training_stage_is_exported():
    with_branches("run", "run", "rl")
    assert [each["extra"]["reward"] for each in exported("run/rl")] == [0.5]


def test_only_an_earlier_export_of_the_same_rollouts_is_replaced():
    Path("atif").mkdir()
    Path("atif/notes.json").write_text("mine")
    assert exported(with_branches()) == exported()
    assert Path("atif/notes.json").read_text() == "mine"
    with pytest.raises(InputError, match="is not an export of other"):
        exported(with_branches("other"))
    for out in ("atif/notes.json", "out/rollouts/atif"):
        with pytest.raises(InputError, match="pick another"):
            exported(out=out)


@pytest.mark.heavy
def test_harbors_models_accept_every_kind_of_rollout(server, harbor_python):
    runs = with_tools(server, "a"), with_fences(server, "b"), with_branches("c"), without_turns("d")
    count = sum(len(exported(run, f"atif/{run}")) for run in runs)
    script = (
        "from pathlib import Path; from harbor.models.trajectories import Trajectory;"
        "print(len([Trajectory.model_validate_json(p.read_text()) for p in Path('atif').rglob('*.json')]))"
    )
    assert int(run_harbor(harbor_python, "-c", script)) == count == 5
