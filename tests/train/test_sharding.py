"""What each of several ranks holds: its share of a micro-batch's tokens, and its share of the weights."""

import ctypes
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from shellcamp.core.errors import InputError
from shellcamp.core.records import Example
from shellcamp.engine import weights
from shellcamp.engine.loading import load_model
from shellcamp.recipe import LearnerSettings, ModelSettings
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy
from shellcamp.train.objective import Objective
from shellcamp.train.packing import split_batch
from shellcamp.train.sharding import check_sequence_parallel, full_tensor, own_part
from tests.support.gloo_ranks import on_ranks
from tests.support.learners import batch
from tests.support.tiny_models import load, make_tokenizer, on_each_device, plain_model

pytestmark = pytest.mark.heavy

M_MMAP_THRESHOLD = -3
LONG = Example(tuple(range(1, 98)) * 4, (0, *[1] * 387), (0,) * 388)
TRAINED_LATE = Example(tuple(range(50)), (0,) * 48 + (1, 1), (0,) * 50)
"""Only the last rank of a group has anything to predict."""


def make_learner(folder, **keys):
    """Make a learner on this rank if there are ranks, and otherwise in this process alone."""
    settings = ModelSettings(name=str(folder), device="cpu", dtype="float32")
    if not dist.is_initialized():
        return Learner(load_model(settings), LearnerSettings(**keys), 0)
    model = load_model(settings, "sharding")
    assert model.network.device.type == "meta"
    return Learner(model, LearnerSettings(ranks=dist.get_world_size(), **keys), 0, torch.device("cpu"))


