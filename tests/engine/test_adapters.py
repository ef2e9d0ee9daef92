"""Checkpoints load rightly in other programs, and wherever their folder has been moved."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from shellcamp import InputError
from shellcamp.evals.identity import model_identity
from shellcamp.recipe import LearnerSettings
from shellcamp.store.lineage import ancestors
from shellcamp.store.runs import Manifest, begin
from shellcamp.train.learner import Learner
from tests.support.fake_vllm import FakeVllm
from tests.support.learners import trained_a_little
from tests.support.tiny_models import load, plain_logprobs, plain_model

pytestmark = pytest.mark.heavy

IDS = list(range(2, 20))


def train(start, folder, rank, **options):
    """Save a checkpoint that was trained from `start`, and return its log-probs."""
    _, learner = trained_a_little(start, rank, **options)
    learner.save(Path(folder))
    return torch.tensor(learner.logprobs(IDS))


def assert_gives(network, expected):
    torch.testing.assert_close(plain_logprobs(network, IDS), expected, rtol=0, atol=1e-4)


def foreign_adapter(base, folder, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options)
    peft.get_peft_model(plain_model(base), config).save_pretrained(folder)


def new_run(folder, start, rank):
    """Return the place of a checkpoint in a run that starts from `start`."""
    Path(folder).mkdir(parents=True)
    settings = model_identity(str(start)) | {"learner.lora_rank": rank}
    begin(Path(folder), Manifest(kind="run", settings=settings))
    return Path(folder, "rl/step-000001")


def test_plain_peft_loads_a_whole_chain_and_training_resumes_from_it(tiny):
    foreign_adapter(tiny(), "first", use_rslora=True, layers_to_transform=[1])
    train("first", "second", 3, lora_alpha=5)
    expected = train("second", "third", 4)
    resumed = Learner(load("second"), LearnerSettings(lora_rank=4), 1)
    resumed.load(Path("third"))
    assert resumed.logprobs(IDS) == expected.tolist()
    with pytest.raises(InputError, match="lora_rank"):
        Learner(load("second"), LearnerSettings(lora_rank=2), 1).load(Path("third"))

    for lower in ("first", "second"):
        shutil.rmtree(lower)
    assert_gives(peft.AutoPeftModelForCausalLM.from_pretrained("third"), expected)
    assert_gives(peft.PeftModel.from_pretrained(plain_model(tiny()), "third"), expected)
    assert_gives(plain_model("third"), expected)
    assert_gives(load("third").network, expected)


def test_an_adapter_that_cannot_be_stacked_is_refused_before_training(tiny):
    foreign_adapter(tiny(), "dora", use_dora=True)
    with pytest.raises(InputError, match=r"dora: .*cannot be stacked.*merge_and_unload"):
        Learner(load("dora"), LearnerSettings(), 0)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_an_adapter_of_qwen3_5_acts_on_its_text_model_and_on_the_whole(tiny):
    base = tiny("qwen3_5")
    train(base, "first", 2)
    expected = train("first", "second", 2)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(base)
    assert_gives(peft.PeftModel.from_pretrained(whole, "second"), expected)
    assert_gives(peft.PeftModel.from_pretrained(plain_model(base), "second"), expected)
    assert_gives(plain_model("second"), expected)
    assert_gives(load("second").network, expected)
    server = FakeVllm(base)  # Like vLLM, it skips the names that match no layer of the whole model.
    try:
        server.load_lora_adapter({"lora_name": "mine", "lora_path": "second"})
    finally:
        server.kill()
    assert_gives(server.adapters["mine"], expected)


@pytest.mark.parametrize("rank", [2, 0])
def test_weights_get_the_modes_of_other_files(tiny, rank):
    before = os.umask(0o027)
    try:
        train(tiny(), "saved", rank)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in Path("saved").rglob("*") if file.is_file()} == {0o640}


def test_checkpoints_find_their_base_after_a_move(tiny):
    train(tiny(), whole := new_run("loop/1", tiny(), 0), 0)
    train(whole, lower := new_run("loop/2", whole, 2), 2)
    expected = train(lower, new_run("loop/3", lower, 2), 2)
    # Earlier releases stored only the upper adapter, which named the lower one as its base.
    chained = new_run("loop/4", lower, 2)
    below = load(lower).network
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(below, config)).save_pretrained(chained)
    assert json.loads((chained / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        lower.resolve()
    )

    Path("elsewhere").mkdir()
    moved = Path("loop").rename("elsewhere/renamed").resolve()
    for decoy in (False, True):
        if decoy:  # A new campaign in the old place has other weights under the same names.
            for checkpoint in (whole, lower):
                shutil.copytree(tiny(), checkpoint)
        assert_gives(load(moved / "3/rl/step-000001").network, expected)
        assert_gives(load(moved / "4/rl/step-000001").network, plain_logprobs(adapted, IDS))
    lineage = [str(moved / f"{run}/rl/step-000001") for run in (2, 1)]
    assert ancestors(str(moved / "3/rl/step-000001")) == [*lineage, str(tiny())]

    shutil.rmtree("loop")
    shutil.rmtree(moved / "1")
    with pytest.raises(InputError, match=r"its base .*loop/1/rl/step-000001 is gone"):
        load(moved / "3/rl/step-000001")
