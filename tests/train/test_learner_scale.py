"""What real models and long episodes ask of the learner."""

import asyncio
import errno
import json
import random

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.records import Example
from shellcamp.engine import attention, chunked_mlp, delta_rule, head
from shellcamp.engine.adapters import served_name
from shellcamp.engine.forward import hidden_states
from shellcamp.engine.sampler import LocalSampler
from shellcamp.recipe import LearnerSettings, SamplingSettings
from shellcamp.train import predictions
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy
from tests.support.learners import batch, trained_a_little
from tests.support.tiny_models import CUDA, load, on_each_device, plain_logprobs, plain_model

pytestmark = pytest.mark.heavy


@on_each_device
@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe_text"])
def test_the_paths_for_long_sequences_give_plain_gradients(tiny, monkeypatch, kind, device):
    monkeypatch.setattr(predictions, "TILED_LENGTH", 0)
    monkeypatch.setattr(attention, "FEW_QUERIES", 3)
    monkeypatch.setattr(chunked_mlp, "LONG_SEQUENCE", 2)
    monkeypatch.setattr(chunked_mlp, "_CHUNK_TOKENS", 11)
    monkeypatch.setattr(delta_rule, "CHUNK_TOKENS", 4)
    monkeypatch.setattr(delta_rule, "SEGMENT_CHUNKS", 3)
    settings = LearnerSettings(lora_rank=0, activation_checkpointing=True)
    learner, plain = Learner(load(tiny(kind), device), settings, 0), plain_model(tiny(kind))
    first = batch()[0]
    late_fork = Example((*first.ids[:-3], 9, 9, 9), (0, *[1] * (len(first.ids) - 1)), first.logprobs)
    examples = [*batch()[:7], late_fork]
    learner.backward(examples, cross_entropy, tokens=50)
    for example in examples:
        (-plain_logprobs(plain, example.ids) @ torch.tensor(example.weights[1:]).float() / 50).backward()
    for name, each in plain.named_parameters():
        ours, largest = learner.parameters[name].grad.cpu(), float(each.grad.abs().max())
        torch.testing.assert_close(ours, each.grad, rtol=1e-3, atol=1e-3 * largest)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("rank", [0, 4])
def test_a_learner_leaves_the_gpu_and_comes_back_the_same(tiny, rank, device):
    stays, leaves = (
        Learner(load(tiny("wide"), device, dtype="bfloat16"), LearnerSettings(lora_rank=rank), 0)
        for _ in range(2)
    )
    for _ in range(2):
        for learner in (stays, leaves):
            learner.step(batch()[:1], cross_entropy, tokens=10, learning_rate=1e-3)
        tensors = [*leaves.model.network.parameters(), *leaves.optimizer._state().values()]
        held, before = (
            sum(each.nbytes for each in tensors if each.numel() > 999),
            torch.cuda.memory_allocated(),
        )
        del tensors
        leaves.set_resident(False)
        assert before - torch.cuda.memory_allocated() >= held
        leaves.set_resident(True)
    torch.testing.assert_close(leaves.optimizer.masters, stays.optimizer.masters)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@on_each_device
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
def test_no_tensor_comes_near_the_square_of_a_long_sequence(tiny, monkeypatch, kind, device):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1 << 18)  # A GPU would take all these logits in one chunk.
    rng, length = random.Random(0), 2000
    examples = [
        Example(
            (5,) * 80 + tuple(rng.choices(range(99), k=length - 80)), (0, *[1] * (length - 1)), (0,) * length
        )
        for _ in range(2)
    ]
    learner = Learner(load(tiny(kind), device), LearnerSettings(micro_batch_tokens=2 * length), 0)
    with Largest() as seen:
        metrics = learner.backward(examples, cross_entropy, tokens=1)
    assert length * 64 <= seen.elements < length**2 / 4
    assert (metrics["packed_tokens"] < 2 * (length - 1)) == (kind == "qwen3")


def test_activation_checkpointing_keeps_less(tiny):
    def kept(on):
        learner, sizes = Learner(load(tiny()), LearnerSettings(activation_checkpointing=on), 0), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            learner.backward(batch(), cross_entropy, tokens=1)
        return sum(sizes)

    assert kept(True) < kept(False) / 2


@on_each_device
def test_bfloat16_keeps_steps_too_small_for_it_even_across_a_checkpoint(tiny, tmp_path, device):
    first, second = (
        Learner(load(tiny(), device, dtype="bfloat16"), LearnerSettings(lora_rank=0), 0) for _ in range(2)
    )
    name = "model.norm.weight"  # Near 1, where bf16 has steps of 0.004 or 0.008.
    start = first.parameters[name].detach().clone()
    first.step(batch()[:2], cross_entropy, tokens=10, learning_rate=1e-3)
    assert torch.equal(first.parameters[name], start)
    first.save(tmp_path)
    second.load(tmp_path)
    for learner in (first, second) * 5:
        learner.step(batch()[:2], cross_entropy, tokens=10, learning_rate=1e-3)
    assert (first.parameters[name] != start).float().mean() > 0.5
    torch.testing.assert_close(first.optimizer.masters, second.optimizer.masters, rtol=0, atol=1e-4)


