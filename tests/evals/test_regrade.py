"""`regrade` replays stored rollouts with no model, and says where a replay differed."""

import json
import shutil
from pathlib import Path

import pytest

import shellcamp
from shellcamp.core.errors import InputError
from shellcamp.evals.regrade import regrade_folder
from shellcamp.store.runs import Manifest, begin
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, stored
from tests.support.processes import cli
from tests.support.replies import completion, recipe_for, runs, script
from tests.support.tasks import passes_if, write_question, write_task

pytestmark = pytest.mark.heavy


def play(server, *replies, tasks="t", out="out", **settings):
    """Evaluate a scripted model. The server then refuses any further request."""
    script(server, *replies)
    report = shellcamp.evaluate(tasks, recipe_for(server, rollout__concurrency=1, **settings), out)
    script(server)
    return report


def regrade(out="again", run="out", **options):
    return regrade_folder(Path(run), Path(out), **options)


def test_a_mended_verifier_changes_the_reward_without_a_model(server):
    write_task("t", test=passes_if("[ -e wrong ]"))
    assert play(server, *runs("ls", "touch done"), *runs("true"), eval__attempts=2).passed == 0
    same = regrade("same")
    assert (same.passed, same.replayed, same.differences) == (0, 2, ())
    write_task("t")
    result = json.loads(cli("regrade", "out", "--out", "again", "--json").stdout)
    assert [row["reward"] for row in result["rollouts"]] == [1, 0]
    (difference,) = result["differences"]
    assert (difference["before"], difference["after"], difference["diverged"]) == (0, 1, False)
    assert "the task was edited" in difference["where"] and result["changed"] == 1
    assert "replayed from another evaluation" in " ".join(result["label_reasons"])
    assert not server.requests and shellcamp.report("out").passed == 0
    assert "attempt 0: 0.000 -> 1.000" in cli("regrade", "out", "--out", "again").stdout
    with pytest.raises(InputError, match="would mix results"):
        regrade("same")


def test_only_the_chosen_tasks_are_replayed(server):
    for name in ("a", "b"):
        write_task(f"t/{name}")
    play(server, *runs("touch done"), *runs("touch done"))
    result = json.loads(cli("regrade", "out", "--out", "again", "--task", "b", "--json").stdout)
    assert [(row["task"], row["reward"]) for row in result["rollouts"]] == [("b", 1)]


def test_an_output_that_differs_is_named_with_its_turn(server):
    write_task("t")
    play(server, *runs("echo a", "cat /proc/sys/kernel/random/uuid", "touch done"))
    result = regrade()
    (difference,) = result.differences
    assert (result.changed, difference.diverged) == (0, True)
    assert difference.where.startswith("in turn 2, `cat /proc/sys/kernel/random/uuid`, the output had")


FULL = 400, json.dumps({"error": {"message": "This model's maximum context length is 10 tokens."}})
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@pytest.mark.parametrize(
    ("settings", "replies", "stop"),
    [
        ({"agent__format": "fenced"}, [completion("```bash\ntouch done\nsubmit\n```")], "submitted"),
        ({"agent__name": "tmax"}, [call("touch done"), call(SUBMIT)], "submitted"),
        ({"agent__max_turns": 1}, [call("touch done")], "max_turns"),
        ({}, [call("touch done"), FULL], "context"),
        (
            {"agent__compact": True},
            [call("touch a"), FULL, completion("So far a."), *runs("mv a done")],
            "submitted",
        ),
    ],
)
def test_agents_and_limits_replay_as_they_ran(server, settings, replies, stop):
    write_task("t")
    assert play(server, *replies, **settings).stops == {stop: 1}
    result = regrade()
    assert (result.passed, result.stops, result.differences) == (1, {stop: 1}, ())


def test_a_question_is_graded_by_its_new_answer(server):
    code = completion("```python\nfinal_answer(41)\n```")
    assert play(server, code, tasks=write_question("42"), agent__name="code").passed == 0
    write_question("41")
    assert regrade().passed == 1


def test_only_an_error_of_the_verifier_is_replayed(server):
    write_task("t", test="true")
    report = play(server, *runs("touch done"), call("touch done"), eval__attempts=2, rollout__retries=0)
    assert [row.error_kind for row in report.rollouts] == ["verifier", "model"]
    write_task("t")
    result = regrade()
    assert [row.reward for row in result.rollouts] == [1, None]
    assert (result.replayed, result.not_replayed) == (1, 1)
    assert stored("again")[1] == stored("out")[1]


def test_a_run_finds_its_generated_tasks_after_a_move():
    Path("run").mkdir()
    begin(Path("run"), Manifest(kind="run", settings={}))
    write_task("run/generated/held_out/t")
    evaluate("run/generated/held_out", out="run/eval/base")
    shutil.move("run", "moved")
    assert regrade(run="moved").passed == 1


def test_bad_input_is_refused_before_anything_is_written():
    evaluate(write_task("t"))
    write_task("other")
    shutil.move("t", "moved-t")
    for options, message in [
        ({}, "its tasks are no longer in .*; give --tasks"),
        ({"tasks": "other"}, "other lacks 1 of its tasks, such as 't'"),
        ({"overrides": {"agent.max_turns": 1}}, "agent.max_turns: a replay cannot change it"),
        ({"out": "out"}, "lies in the evaluation"),
        ({"run": "other"}, "holds no run.json"),
    ]:
        with pytest.raises(InputError, match=message):
            regrade(**options)
    assert not Path("again").exists()
    shutil.move("moved-t", "other/t")
    assert regrade(tasks="other/t").passed == 1