def train(folder, group_size, **keys):
    """Return a batch's metrics and gradients, a score, and the bytes of one long episode's activations."""
    learner = make_learner(folder, sequence_parallel=group_size, **keys)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    objective = Objective(cross_entropy, 50, 1)
    shares = split_batch([*batch(), LONG, TRAINED_LATE], 49, learner.packing(), ranks // group_size)
    metrics = learner.accumulate(shares[rank // group_size], objective)
    gradients = {name: full_tensor(each.grad).numpy().copy() for name, each in learner.parameters.items()}
    learner.keep_reference()
    logprobs = learner.score_reference([[LONG]], 1)

    sizes = []
    weight_shapes = {tuple(sorted(parameter.shape)) for parameter in learner.model.network.parameters()}

    def keep(tensor):
        if tuple(sorted(tensor.shape)) not in weight_shapes:
            sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        learner.accumulate([[LONG]], objective)
    return {"metrics": metrics, "gradients": gradients, "logprobs": logprobs, "kept": sum(sizes)}


def train_each(cases):
    return [train(folder, group_size, **keys) for folder, group_size, keys in cases]


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_sequence_parallelism_gives_the_gradient_of_one_process(tiny, tmp_path, ranks):
    cases = [(tiny(kind), ranks, {"lora_rank": 0}) for kind in ("qwen3", "qwen3_5")]
    cases.append((tiny("qwen3_5"), 2, {"lora_rank": 2, "activation_checkpointing": True}))
    by_rank = on_ranks(ranks, tmp_path, train_each, cases)
    for (folder, group_size, keys), *results in zip(cases, *by_rank, strict=True):
        alone = train(folder, 1, **keys)
        for result in results:
            assert result["metrics"] == pytest.approx(alone["metrics"], rel=1e-4)
            assert result["logprobs"] == pytest.approx(alone["logprobs"], abs=1e-4)
            for name, gradient in alone["gradients"].items():
                assert abs(result["gradients"][name] - gradient).max() <= 1e-4 * abs(gradient).max(), name
            print(
                f"{folder.name}, {group_size} ranks: {result['kept'] / alone['kept']:.3f} of the activations"
            )
            assert result["kept"] <= 1.15 * alone["kept"] / group_size


def test_a_group_that_cannot_share_the_work_is_refused(tiny):
    with pytest.raises(ValidationError, match="sequence_parallel = 4 does not divide the 6 ranks"):
        LearnerSettings(ranks=3, nodes=2, sequence_parallel=4)
    with pytest.raises(InputError, match="choose a divisor of 2"):
        check_sequence_parallel(load(tiny("qwen3_5_text")).network, 4)
    with pytest.raises(InputError, match="not supported for this gemma2 model"):
        check_sequence_parallel(load(tiny("gemma2")).network, 2)


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def with_growth(work):
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is resident now.
    before = peak_bytes()
    return work(), peak_bytes() - before


def load_and_export(warm_up, folder, out):
    """Return by how many bytes this rank's peak memory grew in loading a model, and then in writing it."""
    # Otherwise glibc keeps freed tensors, and resident memory would not show what a rank holds.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    make_learner(warm_up, lora_rank=0)  # This imports what is imported late.
    learner, loading = with_growth(lambda: make_learner(folder, lora_rank=0))
    weights.FILE_BYTES = 8 << 20
    _, writing = with_growth(lambda: learner.export(out))
    dist.barrier()
    for parameter in learner.parameters.values():
        own_part(parameter).zero_()
    learner.load_weights(out)
    learner.export(out / "again")
    return loading, writing


@pytest.mark.slow
def test_each_of_four_ranks_loads_and_writes_only_a_part_of_a_mixture(tiny, tmp_path):
    tokenizer, folder = make_tokenizer(), tmp_path / "model"
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 7, "num_hidden_layers": 12}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model("qwen3_moe", vocab_size=len(tokenizer), **sizes, **heads)
    network = transformers.AutoModelForCausalLM.from_config(config)
    network.save_pretrained(folder, max_shard_size="100MB")
    tokenizer.save_pretrained(folder)
    size = sum(parameter.nbytes for parameter in network.parameters())

    growth = on_ranks(4, tmp_path, load_and_export, tiny("qwen3_moe"), folder, tmp_path / "out")
    print([f"loading {loading / size:.0%}, writing {writing / size:.0%}" for loading, writing in growth])
    assert max(map(max, growth)) <= 0.4 * size
    torch.testing.assert_close(plain_model(tmp_path / "out" / "again").state_dict(), network.state_dict())
    assert all(load_file(file) for file in (tmp_path / "out").glob("model-*-of-*.safetensors"))


@pytest.mark.parametrize("shift", [0, 1])
def test_a_head_that_is_stored_beside_an_equal_embedding_stays_tied(tiny, tmp_path, shift):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    transformers.AutoConfig.from_pretrained(folder, tie_word_embeddings=True).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + shift
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for use in ("training", "sharding"):
        model = load_model(ModelSettings(name=str(folder), device="cpu"), use)
        assert (model.network.lm_head.weight is model.network.model.embed_tokens.weight) == (not shift)
    assert model.files


def test_fused_experts_are_read_in_parts_beside_a_drafting_layer_with_separate_ones(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_5_moe_text"), tmp_path / "model")
    tensors = plain_model(folder).state_dict()
    for name in ("gate_proj", "up_proj", "down_proj"):
        tensors[f"mtp.layers.0.mlp.experts.0.{name}.weight"] = torch.zeros(4, 4)
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    name, part = "model.layers.1.mlp.experts.gate_up_proj", torch.zeros(2, 64, 64)
    load_model(ModelSettings(name=str(folder), device="cpu"), "sharding").files.fill(name, part, 1)
    assert torch.equal(part, tensors[name][1:3])


@on_each_device
def test_offloading_the_optimizer_changes_no_step(tiny, tmp_path, device):
    plain, offloaded, resumed = (
        Learner(load(tiny(), device), LearnerSettings(lora_rank=0, offload_optimizer=on), 0)
        for on in (False, True, True)
    )
    step = {"tokens": 50, "learning_rate": 1e-3}
    for learner in (plain, offloaded):
        learner.step(batch(), cross_entropy, **step)
    offloaded.save(tmp_path)
    resumed.load(tmp_path)
    for learner in (plain, offloaded, resumed):
        learner.step(batch()[:3], cross_entropy, **step)
    for learner in (offloaded, resumed):
        torch.testing.assert_close(learner.parameters, plain.parameters, rtol=0, atol=1e-4)
        assert all(moment.is_cpu for name, moment in learner.optimizer._state().items() if "exp_avg" in name)
