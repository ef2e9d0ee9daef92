"""Simulated campaigns, with the rule that promotes in real ones."""

import numpy as np
import pytest

from shellcamp.campaign.promotion import lower_bound, risk

CAMPAIGNS, TRIALS, ALPHA = 1000, 20, 0.05


def scores(rng, chances, attempts):
    return rng.binomial(attempts, chances) / attempts


def test_the_risks_of_any_number_of_uses_add_up_to_less_than_alpha():
    assert risk(1, ALPHA) == pytest.approx(0.01)
    assert 0.99 * ALPHA < sum(risk(use, ALPHA) for use in range(1, 10_000)) < ALPHA


@pytest.mark.parametrize(
    ("tasks", "attempts", "spread"),
    [(1000, 1, "none"), (370, 1, "wide"), (100, 8, "wide"), (20, 1, "none"), (89, 5, "rare")],
)
def test_trials_that_are_no_better_are_rarely_promoted(tasks, attempts, spread):
    """The worst case: each is exactly as good, and none is stopped at the development gate."""
    rng, promoted = np.random.default_rng(0), 0
    for _ in range(CAMPAIGNS):
        chances = {
            "none": np.full(tasks, 0.5),
            "wide": rng.beta(0.5, 0.5, tasks),
            "rare": rng.beta(0.1, 1, tasks),
        }
        best = scores(rng, chances[spread], attempts)
        trials = scores(rng, np.tile(chances[spread], (TRIALS, 1)), attempts)
        promoted += any(
            trial.mean() > best.mean() and lower_bound(best, trial, use, ALPHA) > 0
            for use, trial in enumerate(trials, 1)
        )
    print(f"{promoted / CAMPAIGNS:.1%} promoted one")
    assert promoted <= 0.05 * CAMPAIGNS


@pytest.mark.parametrize(
    ("tasks", "attempts", "use"), [(1100, 1, 20), (800, 1, 5), (650, 1, 1), (150, 8, 20), (100, 8, 1)]
)
def test_a_gain_of_ten_points_is_promoted(tasks, attempts, use):
    """From 45% to 55% on every task, the noisiest case. It must first lead on 200 development tasks."""
    rng, promoted = np.random.default_rng(0), 0
    for _ in range(CAMPAIGNS):
        leads = rng.binomial(200, 0.55) > rng.binomial(200, 0.45)
        best, trial = (scores(rng, np.full(tasks, chance), attempts) for chance in (0.45, 0.55))
        promoted += leads and lower_bound(best, trial, use, ALPHA) > 0
    print(f"{promoted / CAMPAIGNS:.1%} were promoted")
    assert promoted >= 0.8 * CAMPAIGNS
