"""Whether a difference between arms is real, counting both the seeds and the choice of test images."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

ALPHA = 0.05
POWER = 0.8
MAX_BORROWED_TRUST = 1.5  # set by benchmarks/calibration.py
BETTER = "better"
WORSE = "worse"
SAME = "not distinguishable"
UNKNOWN = "training noise unknown"


class Scores(NamedTuple):
    """Of one arm."""

    by_seed: np.ndarray
    resampled: np.ndarray
    """The mean over its seeds, on each resample of the images."""


class Variance(NamedTuple):
    amount: float
    freedom: float

    def squared_margin(self, alpha: float) -> float:
        return self.amount * float(special.stdtrit(self.freedom, 1 - alpha / 2)) ** 2


class Estimate(NamedTuple):
    value: float
    images: Variance
    seeds: tuple[Variance, ...]
    """Two views of the training noise, of which the larger counts. Empty if an arm has one seed."""

    def margin(self, alpha: float = ALPHA) -> float:
        """Each variance takes its own t quantile. One quantile for their sum claims too many differences."""
        training = max((variance.squared_margin(alpha) for variance in self.seeds), default=0)
        return math.sqrt(training + self.images.squared_margin(alpha))


class Comparison(NamedTuple):
    difference: float
    margin: float
    """Half the width of the interval, at the level that Holm's correction gives this comparison."""
    verdict: str
    detectable: float | None
    """The true difference that would be found four times in five."""


def estimate(arms: Mapping[str, Scores], weights: Mapping[str, float]) -> Estimate:
    """A linear contrast of arm means, such as one arm less another, with its two sources of noise.

    The images' variance is that of the contrast over bootstrap resamples, which all arms share (a paired bootstrap).
    The seeds' is estimated twice: pooled over all of `arms`, as in one-way ANOVA, and from the contrast's own arms,
    with the Welch-Satterthwaite degrees of freedom (Welch, 1947). The first is right if all arms are equally noisy, and
    the second guards against one that is not.
    """
    value = sum(weight * arms[name].by_seed.mean() for name, weight in weights.items())
    resampled = np.sum([weight * arms[name].resampled for name, weight in weights.items()], 0)
    images = Variance(resampled.var(ddof=1), len(resampled) - 1)
    seeds = np.array([len(arms[name].by_seed) for name in weights])
    if seeds.min() < 2:
        return Estimate(value, images, ())
    shares = np.array(list(weights.values())) ** 2 / seeds
    freedom = sum(len(arm.by_seed) - 1 for arm in arms.values())
    squares = sum(arm.by_seed.var() * len(arm.by_seed) for arm in arms.values())
    pooled = Variance(shares.sum() * squares / freedom, freedom)
    own = shares * [arms[name].by_seed.var(ddof=1) for name in weights]
    if not own.any():
        return Estimate(value, images, (pooled,))
    welch = own.sum() ** 2 / (own**2 / (seeds - 1)).sum()
    # The other arms guard against a variance that came out small by luck, which earns it a little more trust.
    trust = min(MAX_BORROWED_TRUST, math.sqrt(freedom / (seeds - 1).sum()))
    return Estimate(value, images, (pooled, Variance(own.sum(), welch * trust)))


def compare(estimates: Sequence[Estimate]) -> list[Comparison]:
    """Verdicts by the Holm-Bonferroni method (Holm, 1979): the chance of any false claim is at most `ALPHA`.

    All undecided estimates are tested at `ALPHA` over their number, again and again, until a round decides none. An
    estimate without a seed variance gets no verdict, and does not count among them.
    """
    undecided = {index: one for index, one in enumerate(estimates) if one.seeds}
    comparisons = [Comparison(one.value, one.margin(), UNKNOWN, None) for one in estimates]
    tested = len(undecided)
    while undecided:
        level = ALPHA / len(undecided)
        for index, one in undecided.items():
            verdict = _verdict(one.value, one.margin(level))
            detectable = one.margin(ALPHA / tested) + one.margin(2 * (1 - POWER))
            comparisons[index] = Comparison(one.value, one.margin(level), verdict, detectable)
        left = {index: one for index, one in undecided.items() if comparisons[index].verdict == SAME}
        if len(left) == len(undecided):
            break
        undecided = left
    return comparisons


def _verdict(difference: float, margin: float) -> str:
    if abs(difference) <= margin:
        return SAME
    return BETTER if difference > 0 else WORSE
