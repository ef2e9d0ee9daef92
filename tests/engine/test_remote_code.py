"""A model's own code runs only where the user has allowed it, and then goes with its weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import shellcamp
from shellcamp import InputError
from shellcamp.export.export import export
from shellcamp.recipe import ModelSettings
from shellcamp.train.examples import to_examples
from shellcamp.vllm.policy import _is_multimodal
from tests.support.evaluation import HOST, stored
from tests.support.tasks import write_task
from tests.support.tiny_models import load, plain_logprobs

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")]

CODE = '''
from pathlib import Path

import transformers

Path("imported").touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "MODEL_TYPE"


class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    pass


class OwnForCausalLM(transformers.LlamaForCausalLM):
    """A Llama whose embeddings are negated, and whose forward pass has few options."""

    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.register_forward_pre_hook(self.negate, with_kwargs=True)

    @staticmethod
    def negate(body, arguments, options):
        embeddings = -body.embed_tokens(options["input_ids"])
        return arguments, options | {"input_ids": None, "inputs_embeds": embeddings}

    def forward(self, input_ids, past_key_values=None, use_cache=None):
        return super().forward(input_ids=input_ids, past_key_values=past_key_values, use_cache=use_cache)
'''
REFUSED = r"set model\.trust_remote_code = true"


@pytest.fixture(autouse=True)
def nothing_asks_or_is_left_behind(monkeypatch, tmp_path):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("the user was asked"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")


def update(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def own_model(tiny, model_type="own", *, network=True, code=CODE):
    """Copy a tiny model, and give it code of its own for its tokenizer, and perhaps for the rest."""
    folder = Path(shutil.copytree(tiny(), "own")).resolve()
    (folder / "own.py").write_text(code.replace("MODEL_TYPE", model_type))
    classes = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    update(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=classes)
    if network:
        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
        update(folder / "config.json", model_type=model_type, auto_map=classes)
    return folder


def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def test_without_the_setting_no_code_runs_whatever_the_models_files_say(tiny):
    folder = own_model(tiny)
    for name in ("config.json", "tokenizer_config.json", "generation_config.json"):
        update(folder / name, trust_remote_code=True)
    with pytest.raises(InputError, match=REFUSED):
        load(folder)
    with pytest.raises(InputError, match=REFUSED):
        _is_multimodal(str(folder), ModelSettings())
    assert not Path("imported").exists()


def test_a_tokenizer_with_its_own_code_needs_the_setting_too(tiny):
    folder = own_model(tiny, network=False)
    with pytest.raises(InputError, match=REFUSED):
        load(folder)
    assert not Path("imported").exists()
    assert type(load(folder, trust_remote_code=True).chat.tokenizer).__name__ == "OwnTokenizer"


def test_a_known_architecture_stands_in_only_for_a_class_that_transformers_has(tiny):
    config = Path(shutil.copytree(tiny(), "own"), "config.json")
    update(config, auto_map={"AutoModelForCausalLM": "own.OwnForCausalLM"})
    with pytest.raises(InputError, match=REFUSED):
        load("own")
    update(config, auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    assert type(load("own").network) is transformers.LlamaForCausalLM


def test_code_that_cannot_be_imported_is_bad_input(tiny):
    folder = own_model(tiny, code=f"from transformers import LongGone\n{CODE}")
    with pytest.raises(InputError, match=r"cannot be imported.*LongGone"):
        load(folder, trust_remote_code=True)


@pytest.mark.parametrize(("model_type", "lora_rank"), [("own", 0), ("own", 4), ("llama", 4)])
def test_a_trusted_model_trains_and_exports_but_its_run_passes_on_no_trust(tiny, model_type, lora_rank):
    folder = own_model(tiny, model_type)
    for name in ("train/a", "held/b"):
        write_task(name, test="echo 0.$RANDOM > /logs/verifier/reward.txt", instruction=name)
    settings = HOST | {
        "model": {"name": str(folder), "context": 128, "device": "cpu"},
        "sampling.max_tokens": 4,
        "agent": {"system": "", "max_turns": 1},
        "tasks": {"train": "train", "held_out": "held"},
        "learner.lora_rank": lora_rank,
        "rl": {"steps": 1, "groups": 1, "group_size": 3, "learning_rate": 1e-2},
    }
    trusting = settings | {"model.trust_remote_code": True}
    checkpoint = shellcamp.run(shellcamp.load_recipe(None, trusting), "run").checkpoint
    (example,) = to_examples(stored("run/rl")[0], 1)
    sampled = torch.tensor(example.weights[1:]) > 0
    expected = plain_logprobs(reference(folder), example.ids)[sampled]
    assert torch.allclose(torch.tensor(example.logprobs[1:])[sampled], expected, atol=1e-4)
    assert shellcamp.run(shellcamp.load_recipe(None, trusting), "run").checkpoint == checkpoint

    with pytest.raises(InputError, match=r"model\.trust_remote_code"):
        shellcamp.run(shellcamp.load_recipe(None, settings), "run")
    with pytest.raises(InputError, match=REFUSED):
        load(checkpoint)
    with pytest.raises(InputError, match="--trust-remote-code"):
        export("run", "model", "exported")

    trained = plain_logprobs(load(checkpoint, trust_remote_code=True).network, example.ids)
    export("run", "model", "exported", trust_remote_code=True)
    shutil.rmtree(folder)
    assert torch.allclose(plain_logprobs(reference("exported"), example.ids), trained, atol=1e-4)
    assert not torch.allclose(trained[sampled], expected, atol=1e-4)
    assert "trust_remote_code" not in Path("exported/README.md").read_text()
