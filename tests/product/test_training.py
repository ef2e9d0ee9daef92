"""Whole runs of a tiny model in real sandboxes."""

import json
import subprocess
from pathlib import Path

import pytest

import shellcamp
from shellcamp import InputError, ShellcampError
from tests.support.evaluation import evaluate, stored
from tests.support.processes import SHELLCAMP, cli, wait_until
from tests.support.tasks import passes_if, write_task
from tests.support.training import metrics, run, write_recipe

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(("loss", "rank", "rate"), [("dppo", 16, 2e-3), ("grpo", 0, 1e-3)])
def test_a_tiny_model_learns(guesser, loss, rank, rate):
    write_recipe(guesser, rl={"steps": 20, "loss": loss, "learning_rate": rate}, learner={"lora_rank": rank})
    outcome = run()
    assert outcome.stages["base"].mean < 0.5 and outcome.stages["rl"].mean > 0.8
    assert outcome.gates["rl"].verdict == "pass"
    assert all(step["logprob_gap_max"] < 1e-3 for step in metrics("out/rl"))
    again = shellcamp.load_recipe("recipe.toml", {"model.name": str(outcome.checkpoint)})
    assert shellcamp.evaluate("held_out", again, "again").rollouts == outcome.stages["rl"].rollouts


def test_sft_teaches_a_random_model_the_format(tiny):
    write_recipe(
        tiny(), sft={"demonstrations": 4, "epochs": 60, "learning_rate": 1e-2}, learner={"lora_rank": 0}
    )
    outcome = run(rl=None)
    assert outcome.stages["base"].mean == 0 and outcome.stages["sft"].mean > 0.8
    written = sum(len(turn.sampled_ids) for rollout in stored("out/sft") for turn in rollout.turns)
    assert metrics("out/sft")[0]["trained_tokens"] == written


@pytest.mark.slow
def test_a_killed_run_finishes_with_no_rollout_lost_or_counted_twice(guesser):
    write_recipe(
        guesser, sft={"demonstrations": 4, "epochs": 2, "batch": 2}, rl={"steps": 5, "checkpoint_every": 2}
    )
    whole, kept = run("whole"), {}
    for moment in (
        "eval/base/rollouts/*.json",
        "sft/metrics.jsonl",
        "rl/.step-000002*",
        "rl/rollouts/*7/*.json",
    ):
        with subprocess.Popen([*SHELLCAMP, "run", "recipe.toml", "--out", "out"]) as process:
            try:
                wait_until(
                    lambda m=moment: any(Path("out").glob(m)) or any(Path("out").glob(m.replace("/.", "/")))
                )
            finally:
                process.kill()
        assert process.returncode == -9
        kept = {path: path.read_bytes() for path in Path("out").rglob("rollouts/**/*.json")} | kept
    assert cli("run", "recipe.toml", "--out", "out").returncode == 0
    assert all(path.read_bytes() == content for path, content in kept.items())
    for stage in ("eval/base", "sft", "eval/sft", "rl", "eval/rl"):
        resumed, expected = (
            [(r.key, r.reward) for r in stored(f"{out}/{stage}")] for out in ("out", "whole")
        )
        assert resumed == expected
    steps = metrics("out/rl")
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5]
    assert sum(step["rollouts"] for step in steps) == len(stored("out/rl"))
    for stage in ("sft", "rl"):
        losses = [[step["loss"] for step in metrics(f"{out}/{stage}")] for out in ("out", "whole")]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert shellcamp.report("out").mean == whole.stages["rl"].mean


def test_more_steps_go_on_from_the_checkpoint_and_other_changes_are_refused(guesser):
    write_recipe(guesser, held_out=1)
    first = run(**{"rl.steps": 1})
    second = run(**{"rl.steps": 2})
    assert first.checkpoint.exists() and second.checkpoint.name == "step-000002"
    assert shellcamp.report("out/eval/rl-step-000001").rollouts == first.stages["rl"].rollouts
    assert {turn.versions for rollout in stored("out/eval/rl") for turn in rollout.turns} == {(2, 2)}
    with pytest.raises(InputError, match=r"rl\.learning_rate"):
        run(**{"rl.learning_rate": 0.5})
    write_task("train/left0", solve="true")
    with pytest.raises(InputError, match="left0"):
        run()


