"""The learner's gradients and log-probs are those of plain transformers and peft."""

import asyncio
import math
from typing import get_args

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp import ShellcampError
from shellcamp.core.records import Example
from shellcamp.engine import head
from shellcamp.engine.loading import Packing
from shellcamp.engine.sampler import LocalSampler
from shellcamp.recipe import LearnerSettings, SamplingSettings
from shellcamp.train import losses
from shellcamp.train.learner import Learner
from shellcamp.train.packing import pack, split_batch
from tests.support.learners import DPPO, batch, trained_a_little
from tests.support.tiny_models import FLAT, TREE, load, on_each_device, plain_logprobs, plain_model

pytestmark = pytest.mark.heavy


def reload_plainly(base, learner, folder, rank):
    folder.mkdir()
    learner.save(folder)
    return (
        peft.PeftModel.from_pretrained(plain_model(base), folder, is_trainable=True).eval()
        if rank
        else plain_model(folder)
    )


@on_each_device
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("kind", [*TREE, "wide", *FLAT])
def test_packed_gradients_equal_those_of_plain_transformers_and_peft(
    tiny, tmp_path, monkeypatch, kind, rank, device
):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(head, "VOCABULARY_TILE", 7 if kind == "llama" else 270)
    _, learner = trained_a_little(tiny(kind), rank, device, micro_batch_tokens=90)
    plain = reload_plainly(tiny(kind), learner, tmp_path / "saved", rank)
    metrics = learner.backward(batch(), DPPO, tokens=50, temperature=0.8)
    total = 0
    for example in batch():
        logprobs = plain_logprobs(plain, example.ids, 0.8)
        total += (
            DPPO(logprobs, torch.tensor(example.logprobs[1:]), torch.tensor(example.weights[1:]))[0].sum()
            / 50
        )
    total.backward()
    assert metrics["loss"] == pytest.approx(total.item(), rel=1e-3, abs=1e-5)
    expected = {name.removeprefix("base_model.model."): each.grad for name, each in plain.named_parameters()}
    largest = max(float(expected[name].abs().max()) for name in learner.parameters)
    assert largest > 1e-3
    for name, parameter in learner.parameters.items():
        torch.testing.assert_close(parameter.grad.cpu(), expected[name], rtol=1e-3, atol=1e-4 * largest)


@on_each_device
@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.7])
@pytest.mark.parametrize(("kind", "rank"), [("wide", 4), ("wide", 0), ("qwen3_moe", 4), ("qwen3_5_text", 4)])
async def test_sampler_and_learner_agree_after_a_step(tiny, kind, rank, temperature, device):
    model = load(tiny(kind), device)
    learner, sampler = Learner(model, LearnerSettings(lora_rank=rank), 0), LocalSampler(model.network, 512)
    sampling = SamplingSettings(temperature=temperature, max_tokens=12)
    for version in (1, 2):  # Sampling first leaves caches and graphs that the step makes stale.
        await asyncio.gather(*(sampler.sample([5, 6], sampling, stop=(), seed=n) for n in range(6)))
        learner.step(batch(), losses.cross_entropy, tokens=10, learning_rate=3e-3)
        await sampler.refresh(version)
    drawn = await asyncio.gather(*(sampler.sample([5, 6], sampling, stop=(), seed=n) for n in range(6)))
    examples = [Example((5, 6, *s.ids), (0, 0, *[1] * 12), (0, 0, *s.logprobs)) for s in drawn]
    assert learner.backward(examples, DPPO, tokens=72, temperature=temperature)["logprob_gap_max"] < 1e-3


@on_each_device
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("kind", ["wide", "qwen3"])
async def test_bfloat16_is_as_near_to_float32_as_in_plain_transformers(tiny, tmp_path, kind, rank, device):
    model = load(tiny(kind), device, dtype="bfloat16")
    learner, sampler = Learner(model, LearnerSettings(lora_rank=rank), 0), LocalSampler(model.network, 1024)
    learner.step(batch(), losses.cross_entropy, tokens=10, learning_rate=3e-3)
    await sampler.refresh(1)
    sampling = SamplingSettings(max_tokens=40)
    drawn = await asyncio.gather(*(sampler.sample([5, 6], sampling, stop=(), seed=n) for n in range(12)))
    examples = [Example((5, 6, *s.ids), (0, 0, *[1] * 40), (0, 0, *s.logprobs)) for s in drawn]
    gap = learner.backward(examples, losses.cross_entropy, tokens=1)["logprob_gap"]

    def plainly(network):
        logprobs = torch.stack([plain_logprobs(network, example.ids)[1:] for example in examples])
        (-logprobs.sum()).backward()
        grads = [each.grad.flatten().float() for each in network.parameters() if each.requires_grad]
        network.zero_grad()
        return logprobs.detach(), torch.cat(grads)

    plain = reload_plainly(tiny(kind), learner, tmp_path / "saved", rank)
    (exact, exact_grad), (rough, rough_grad) = plainly(plain), plainly(plain.bfloat16())
    rounding = (rough - exact).abs().mean()
    assert (torch.tensor([s.logprobs for s in drawn]) - exact).abs().mean() < 2 * rounding
    assert gap < 2 * rounding
    grad = torch.cat([each.grad.flatten().float().cpu() for each in learner.optimizer.masters.values()])
    assert (grad - exact_grad).norm() < 2 * (rough_grad - exact_grad).norm()


