"""pass@k and 95% intervals. Attempts at one task are not independent, so tasks are the unit."""

from collections.abc import Sequence
from math import comb
from statistics import NormalDist

import numpy as np


def pass_at_k(attempts: int, passed: int, k: int) -> float:
    """The chance that k of a task's attempts hold a pass, which estimates that of k new ones without bias."""
    return 1 - comb(attempts - passed, k) / comb(attempts, k)


def mean_interval(means: Sequence[float], rollouts: int) -> tuple[float, float] | None:
    """For the mean of per-task means. It does not shrink to a point when all tasks fail."""
    values, count = np.asarray(means, float), len(means)
    if not count:
        return None
    mean = float(values.mean())
    if values.min() < 0 or values.max() > 1:
        return _t_interval(values) if count > 1 else None
    # Wilson's interval, at the number of independent trials that would give the spread seen.
    variance = float(values.var()) / count
    size = min(mean * (1 - mean) / variance, rollouts) if variance > 1e-15 else count
    z2 = NormalDist().inv_cdf(0.975) ** 2
    centre = (mean + z2 / (2 * size)) / (1 + z2 / size)
    half = (z2 * (mean * (1 - mean) / size + z2 / (4 * size**2))) ** 0.5 / (1 + z2 / size)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def paired_interval(
    before: Sequence[float], after: Sequence[float], tail: float = 0.025
) -> tuple[float, float]:
    """For the mean change per task. `tail` is the chance that it misses on each side.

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
    from scipy.special import stdtrit  # Slow to import, and most reports do without it.

    half = stdtrit(len(values) - 1, 1 - tail) * values.std(ddof=1) / len(values) ** 0.5
    return float(values.mean() - half), float(values.mean() + half)
