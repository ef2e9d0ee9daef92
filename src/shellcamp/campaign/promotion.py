"""The test by which a trial is promoted, however many trials were compared on the same tasks before it.

Each comparison is one more chance to promote a trial by luck. So the campaign's `alpha` is spent in parts:
the k-th comparison on a set may take a risk of alpha * 4 / ((k + 3)(k + 4)), and these risks add up to alpha.
"""

from collections.abc import Sequence

from shellcamp.evals.statistics import paired_interval

_SPENDING_PACE = 4
"""Half of `alpha` is spent after this many comparisons."""


def risk(use: int, alpha: float) -> float:
    """Return the chance of a false promotion that a use of a set may take. The first use is number 1.

    The series has no end, so a campaign's budget can be raised without voiding earlier promotions.
    """
    return alpha * _SPENDING_PACE / ((use + _SPENDING_PACE - 1) * (use + _SPENDING_PACE))


def lower_bound(before: Sequence[float], after: Sequence[float], use: int, alpha: float) -> float:
    """Return a lower bound on the mean gain, paired by task. Promotion needs a bound above zero."""
    low, _ = paired_interval(before, after, risk(use, alpha))
    return low