@on_each_device
@pytest.mark.parametrize("rank", [0, 4])
def test_a_checkpoint_restores_weights_and_optimizer(tiny, tmp_path, rank, device):
    _, first = trained_a_little(tiny(), rank, device)
    first.save(tmp_path)
    second = Learner(load(tiny(), device), LearnerSettings(lora_rank=rank), 1)
    second.load(tmp_path)
    for learner in (first, second):
        learner.step(batch()[:4], losses.cross_entropy, tokens=10, learning_rate=1e-2)
    torch.testing.assert_close(first.parameters, second.parameters)


def test_echo_adds_a_cross_entropy_that_the_loss_and_its_metrics_do_not_see(tiny):
    learner, plain = Learner(load(tiny()), LearnerSettings(lora_rank=0), 0), plain_model(tiny())
    example = Example((5, 6, 7, 8, 9), (0, 1, -1, 0, 0), (0, -6, -6, 0, 0), echo=(0, 0, 0.2, 0, 0.1))
    metrics = learner.backward([example], DPPO, tokens=4)
    logprobs = plain_logprobs(plain, example.ids)
    echo = -(0.2 * logprobs[1] + 0.1 * logprobs[3]) / 4
    (DPPO(logprobs[:2], torch.tensor([-6, -6]), torch.tensor([1, -1]))[0].sum() / 4 + echo).backward()
    entropy = torch.distributions.Categorical(logits=plain(torch.tensor([[5, 6]])).logits).entropy().mean()
    expected = {"echo_loss": echo, "entropy": entropy, "logprob_gap_max": (logprobs[:2] + 6).abs().max()}
    for name, value in expected.items():
        assert metrics[name] == pytest.approx(value.item(), rel=1e-4)
    assert metrics["trained_tokens"] == 2
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(learner.parameters[name].grad, parameter.grad, rtol=1e-3, atol=1e-5)
    only_echo = Example((5, 6), (0, 0), (0, 0), echo=(0, 1))
    assert learner.step([only_echo], DPPO, tokens=1, learning_rate=1e-3)["trained_tokens"] == 0


@on_each_device
def test_a_gradient_that_is_not_finite_changes_nothing(tiny, device):
    (_, first), (_, second) = (trained_a_little(tiny(), 4, device) for _ in range(2))
    bad = Example((5, 6), (0, math.inf), (0, 0))
    assert first.step([bad], losses.cross_entropy, tokens=1, learning_rate=1)["skipped"] == 1
    for learner in (first, second):
        assert learner.step(batch(), losses.cross_entropy, tokens=10, learning_rate=1e-2)["skipped"] == 0
    torch.testing.assert_close(first.parameters, second.parameters)


def test_nothing_to_train_on_is_an_error(tiny):
    learner = Learner(load(tiny()), LearnerSettings(), 0)
    with pytest.raises(ShellcampError, match="no token"):
        learner.step([Example((2, 3), (0, 0), (0, 0))], DPPO, tokens=1, learning_rate=1)


TOKENS = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0.0, 1.0, -0.5])), max_size=12)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(TOKENS, max_size=8), st.integers(1, 40), st.sampled_from(get_args(Packing)), st.integers(1, 3)
)
def test_packing_keeps_every_prediction_with_its_context(sequences, limit, packing, ranks):
    examples = [
        Example((0, *(t for t, _ in s)), (0, *(w for _, w in s)), tuple(range(len(s) + 1))) for s in sequences
    ]
    expected = [(e.ids[:n], e.ids[n], w, n) for e in examples for n, w in enumerate(e.weights) if w]
    found = []
    shares = split_batch(examples, limit, packing, ranks) if expected else [[]]
    assert len({len(share) for share in shares}) == 1
    for each in (pack(micro_batch, packing, ranks) for share in shares for micro_batch in share):
        contexts = [tuple(each.ids[index] for index in path) for path in each.paths]
        if packing == "tree":
            assert len(set(contexts)) == len(contexts), "a shared prefix is there once"
        assert contexts and len(contexts) % ranks == 0
        assert not each.branches or (packing != "alone" and len(each.ids) - each.filler <= limit)
        found += zip(
            (contexts[row] for row in each.rows), each.targets, each.weights, each.logprobs, strict=True
        )
    assert sorted(found) == sorted(expected)
