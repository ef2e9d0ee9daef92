"""The smallest shipped recipes, on SmolLM2-135M, which is downloaded by name."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

from shellcamp import load_recipe
from shellcamp.cli.main import app
from tests.support.evaluation import stored
from tests.support.processes import cli
from tests.support.tiny_models import plain_logprobs

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]


def test_a_short_quickstart():
    sets = {
        "model.name": load_recipe("families").model.name,
        "tasks.generate.composed": 4,
        "tasks.generate.composed_held_out": 2,
        "sft.demonstrations": 4,
        "eval.sets.everyday.limit": 1,
        "eval.sampling.max_tokens": 8,
    }
    done = cli("run", "quickstart", *(f"--set={key}={value}" for key, value in sets.items()))
    assert done.returncode == 0, done.stderr
    assert "Checkpoint: runs/quickstart/sft/step-000001" in done.stdout
    assert [rollout.reward for rollout in stored("runs/quickstart/sft")] == [1] * 4
    assert [rollout.error for rollout in stored("runs/quickstart/eval-everyday/sft")] == [None]

    Path("demo").mkdir()
    job = ["do", "List the files.", "--model=runs/quickstart", "--in=demo", "--json"]
    done = CliRunner().invoke(app, job, catch_exceptions=False)
    assert done.exit_code == 0 and json.loads(done.stdout)["applied"] is False


def test_a_short_run_of_the_families():
    sets = {
        "tasks.generate": '{ train = 8, held_out = 1, families = ["copy-file", "run-noted", "make-link"] }',
        "sft": "{ demonstrations = 9, epochs = 3, batch = 3, learning_rate = 1e-3 }",
        "rl": "{ steps = 1, groups = 2 }",
        "model.device": "cpu",
        "model.dtype": "float32",
    }
    options = [f"--set={key}={value}" for key, value in sets.items()]
    done = CliRunner().invoke(app, ["run", "families", *options], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    assert "Checkpoint: runs/families/rl/step-000001" in done.stdout and "proxy" in done.stdout
    assert json.loads(Path("runs/families/rl/metrics.jsonl").read_text())["logprob_gap_max"] < 1e-3
    assert max(len(rollout.turns) for rollout in stored("runs/families/sft")) == 2

    checkpoint = "runs/families/rl/step-000001"
    plain = peft.AutoPeftModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    for rollout in stored("runs/families/eval/rl"):
        turn = rollout.turns[0]
        messages = [{"role": message.role, "content": message.content} for message in turn.messages]
        assert (
            list(turn.prompt_ids)
            == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
        with torch.no_grad():
            expected = plain_logprobs(plain, turn.prompt_ids + turn.sampled_ids)[len(turn.prompt_ids) - 1 :]
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
