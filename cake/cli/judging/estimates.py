"""Figures with 95% intervals."""

from collections.abc import Sequence
from math import ceil, comb, floor, sqrt
from statistics import fmean, stdev
from typing import TypedDict

_Z = 1.96


class Estimate(TypedDict):
    value: float
    low: float
    high: float
    n: int


def rate(shares: Sequence[float]) -> Estimate | None:
    """Wilson's interval. Give one share a case: repeats of a case are not independent evidence."""
    if not (n := len(shares)):
        return None
    value = fmean(shares)
    centre = (n * value + _Z**2 / 2) / (n + _Z**2)
    reach = _Z * sqrt(n * value * (1 - value) + _Z**2 / 4) / (n + _Z**2)
    return Estimate(value=value, low=max(0, centre - reach), high=min(1, centre + reach), n=n)


def quantile(values: Sequence[float], share: float) -> Estimate | None:
    """The interval comes from ranks, so it assumes nothing about the long tail of latencies."""
    if not (n := len(values)):
        return None
    ordered, rank, reach = sorted(values), n * share, _Z * sqrt(n * share * (1 - share))
    ranks = ceil(rank), floor(rank - reach), ceil(rank + reach) + 1
    value, low, high = (ordered[min(max(each, 1), n) - 1] for each in ranks)
    return Estimate(value=value, low=low, high=high, n=n)


def mean(values: Sequence[float]) -> Estimate | None:
    if not (n := len(values)):
        return None
    value, reach = fmean(values), _Z * stdev(values) / sqrt(n) if n > 1 else 0
    return Estimate(value=value, low=max(0, value - reach), high=value + reach, n=n)


def sign_test(wins: int, losses: int) -> float:
    """The chance of a split this uneven between two equally good judges."""
    n = wins + losses
    return min(1.0, 2 * sum(comb(n, k) for k in range(min(wins, losses) + 1)) / (1 << n))