def test_flat_groups_are_replaced_and_errors_take_no_part(guesser):
    write_recipe(guesser, held_out=1, rl={"steps": 2, "groups": 3, "max_groups": 30}, rollout={"retries": 0})
    write_task("train/flat", instruction="left", test=passes_if("true"))
    write_task("train/broken", instruction="left", test="true")
    run()
    steps, rollouts = metrics("out/rl"), stored("out/rl")
    assert all(step["groups"] - step["flat_groups"] >= 3 for step in steps)
    assert sum(step["errors"] for step in steps) == sum(r.key.task == "broken" for r in rollouts) > 0
    groups = [[r for r in rollouts if r.key.group == place] for place in {r.key.group for r in rollouts}]
    useful = [r for group in groups if len({r.reward for r in group}) > 1 for r in group]
    assert sum(step["trained_tokens"] for step in steps) == sum(r.turns[0].tokens for r in useful)


def test_rl_stops_when_nothing_gives_signal(guesser):
    write_recipe(guesser, held_out=1, test=passes_if("false"))
    with pytest.raises(ShellcampError, match="equal within each of 8 groups"):
        run()
    assert len(stored("out/rl")) == 8 * 8


OWN_CODE = """
from shellcamp import Message, Result, Score

class Agent:
    def __init__(self, settings): ...
    async def run(self, environment, model):
        reply = await model.reply([Message(role="user", content=environment.instruction)])
        await environment.call("say", {"text": reply.content})
        return "said"

class Listener:
    tools, warnings = (), ()
    def __init__(self, task): self.instruction = task.instruction
    async def start(self): ...
    async def close(self): ...
    async def call(self, tool, arguments, *, timeout=None):
        self.heard = arguments["text"]
        return Result(output="")
    async def grade(self): return [Score(name="reward", value=float("touch c" in self.heard))]

def listeners(recipe): return Listener
def shaped(rollout): return rollout.reward + 10
def faulty(settings): return Agent
"""


def test_ones_own_agent_environment_and_reward(guesser):
    Path("own_code.py").write_text(OWN_CODE)
    own = {"agent": {"name": "own_code:Agent"}, "rollout": {"environment": "own_code:listeners"}}
    write_recipe(guesser, rl={"steps": 10, "reward": "own_code:shaped"}, **own)
    final = run().stages["rl"]
    assert 0.8 < final.mean <= 1 and final.stops == {"said": 24}
    assert all(step["reward"] >= 10 for step in metrics("out/rl"))
    assert "TypeError" in evaluate("train/left0", "own_code:faulty", "faulty").fault


def test_a_stage_can_change_until_it_has_results_and_a_finished_one_stays(guesser):
    write_recipe(guesser, held_out=1, sft={"demonstrations": 5, "epochs": 1, "batch": 4}, rl={"steps": 1})
    write_task("train/broken", test="true")
    assert run(rl=None).checkpoint.name == "step-000001"
    tried = stored("out/sft")
    assert run(**{"rl": None, "sft.epochs": 2}).checkpoint.name == "step-000002"
    assert list(run(**{"sft.epochs": 2}).stages) == ["base", "sft", "rl"]
    assert stored("out/sft") == tried
    with pytest.raises(InputError, match=r"sft\.epochs"):
        run(**{"sft.epochs": 3})


def test_smoke_runs_every_stage_briefly(guesser):
    write_recipe(guesser, sft={"epochs": 50}, rl={"steps": 500})
    done = cli("run", "recipe.toml", "--smoke", "--json")
    assert list(json.loads(done.stdout)["stages"]) == ["base", "sft", "rl"]
    assert [len(metrics(f"runs/recipe-smoke/{stage}")) for stage in ("sft", "rl")] == [2, 2]


def test_training_builds_as_it_goes_and_skips_what_will_not_build(guesser):
    write_recipe(guesser, held_out=1, rl={"steps": 2, "groups": 3})
    Path("train/left0/environment/Dockerfile").write_text("FROM base:1\nRUN false\n")
    Path("train/left1/environment/Dockerfile").write_text("FROM base:1\nRUN true\n")
    run()
    assert sum(step["skipped_groups"] for step in metrics("out/rl")) >= 1
    assert sum(step["errors"] for step in metrics("out/rl")) == 0
    assert {each.key.task for each in stored("out/rl")} == {"left1", "right0", "right1"}
