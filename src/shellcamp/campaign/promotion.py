"""The statistical test that promotes a campaign's trial to the best so far.

Many trials are compared on the same tasks, and each comparison is one more chance to promote a trial by luck.
`alpha` is the chance that this ever happens in a campaign, and it is spent in parts: the k-th comparison on a
set of tasks may take a risk of alpha * 4 / ((k + 3)(k + 4)), and these risks add up to alpha.
"""

from collections.abc import Sequence

from shellcamp.evals.statistics import paired_interval

_SPENDING_PACE = 4
"""Half of `alpha` is spent after this many comparisons."""


def risk(use: int, alpha: float) -> float:
    """Return the chance of a false promotion that one comparison may take.

    `use` is the number of that comparison on its set of tasks, counted from 1. However many comparisons
    follow, their risks stay below `alpha` in sum. So a campaign's budget can be raised without voiding
    earlier promotions.
    """
    return alpha * _SPENDING_PACE / ((use + _SPENDING_PACE - 1) * (use + _SPENDING_PACE))


def lower_bound(before: Sequence[float], after: Sequence[float], use: int, alpha: float) -> float:
    """Return a lower bound on the mean gain, paired by task. Promotion needs a bound above zero.

    `before` and `after` hold each task's mean reward, in the same order, for the best trial so far and for
    the new one. `use` and `alpha` are as in `risk`.
    """
    low, _ = paired_interval(before, after, risk(use, alpha))
    return low
