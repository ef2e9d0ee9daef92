"""The recipes that ship, their dry runs, and what --smoke makes of a recipe."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.evals.identity import stored_settings
from shellcamp.recipe.loading import for_evaluation, shipped
from shellcamp.recipe.published import departures
from shellcamp.runs.plan import plan
from shellcamp.runs.shapes import SHIPPED, find_shape
from shellcamp.runs.smoke import cut_down
from tests.support.evaluation import HOST, dotted
from tests.support.files import write_files
from tests.support.processes import cli
from tests.support.tasks import write_task

ARCHITECTURES = ("qwen3_5_text", "qwen3_5_text", "llama", "llama", "llama", "qwen3", "qwen3", "qwen3_moe")
SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def planned(name, **settings):
    return plan(load_recipe(name, dotted(settings)))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "gpus", "published"),
    [("tmax-2b", 32, True), ("tmax-9b", 64, True), ("tmax-2b-node", 8, False), ("tmax-2b-lora", 1, False)],
)
def test_shipped_recipes_fit_their_cards_and_end_in_terminal_bench(name, gpus, published):
    found = plan(load_recipe(name), scheduled=True)
    assert (found.gpus, found.warnings, found.stages) == (gpus, [], ["base", "rl"])
    assert (found.tasks["train"], found.tasks["held_out"]) == (14600, 89)
    assert any("sequence_parallel" in line for line in found.not_honoured) != published
    assert any("this recipe has" in line for line in found.not_honoured) != published


def test_a_copy_of_a_shipped_recipe_is_compared_with_the_published_run():
    Path("mine.toml").write_text(shipped()["tmax-2b"].read_text().replace("lag = 4", "lag = 2"))

    def listed(**settings):
        recipe = load_recipe("mine.toml", dotted(settings))
        return departures(recipe.follows, stored_settings(recipe))

    assert [line for line in listed() if "this recipe has" in line] == ["rl.lag = 4: this recipe has 2"]
    (only_by_default,) = set(listed()) - set(listed(rl__tampered="keep"))
    assert only_by_default.startswith("the verifier alone decides")
    assert cut_down(load_recipe("mine.toml")).follows == "tmax"
    with pytest.raises(InputError, match=r"follows = 'tmx': .*did you mean 'tmax'"):
        listed(follows="tmx")


def test_the_published_run_is_not_among_the_stored_settings():
    followed, alone = (load_recipe("tmax-2b", {"follows": name}) for name in ("TMax", ""))
    assert followed.follows == "tmax" and stored_settings(followed) == stored_settings(alone)


@pytest.mark.heavy
def test_a_dry_run_needs_no_torch_and_reaches_for_nothing():
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, peft=None, ray=None)\n"
        "def refuse(event, arguments):\n"
        "    if event == 'socket.getaddrinfo' or event == 'subprocess.Popen' and 'git' in arguments[1]:\n"
        "        raise SystemExit(event)\n"
        "sys.addaudithook(refuse); import shellcamp.__main__"
    )
    command = [sys.executable, "-c", program, "run", "tmax-9b", "--dry-run", "--json"]
    env = os.environ | {"SHELLCAMP_CACHE": "cache", "HF_HOME": "hub"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    found = json.loads(done.stdout)
    assert found.keys() >= {"stages", "tasks", "skipped_tasks", "settings", "processes", "memory"}
    assert found["tokens"]["rl_step"] == 8 * 32 * 67584 and "learner.hosts" in done.stderr
    assert not [path for name in ("runs", "cache/benchmarks", "hub") for path in Path(name).rglob("*")]


@pytest.mark.heavy
def test_too_much_memory_is_warned_of():
    done = cli("run", "tmax-2b-node", "--dry-run", "--set", "learner.micro_batch_tokens=600000")
    assert done.returncode == 0 and "more than an 80 GB card" in done.stderr
    assert "GPUs: 8" in done.stdout and "- learner.sequence_parallel = 4" in done.stdout
    assert "vllm.tensor_parallel" in planned("tmax-9b", vllm__gpu_memory=0.2).warnings[0]


@pytest.mark.heavy
def test_memory_follows_the_ranks_and_the_context():
    four = planned("tmax-2b-node", learner__ranks=4).memory["learner"]
    two = planned("tmax-2b-node", learner__ranks=2, model__context=2 * 67584).memory["learner"]
    assert two["activations"] == 2 * four["activations"]
    extra = two["weights_and_optimizer"] - four["weights_and_optimizer"]
    assert extra == 20 * find_shape("Qwen/Qwen3.5-2B").parameters // 4
    shared = planned("tmax-2b-node", learner__ranks=4, learner__sequence_parallel=4).memory["learner"]
    assert 2 * shared["activations"] == four["activations"]
    large = plan(load_recipe("general-agent-30b-a3b"), scheduled=True)
    assert large.memory["learner"]["total"] < 64e9


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        *zip(ARCHITECTURES, SHIPPED.values(), strict=True),
        ("qwen3_5", {}),
        ("qwen3_moe", {"num_hidden_layers": 2}),
    ],
)
def test_parameters_are_counted_as_transformers_does(kind, sizes):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    config.save_pretrained("model")
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    assert find_shape("model").parameters == pytest.approx(network.num_parameters(), rel=1e-3)


@pytest.mark.heavy
def test_a_shape_comes_from_an_adapters_base_or_the_cache_or_is_unknown(monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    assert planned("tmax-2b-lora", model__name="some/model").memory is None
    files = {
        "hub/models--some--model/refs/main": "abc",
        "hub/models--some--model/snapshots/abc/config.json": "\ufeff" + json.dumps(SMALL),
        "adapter/adapter_config.json": json.dumps({"base_model_name_or_path": "some/model"}),
        "broken/config.json": "[",
    }
    write_files(".", files)
    assert find_shape("adapter").hidden_size == 32 and find_shape("broken") is None


@pytest.mark.heavy
def test_folders_are_read_beside_benchmarks():
    write_task("set/a"), write_task("set/b", files={"task.toml": "["})
    assert (found := planned("tmax-2b-lora", tasks__train="set", **HOST)).tasks["train"] == 1
    assert found.skipped_tasks == 1
    few = {
        "tasks__generate": {"train": 2, "held_out": 1, "families": ["copy-file"], "unseen": ["last-lines"]}
    }
    mixed = planned("families", tasks__held_out="terminal-bench@2.1", **few).tasks
    assert mixed == planned("families", **few).tasks | {"held_out": 89}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks__held_out": "terminal-bnch@2.0"}, "did you mean"),
        ({"tasks__held_out": "TMax@2026-07-01"}, "both the train and the held_out"),
        ({"tasks__train": ""}, "no train tasks"),
        ({"tasks__dev": "nowhere", "rl__eval_every": 5}, "no such folder"),
        ({"model__context": 10**6}, "takes at most"),
        ({"sampling__top_p": 0.95}, "top_p"),
        ({"eval__agent__name": "tmx"}, "did you mean 'tmax'"),
    ],
)
def test_a_dry_run_finds_mistakes(settings, message):
    with pytest.raises(InputError, match=message):
        planned("tmax-2b-lora", **settings)


def test_smoke_cuts_the_work_and_keeps_the_processes():
    whole = load_recipe("tmax-2b", {"sft": {}, "distill": {}, "eval.agent.max_turns": 99})
    small = cut_down(whole)
    found = plan(small, scheduled=True)
    assert found.stages == ["base", "sft", "distill", "rl"] and max(found.tasks.values()) == 4
    assert (small.rl.steps, small.rl.flat_groups, for_evaluation(small).agent.max_turns) == (2, "keep", 4)
    assert found.processes == plan(whole, scheduled=True).processes and cut_down(small) == small


@pytest.mark.heavy
def test_slurm_writes_a_job_and_spares_other_files():
    arguments = ("run", "tmax-9b", "--set", "seed=7", "--slurm")
    done = cli(*arguments, "jobs/9b.sh")
    script = Path("jobs/9b.sh").read_text()
    assert done.returncode == 0 and "warning" not in done.stderr and not Path("runs").exists()
    assert "#SBATCH --nodes=8" in script and "seed=7" in script
    Path("mine.toml").write_text("seed = 1")
    assert cli(*arguments, "mine.toml").returncode == 2 and Path("mine.toml").read_text() == "seed = 1"


def test_a_dry_run_misses_the_data_that_a_run_would():
    with pytest.raises(InputError, match=r"sft\.data = 'nowhere': no such file"):
        planned("tmax-2b-lora", sft__data="nowhere")
