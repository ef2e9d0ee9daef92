"""Each loss and its gradient match the formula."""

import math
import random
from functools import partial
from pathlib import Path

import pytest
import torch

from shellcamp import InputError
from shellcamp.recipe import RlSettings
from shellcamp.train import losses
from shellcamp.train.losses import grpo, prime
from tests.support.learners import DPPO

pytestmark = pytest.mark.heavy


def reference_dppo(pi, mu, advantage):
    ratio = pi / mu
    away = (advantage > 0 and ratio > 1) or (advantage < 0 and ratio < 1)
    loss = 0 if abs(pi - mu) > 0.1 and away else -ratio * advantage
    return loss, loss


def reference_grpo(pi, mu, advantage):
    plain, clipped = pi / mu * advantage, min(max(pi / mu, 0.8), 1.2) * advantage
    return -min(plain, clipped), -plain if plain <= clipped else 0


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (DPPO, reference_dppo),
        (partial(grpo.loss, clip=0.2), reference_grpo),
        (losses.cross_entropy, lambda pi, mu, weight: (-weight * math.log(pi), -weight)),
    ],
)
def test_losses_match_a_plain_reference(loss, reference):
    """Each reference gives the loss and its derivative by the log-prob."""
    rng = random.Random(0)
    cases = [(rng.random(), rng.random(), rng.uniform(-1, 1)) for _ in range(500)]
    pi, mu, weights = torch.tensor(cases, dtype=torch.float64).T
    logprobs = pi.log().requires_grad_()
    values, masked = loss(logprobs, mu.log(), weights)
    values.sum().backward()
    expected, slopes = zip(*(reference(*case) for case in cases), strict=True)
    assert values.tolist() == pytest.approx(expected) and logprobs.grad.tolist() == pytest.approx(slopes)
    assert masked.tolist() == [slope == 0 for slope in slopes]


def test_primes_loss_masks_by_direction_and_keeps_its_pull():
    new = torch.tensor([0.8, 0.8, 0.2, 0.6]).log().requires_grad_()
    values, masked = prime.loss(
        new, torch.full((4,), 0.5).log(), torch.tensor([1.0, -1, -1, 1]), divergence=0.2
    )
    pull = [1e-3 * math.log(ratio) ** 2 for ratio in (1.6, 1.6, 0.4, 1.2)]
    assert masked.tolist() == [True, False, True, False]
    assert values.tolist() == pytest.approx([pull[0], 1.6 + pull[1], pull[2], -1.2 + pull[3]], rel=1e-4)


@pytest.mark.parametrize("name", ["summed", "bare", "broken"])
def test_an_own_loss_that_fails_or_is_not_for_each_token_is_named(name, monkeypatch):
    Path("faulty_losses.py").write_text(
        "summed = lambda new, old, weights: (new.sum(), new > 0)\n"
        "bare = lambda new, old, weights: new\n"
        "broken = lambda new, old, weights: 1 / 0\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    loss = losses.load_loss(RlSettings(loss=f"faulty_losses:{name}"))
    with pytest.raises(InputError, match=f"rl.loss = 'faulty_losses:{name}' failed"):
        loss(*torch.ones(3, 2))
