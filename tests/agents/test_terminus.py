"""Harbor's real Terminus-2, against a scripted server and a tiny local model."""

import json

import pytest

from shellcamp import InputError
from shellcamp.agents import tmux
from tests.support.evaluation import evaluate, grade, stored
from tests.support.services import need
from tests.support.tasks import passes_if, write_task
from tests.support.training import metrics, run, with_long_context, write_recipe

pytestmark = pytest.mark.heavy

FULL = 400, "this is over the maximum context length"


@pytest.fixture(autouse=True)
def with_harbor(harbor_python, monkeypatch):
    need("tmux")
    monkeypatch.setenv("SHELLCAMP_HARBOR_PYTHON", str(harbor_python))


def keys(*typed, done=False, **more):
    commands = [{"keystrokes": each, "duration": 0.3} for each in typed]
    body = {"analysis": "a", "plan": "p", "commands": commands, "task_complete": done}
    return {"content": json.dumps(body)} | more


DONE = keys(done=True)


def play(server, *script, on=None, **task):
    server.script = list(script)
    model = {"model__name": "m", "model__base_url": server.url, "model__retries": 0, "rollout__retries": 0}
    return grade("terminus-2", on=model | (on or {}), **task)


def said(server, index):
    return server.requests[index]["messages"][-1]["content"]


def test_it_solves_a_task_in_an_offline_image_without_tmux(server, native):
    wait = keys("until [ -f done ]; do sleep .1; done\n")
    rollout = play(
        server,
        {"content": "no JSON"},
        keys("echo $LOCPATH > done\n"),
        {"content": wait["content"].replace('"duration"', '"\\ud800": 1, "duration"')},
        DONE,
        on=native,
        test=passes_if('[ "$(wc -c < done)" = 1 ]'),
    )
    assert (rollout.reward, rollout.stop, rollout.tampering) == (1, "submitted", ())
    assert [turn.parent for turn in rollout.turns] == [None, 0, 1, 2, 3]  # It has to claim the end twice.
    assert "Create done." in said(server, 0) and "tools" not in server.requests[0]
    assert "parsing errors" in said(server, 1) and "LOCPATH > done" in said(server, 2)
    assert "Unknown fields: ?" in said(server, 3)  # Half a surrogate pair is no way out of a grade.


@pytest.mark.parametrize("known", [True, False])
def test_a_full_context_is_summarised_on_branches(server, known):
    notes = [{"content": text} for text in ("the summary", "the questions", "the answers")]
    script = keys("touch done\n"), {"content": "word " * 13_000}, *[FULL] * (not known), *notes, DONE
    rollout = play(server, *script, on={"model__context": 16_000} if known else {})
    assert (rollout.reward, rollout.stop) == (1, "submitted")
    # After an overflow it first takes back its last exchange.
    assert [turn.parent for turn in rollout.turns] == [None, 0, int(known), None, 2, None, 5]
    assert [index for index, turn in enumerate(rollout.turns) if turn.aside] == [2, 3, 4]
    assert "the answers" in said(server, -2)


def test_budgets_hold_and_options_arrive(server):
    rollout = play(server, keys(), on={"agent__max_turns": 2, "agent__options__parser_name": "XML"})
    assert (rollout.reward, rollout.stop, len(server.requests)) == (0, "max_turns", 2)
    assert "<response>" in said(server, 0)


@pytest.mark.slow
def test_a_context_that_stays_full_ends_it(server):
    rollout = play(server, keys("touch done\n"), FULL)
    assert (rollout.reward, rollout.stop) == (1, "context")


def test_a_failing_model_is_an_error(server):
    rollout = play(server, keys(), (500, "down"))
    assert (rollout.reward, rollout.error_kind, len(server.requests)) == (None, "model", 2)


def test_closing_the_terminal_is_graded(server):
    rollout = play(server, keys("exit\n", "ls\n"))
    assert rollout.reward == 0 and rollout.stop in ("crashed", "exited")


@pytest.mark.slow
def test_each_step_gets_a_terminal(server):
    files = {f"steps/{name}/instruction.md": f"Step {name}." for name in "ab"}
    script = DONE, DONE, keys("touch done\n"), DONE
    rollout = play(server, *script, files=files, config={"steps": [{"name": "a"}, {"name": "b"}]})
    assert (rollout.reward, rollout.stop) == (0.5, "submitted") and "Step b." in said(server, 2)


def test_a_failed_set_up_is_no_zero(server, native, monkeypatch):
    monkeypatch.setattr(tmux, "_bundle", lambda: None)
    rollout = play(server, DONE, on=native)
    assert rollout.reward is None and "needs tmux" in rollout.error and not server.requests


def test_an_unknown_option():
    with pytest.raises(InputError, match="did you mean 'parser_name'"):
        evaluate(write_task("t"), "terminus-2", model__name="m", agent__options__parser="xml")


def test_solutions_are_not_replayed_through_it():
    write_recipe("m", agent={"name": "terminus-2"}, sft={"epochs": 1})
    with pytest.raises(InputError, match="cannot replay"):
        run()


@pytest.mark.slow
def test_rl_trains_on_the_sampled_ids(tiny):
    write_recipe(
        with_long_context(tiny()),
        test="echo 0.$RANDOM > /logs/verifier/reward.txt",
        agent={"name": "terminus-2", "max_turns": 3},
        rl={"steps": 2, "groups": 1, "group_size": 4},
    )
    run(**{"model.context": 16384, "tasks.held_out": "held_out/left0"})
    steps = metrics("out/rl")
    assert len(steps) == 2 and all(
        step["trained_tokens"] and step["logprob_gap_max"] < 1e-3 for step in steps
    )
    assert all([turn.parent for turn in each.turns] == [None, 0, 1] for each in stored("out/rl"))
