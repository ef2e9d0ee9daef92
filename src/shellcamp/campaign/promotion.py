"""When a gain counts, however many trials were compared on the same tasks."""

from collections.abc import Sequence

from shellcamp.evals.statistics import paired_interval

_PACE = 4


def risk(use: int, alpha: float) -> float:
    """The chance of a false promotion that one use of a set may take. All uses add up to `alpha`.

    The series has no end, so a campaign's budget can be raised without voiding earlier promotions.
    """
    return alpha * _PACE / ((use + _PACE - 1) * (use + _PACE))


def lower_bound(before: Sequence[float], after: Sequence[float], use: int, alpha: float) -> float:
    """Of the mean gain, paired by task. A trial is promoted if it is above zero."""
    return paired_interval(before, after, risk(use, alpha))[0]
