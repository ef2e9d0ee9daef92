"""Estimate pass@k and 95% intervals. Attempts at one task are not independent, so tasks are the unit."""

from collections.abc import Sequence
from math import comb
from statistics import NormalDist

import numpy as np

_NO_VARIANCE = 1e-15
"""A variance below this is only an error of rounding."""


def pass_at_k(attempts: int, passed: int, k: int) -> float:
    """Return the unbiased estimate of pass@k for a task on which `passed` of `attempts` rollouts passed.

    This is the chance that at least one passes, among k rollouts that are drawn from those without
    replacement.
    """
    return 1 - comb(attempts - passed, k) / comb(attempts, k)


def mean_interval(means: Sequence[float], rollouts: int) -> tuple[float, float] | None:
    """Return the 95% interval of the mean of the tasks' `means`, which rest on `rollouts` rollouts in all.

    Means between 0 and 1 get Wilson's interval, which does not shrink to a point when all tasks fail. Others
    get Student's. The result is None if there are too few tasks for an interval.
    """
    count = len(means)
    if not count:
        return None
    values = np.asarray(means, float)
    mean = float(values.mean())
    if values.min() < 0 or values.max() > 1:
        return _t_interval(values) if count > 1 else None
    # `size` is the number of independent trials that would give the spread that is seen.
    variance = float(values.var()) / count
    size = min(mean * (1 - mean) / variance, rollouts) if variance > _NO_VARIANCE else count
    z2 = NormalDist().inv_cdf(0.975) ** 2
    centre = (mean + z2 / (2 * size)) / (1 + z2 / size)
    half = (z2 * (mean * (1 - mean) / size + z2 / (4 * size**2))) ** 0.5 / (1 + z2 / size)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def paired_interval(
    before: Sequence[float], after: Sequence[float], tail: float = 0.025
) -> tuple[float, float]:
    """Return the interval of the mean change per task. `tail` is the chance that it misses on each side.

    `before` and `after` have each task's mean reward, with the tasks in the same order.

    One made-up win and one made-up loss join the differences, as in Bonett and Price's interval.
    Without them, two tasks that both improved would have no spread and prove a gain.
    """
    both = np.concatenate((before, after))
    span = max(1.0, float(both.max() - both.min()))
    differences = np.subtract(after, before)
    low, high = _t_interval(np.append(differences, (span, -span)), tail)
    mean = float(differences.mean())
    return max(-span, min(low, mean)), min(span, max(high, mean))


def _t_interval(values: np.ndarray, tail: float = 0.025) -> tuple[float, float]:
    from scipy.special import stdtrit  # SciPy is slow to import, and most reports do without it.

    half = stdtrit(len(values) - 1, 1 - tail) * values.std(ddof=1) / len(values) ** 0.5
    return float(values.mean() - half), float(values.mean() + half)
