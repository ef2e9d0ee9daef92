"""The local sampler gives the log-probs of plain transformers, however it batches and caches."""

import asyncio
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shellcamp.core.errors import ModelError
from shellcamp.engine import decoders, delta_rule
from shellcamp.engine.drawing import draw
from shellcamp.engine.loading import takes_trees
from shellcamp.engine.sampler import LocalSampler
from shellcamp.recipe import SamplingSettings
from tests.support.tiny_models import FLAT, TREE, load, on_each_device, plain_logprobs, plain_model

pytestmark = pytest.mark.heavy


def sample(sampler, prompt, seed=0, stop=(), **settings):
    return sampler.sample(prompt, SamplingSettings(**{"max_tokens": 8} | settings), stop=stop, seed=seed)


def prompts(count, seed=0):
    rng = random.Random(seed)
    return [[5, 6, 7] + [rng.randrange(2, 5) for _ in range(rng.randrange(20))] for _ in range(count)]


@torch.no_grad()
def assert_exact(network, prompt, drawn, temperature=1.0):
    expected = plain_logprobs(network, [*prompt, *drawn.ids], temperature)[len(prompt) - 1 :]
    assert drawn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", [*TREE, "wide", "ungrouped", *FLAT])
@on_each_device
async def test_logprobs_are_those_of_plain_transformers(tiny, kind, device):
    network, plain = load(tiny(kind), device).network, plain_model(tiny(kind))
    assert takes_trees(network) == (kind not in FLAT)
    sampler = LocalSampler(network, 1024)
    work = [(prompt, (0.6, 1.0, 1.5)[index % 3]) for index, prompt in enumerate(prompts(9))]
    drawn = await asyncio.gather(*(sample(sampler, p, n, temperature=t) for n, (p, t) in enumerate(work)))
    for (prompt, temperature), each in zip(work, drawn, strict=True):
        assert_exact(plain, prompt, each, temperature)


@on_each_device
async def test_qwen3_5_decodes_in_one_batch_that_shares_no_state(tiny, monkeypatch, device):
    monkeypatch.setattr(delta_rule, "CHUNK_TOKENS", 7)
    network, plain, rows = load(tiny("qwen3_5"), device).network, plain_model(tiny("qwen3_5")), []
    network.model.embed_tokens.register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel()))
    sampler, work = LocalSampler(network, 100), [[5], *prompts(9)]  # Late ones join as others leave.
    drawn = await asyncio.gather(*(sample(sampler, p, n, max_tokens=n + 3) for n, p in enumerate(work)))
    for prompt, each in zip(work, drawn, strict=True):
        assert_exact(plain, prompt, each)
    assert len(rows) < sum(len(each.ids) for each in drawn) * 0.7


@on_each_device
async def test_long_prompts_and_a_shrinking_batch_stay_exact(tiny, device):
    """On a GPU this passes through graphs of several shapes, and comes back to them."""
    sampler, plain, rng = (
        LocalSampler(load(tiny(), device).network, 16384),
        plain_model(tiny()),
        random.Random(0),
    )
    for _ in range(2):
        work = [[rng.randrange(2, 99) for _ in range(rng.randrange(1, 400))] for _ in range(30)]
        drawn = await asyncio.gather(*(sample(sampler, p, n, max_tokens=n + 1) for n, p in enumerate(work)))
        for prompt, each in zip(work, drawn, strict=True):
            assert_exact(plain, prompt, each)


async def test_steps_padded_for_graphs_are_exact_and_have_few_shapes(tiny):
    sampler, plain, shapes = LocalSampler(load(tiny()).network, 4096), plain_model(tiny()), set()

    def run(function, *inputs):
        shapes.add(tuple(each.shape for each in inputs))
        function(*inputs)

    sampler._decoder._graphs, work = SimpleNamespace(run=run), prompts(40)
    drawn = await asyncio.gather(*(sample(sampler, p, n, max_tokens=n + 1) for n, p in enumerate(work)))
    for prompt, each in zip(work, drawn, strict=True):
        assert_exact(plain, prompt, each)
    assert 1 < len(shapes) < 12


