"""The `model` export and its card."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import shellcamp
from shellcamp import InputError
from shellcamp.engine.loading import write_merged
from shellcamp.export.card import _recipe_lines, _without_paths
from shellcamp.export.export import export
from shellcamp.recipe import LearnerSettings, ModelSettings
from shellcamp.runs.recipes import load_variant
from shellcamp.train.learner import Learner
from tests.support.evaluation import HOST
from tests.support.tasks import write_task
from tests.support.tiny_models import load, plain_logprobs, plain_model

pytestmark = pytest.mark.heavy

IDS = list(range(2, 20))


def test_a_runs_weights_card_and_groups(tiny):
    base = shutil.copytree(tiny(), Path("my models/base").resolve())
    odd = "<b>[x](y)|`"
    test = "echo 0.$RANDOM > /logs/verifier/reward.txt"
    for name in ("train/a", "held/b", "held/c"):
        write_task(name, test=test, instruction=name, config={"metadata": {"family": odd + name[0]}})
    settings = HOST | {
        "model": {"name": str(base), "context": 128, "device": "cpu"},
        "sampling.max_tokens": 4,
        "agent": {"system": "Own prompt.", "max_turns": 1, "search_url": "http://me:hunter2@inside/"},
        "tasks": {"train": str(Path("train").resolve()), "held_out": "held"},
        "rl": {"steps": 1, "groups": 1, "group_size": 3, "learning_rate": 1e-2},
    }
    outcome = shellcamp.run(load_variant(None, settings), "run")  # Nothing reads search_url.

    export("run", "atropos", "groups.jsonl")
    group = json.loads(Path("groups.jsonl").read_text())
    for ids, labels, logprobs in zip(
        group["tokens"], group["masks"], group["inference_logprobs"], strict=True
    ):
        sampled = torch.tensor(labels[1:]) != -100
        expected = plain_logprobs(plain_model(base), ids)[sampled]
        assert sampled.any() and torch.allclose(torch.tensor(logprobs[1:])[sampled], expected, atol=1e-3)

    assert export("run", "model", "m").files == export(outcome.checkpoint, "model", "m").files
    trained, before = (plain_logprobs(plain_model(each), IDS) for each in (outcome.checkpoint, base))
    shutil.rmtree(base)
    assert torch.allclose(plain_logprobs(plain_model("m"), IDS), trained, atol=1e-4)
    assert not torch.allclose(before, trained, atol=1e-2)
    assert transformers.AutoTokenizer.from_pretrained("m").chat_template

    card, report = Path("m/README.md").read_text(), outcome.stages["rl"]
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert f"| rl (this model) | 2 held out | {report.mean:.3f} | [{report.ci95[0]:.3f}, " in card
    assert "| proxy |" in card and all(reason in card for reason in report.label_reasons)
    assert "rl.group_size = 3" in card and 'tasks.train = "train"' in card
    assert "&lt;b&gt;\\[x\\](y)\\|\\`t (1)" in card
    assert "Own prompt." not in card and Path("m/system_prompt.txt").read_text() == "Own prompt."
    for file in Path("m").iterdir():
        assert not any(word.encode() in file.read_bytes() for word in (str(Path.cwd()), "hunter2", "inside"))

    shutil.rmtree("run/eval/rl")
    for out in ("m", "train", "groups.jsonl", "run/rl/m"):
        with pytest.raises(InputError, match="--out"):
            export("run", "model", out)
    assert Path("m/README.md").read_text() == card


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5"])
def test_merging_other_architectures(tiny, kind):
    learner = Learner(model := load(tiny(kind)), LearnerSettings(), 0)
    with torch.no_grad():
        for name, parameter in model.network.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.05)
    learner.save(Path("adapter"))
    write_merged(ModelSettings(name="adapter"), Path("m"))
    merged, trained = plain_logprobs(plain_model("m"), IDS), plain_logprobs(model.network, IDS)
    assert torch.allclose(merged, trained, atol=1e-3)
    assert not torch.allclose(merged, plain_logprobs(plain_model(tiny(kind)), IDS), atol=1e-2)


def test_a_card_hides_private_keys_whether_or_not_they_have_a_field():
    fields = ["model.device", "agent.command", "learner.hosts", "tasks.openenv.token_env", "sandbox.backend"]
    without_fields = ["model.weights", "agent.options.env.TOKEN", "tasks.openenv.reset.user"]
    settings = dict.fromkeys([*fields, *without_fields], "hunter2") | {"agent.options.parser": "json"}
    assert list(_recipe_lines(settings, set())) == ['agent.options.parser = "json"']


def test_a_reason_loses_its_paths_and_addresses():
    reason = (
        "/home/me/tasks/a: image org/b:1 was replaced by /my disk/root.tar, see ~/x/y and http://inside/z"
    )
    settings = {"sandbox.images.*": "/my disk/root.tar"}
    assert _without_paths(reason, settings) == "a: image org/b:1 was replaced by root.tar, see y and ..."