@on_each_device
@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
async def test_the_head_is_float32_in_learner_and_sampler(tiny, kind, device):
    model = load(tiny(kind), device, dtype="bfloat16")
    network = model.network
    network.lm_head.weight.data *= 8  # Logits of a real model's size, which bf16 would round by 0.03.
    learner, sampler = Learner(model, LearnerSettings(), 0), LocalSampler(network, 64)
    settings = SamplingSettings(temperature=4, max_tokens=1)
    drawn = await asyncio.gather(*(sampler.sample([5], settings, stop=(), seed=n) for n in range(8)))
    with torch.no_grad():
        ours = hidden_states(network, torch.tensor([5, 6], device=device))[0]
        # The sampler's own layers round a little differently.
        theirs = sampler._decoder._hidden[0] if kind == "llama" else ours
        exact, sampled = (
            (network.lm_head.weight.double() @ h.double() / 4).log_softmax(0) for h in (ours, theirs)
        )
    for each in drawn:
        assert each.logprobs[0] == pytest.approx(sampled[each.ids[0]].item(), abs=1e-4)
        assert learner.logprobs([5, *each.ids], 4)[0] == pytest.approx(exact[each.ids[0]].item(), abs=1e-4)


@on_each_device
@pytest.mark.parametrize("rank", [0, 4])
def test_qwen3_5_as_published_trains_and_exports_under_its_own_names(tiny, tmp_path, rank, device):
    base, ids = tiny("qwen3_5"), [5, 6, 7, 8, 2, 3]
    _, learner = trained_a_little(base, rank, device)
    learner.save(tmp_path)
    expected = pytest.approx(learner.logprobs(ids), abs=1e-4)
    assert plain_logprobs(plain_model(base), ids).tolist() != expected
    (file,) = tmp_path.glob("*.safetensors")
    described = {name for name, _, _ in learner.describe_weights()}
    assert set(load_file(file)) == described | {served_name(name, True) for name in described}
    text = {name for name in load_file(base / "model.safetensors") if ".visual." not in name}
    if rank:
        adapted = {name.removeprefix("base_model.model.").split(".lora_")[0] for name in described}
        assert {f"model.language_{name}.weight" for name in adapted} < text
        plain = peft.PeftModel.from_pretrained(plain_model(base), tmp_path)
    else:
        assert set(load_file(file)) == text
        assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["Qwen3_5ForCausalLM"]
        plain = plain_model(tmp_path)
    for network in (load(tmp_path).network, plain):
        assert plain_logprobs(network, ids).tolist() == expected
    fresh = Learner(load(base, device), LearnerSettings(lora_rank=rank), 1)
    fresh.load_weights(tmp_path)
    assert fresh.logprobs(ids) == expected


def test_an_adapter_made_on_the_whole_of_qwen3_5_reaches_its_text_model(tiny, tmp_path):
    wrapper = transformers.AutoModelForImageTextToText.from_pretrained(tiny("qwen3_5"))
    config = peft.LoraConfig(target_modules=["in_proj_qkv", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(wrapper, config)
    adapted.save_pretrained(tmp_path)
    ours, theirs = (plain_logprobs(each, [5, 6, 7, 8]) for each in (load(tmp_path).network, adapted))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_experts_are_exported_one_by_one_as_they_were_published(tiny, tmp_path):
    Learner(load(tiny("qwen3_moe")), LearnerSettings(lora_rank=0), 0).export(tmp_path)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, tiny("qwen3_moe")))
    torch.testing.assert_close(ours, theirs)
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in ours


@pytest.mark.parametrize("file", ["optimizer/__0_0.distcp", "adapter_config.json", "tokenizer.json"])
def test_a_full_disk_is_an_oserror(tiny, tmp_path, file):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / file).symlink_to("/dev/full")
    with pytest.raises(OSError) as caught:
        Learner(load(tiny()), LearnerSettings(), 0).save(tmp_path)
    assert caught.value.errno == errno.ENOSPC


def test_a_checkpoint_that_does_not_fit_is_refused(tiny, tmp_path):
    _, learner = trained_a_little(tiny(), 4)
    learner.save(tmp_path)
    with pytest.raises(InputError, match=r"learner\.lora_rank"):
        Learner(load(tiny()), LearnerSettings(lora_rank=8), 0).load(tmp_path)
    (tmp_path / "optimizer/__0_0.distcp").write_bytes(b"")
    with pytest.raises(ShellcampError, match="optimizer's state cannot be read"):
        learner.load(tmp_path)
