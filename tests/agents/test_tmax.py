"""The tmax preset on a scripted chat server, in real sandboxes."""

import json
from pathlib import Path

import pytest

import shellcamp
from shellcamp import load_recipe
from shellcamp.recipe.loading import for_evaluation
from shellcamp.runs.recipes import load_for_evaluation
from tests.support.chat_server import call
from tests.support.evaluation import HOST, dotted, observations, stored
from tests.support.processes import cli
from tests.support.tasks import write_task

MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
SUBMIT = call(f"echo {MARKER}")


@pytest.fixture
def play(server):
    def play(*script, **settings):
        server.script = list(script)
        given = HOST | {"agent.name": "tmax", "model.name": "m", "model.base_url": server.url}
        recipe = load_for_evaluation(None, given | dotted(settings))
        shellcamp.evaluate(write_task("t"), recipe, "out")
        (rollout,) = stored("out")
        return rollout

    return play


@pytest.mark.heavy
def test_only_the_directory_and_exports_outlive_a_call(play):
    first = "echo $$; mkdir 'a b'; cd 'a b'; export KEPT=$'x\\n\\'y'; lost=1; f() { :; }; umask 077; set -eu"
    second = 'echo $$; echo "$PWD|$KEPT|$lost|$(type -t f)|$(umask)"; false; echo on'
    one, two = (text.partition("\n") for text in observations(play(call(first), call(second), SUBMIT)))
    assert one[0] != two[0] and two[2] == "/app/a b|x\n'y|||0022\non\n\n(exit_code=0)"


@pytest.mark.heavy
def test_an_observation_is_stdout_then_stderr_then_the_exit_code(play):
    commands = {
        "printf bad >&2; printf good; exit 3": "good\nbad\n\n(exit_code=3)",
        "cat": "(no output)\n\n(exit_code=0)",
        "seq 1000": "1\n2\n3\n4\n5\n\n[... output cut ...]\n8\n999\n1000\n\n(exit_code=0)",
        f": {'x' * 200_000}; false": "(no output)\n\n(exit_code=1)",
        "sleep 60 & echo $! > pid": "(no output)\n\n(exit_code=0)",
        "kill $(cat pid)": "(no output)\n\n(exit_code=0)",
        "export PATH=/nowhere": "(no output)\n\n(exit_code=0)",
        "echo $PATH >&2": "/nowhere\n\n(exit_code=0)",
    }
    assert observations(play(*map(call, commands), SUBMIT, agent__max_output=20)) == list(commands.values())


@pytest.mark.heavy
def test_a_timeout_or_a_syntax_error_loses_nothing(play):
    commands = "cd /usr", "echo slow >&2; sleep 60", "echo 'open", "pwd"
    _, slow, broken, last = observations(play(*map(call, commands), SUBMIT, agent__command_timeout=2))
    assert slow == "slow\n[killed after 2 s]\n\n(exit_code=124)"
    assert broken.endswith("(exit_code=2)") and last == "/usr\n\n(exit_code=0)"


@pytest.mark.heavy
def test_output_submits_even_where_it_is_cut_and_a_command_alone_does_not(play):
    rollout = play(call(f"echo {MARKER} > done"), call("seq 9999; cat done; seq 9999"), call("rm done"))
    assert (rollout.stop, rollout.reward, len(rollout.turns)) == ("submitted", 1, 2)


@pytest.mark.heavy
def test_a_model_without_tool_calls_writes_blocks(play):
    rollout = play({"content": f"```bash\ntouch done\necho {MARKER}\n```"}, agent__format="fenced")
    assert (rollout.stop, rollout.reward) == ("submitted", 1)


@pytest.mark.heavy
def test_in_evaluation_an_invalid_call_costs_a_step(server):
    server.script = [call("touch done") | {"reasoning_content": "Hm."}, {"content": "No call."}]
    model = ("--model", "m", "--base-url", server.url, "--image", "*=host")
    done = cli("eval", write_task("t"), "--agent", "TMax", *model, "--set", "agent.max_turns=6", "--json")
    (row,) = json.loads(done.stdout)["rollouts"]
    last = server.requests[-1]
    assert (row["stop"], row["reward"], len(server.requests)) == ("max_turns", 1, 6)
    assert (last["temperature"], last["top_p"], last["max_tokens"]) == (0.7, 0.95, 16384)
    assert last["messages"][2]["reasoning_content"] == "Hm."
    assert last["messages"][-1]["content"].startswith("Nothing was run")


@pytest.mark.heavy
def test_a_shipped_recipe_evaluates_a_chat_server(server):
    server.script = [call("touch done"), SUBMIT]
    model = ("--recipe", "tmax-2b-lora", "--base-url", server.url, "--image", "*=host")
    done = cli("eval", write_task("t"), *model, "--set", "sampling.temperature=0", "-k", 1, "--json")
    assert json.loads(done.stdout)["passed"] == 1
    assert (server.requests[0]["temperature"], server.requests[0]["top_p"]) == (0, 0.95)


@pytest.mark.heavy
def test_in_training_an_invalid_call_ends_the_episode_and_its_grade_stands(play):
    training = load_recipe(None, {"agent.name": "tmax", "rl.steps": 1})
    assert (training.sampling.temperature, training.sampling.top_p) == (1, 1)
    assert training.rl.unsubmitted == "zero" and training.model.keep_thinking
    limit = training.agent.max_format_errors
    rollout = play(call("touch done"), {"content": "No call."}, agent__max_format_errors=limit)
    assert (rollout.stop, rollout.reward, len(rollout.turns)) == ("format_errors", 1, 2)


def test_a_recipe_wins_over_the_preset_and_a_flag_over_both():
    Path("r.toml").write_text("[agent]\nname = 'tmax'\nmax_turns = 9\n[eval.sampling]\ntop_p = 0.5")
    once = for_evaluation(load_recipe("r.toml"))
    assert (once.agent.max_turns, once.sampling.temperature, once.sampling.top_p) == (9, 0.7, 0.5)
    assert for_evaluation(once) == once and once.rl is None
    flagged = for_evaluation(load_for_evaluation("r.toml", {"sampling.top_p": 1, "agent.max_turns": 2}))
    assert (flagged.agent.max_turns, flagged.sampling.temperature, flagged.sampling.top_p) == (2, 0.7, 1)
    assert load_for_evaluation("r.toml", {"agent.name": "bash"}).agent == shellcamp.AgentSettings(max_turns=9)


def test_the_preset_can_be_for_evaluation_alone():
    recipe = load_recipe(None, {"eval.agent.name": "TMAX"})
    assert recipe.agent == shellcamp.AgentSettings()
    assert for_evaluation(recipe).agent == load_for_evaluation(None, {"agent.name": "tmax"}).agent