@on_each_device
async def test_a_small_cache_and_prompts_fed_in_parts_change_nothing(tiny, monkeypatch, device):
    network, work = load(tiny(), device).network, prompts(40)
    alone = [await sample(LocalSampler(network, 64), prompt, n) for n, prompt in enumerate(work)]
    monkeypatch.setattr(decoders, "STEP_TOKENS", 7)
    tight = LocalSampler(network, 70)
    together = await asyncio.gather(*(sample(tight, prompt, n) for n, prompt in enumerate(work)))
    for first, second in zip(alone, together, strict=True):
        assert first.ids == second.ids and first.logprobs == pytest.approx(second.logprobs, abs=1e-4)


@on_each_device
async def test_equal_rollouts_share_a_row_and_later_turns_reuse_the_cache(tiny, device):
    sampler, prompt = LocalSampler(load(tiny(), device).network, 1024), list(range(2, 32))
    drawn = await asyncio.gather(*(sample(sampler, prompt, n, temperature=0) for n in range(8)))
    assert len({each.ids for each in drawn}) == 1
    assert sampler.computed_tokens == 30 + 7
    await sample(sampler, [*prompt, *drawn[0].ids, 3, 4], max_tokens=1)
    assert sampler.computed_tokens == 30 + 8 + 2


@on_each_device
async def test_a_request_joins_a_running_batch_and_a_cancelled_one_leaves(tiny, device):
    sampler = LocalSampler(load(tiny(), device).network, 2048)
    long = asyncio.ensure_future(sample(sampler, [2], max_tokens=2000))
    while sampler.computed_tokens < 3:
        await asyncio.sleep(0.001)
    await sample(sampler, [3], max_tokens=2)
    assert not long.done()
    long.cancel()
    await sample(sampler, [4] * 100, max_tokens=2)  # Fits only once the first has left.
    assert sampler.computed_tokens < 2000


@on_each_device
async def test_stop_token_ends_the_sample(tiny, device):
    sampler = LocalSampler(load(tiny(), device).network, 64)
    free = await sample(sampler, [2, 3])
    assert (await sample(sampler, [2, 3], stop=[free.ids[2]])).ids == free.ids[:3]


@on_each_device
async def test_new_weights_never_meet_an_old_cache(tiny, device):
    network, plain, prompt = load(tiny(), device).network, plain_model(tiny()), prompts(1)[0]
    sampler = LocalSampler(network, 2048)
    in_flight = asyncio.ensure_future(sample(sampler, prompt, max_tokens=600))
    await sample(sampler, prompt)
    for each in (network, plain):
        each.model.layers[0].self_attn.k_proj.weight.requires_grad_().data.mul_(2)
    await sampler.refresh(1)
    fresh = await sample(sampler, prompt)
    assert_exact(plain, prompt, fresh)
    assert (fresh.versions, (await in_flight).versions) == ((1, 1), (0, 1))


@on_each_device
async def test_a_failure_reaches_the_caller_and_the_sampler_goes_on(tiny, monkeypatch, device):
    sampler = LocalSampler(load(tiny(), device).network, 64)
    for bad in ([10**6], [-1], [2] * 60):
        with pytest.raises(ModelError):
            await sample(sampler, bad)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="ZeroDivision"):
        patch.setattr(decoders.TiledAttention, "attend", lambda *_: 1 / 0)
        await sample(sampler, [2])
    assert len((await sample(sampler, [2])).ids) == 8


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (1, 0.6)])
@on_each_device
def test_draws_follow_the_distribution(temperature, top_p, device):
    logits = torch.randn(1, 700, generator=torch.Generator().manual_seed(0)) * 2
    expected = (logits[0].double() / temperature).softmax(0).numpy()
    order = expected.argsort()[::-1]
    expected[order[np.searchsorted(expected[order].cumsum(), top_p) + 1 :]] = 0
    expected /= expected.sum()
    count = 20_000
    tokens, logprobs = draw(
        logits.to(device), [0] * count, np.arange(1, count + 1) / count, temperature, top_p
    )
    assert np.bincount(tokens, minlength=700) / count == pytest.approx(expected, abs=1.5 / count)
    assert logprobs == pytest.approx(np.log(expected[tokens]), abs=1e-4)
