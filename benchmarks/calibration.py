"""How often the report's verdict is wrong, on simulated sweeps with independent noise."""

import sys
from itertools import product

import numpy as np

from tune.statistics import BETTER, SAME, Comparison, Scores, compare, estimate

RESAMPLES = 100


def simulated(rng: np.random.Generator, noise: np.ndarray, seeds: int, images: float) -> dict[str, Scores]:
    """Arms of equal true score. `noise` is each arm's spread over seeds, and `images` its spread over test sets."""
    return {
        f"{arm}": Scores(rng.normal(rng.normal(0, images), spread, seeds), rng.normal(0, images, RESAMPLES))
        for arm, spread in enumerate(noise)
    }


def verdicts(arms: dict[str, Scores]) -> list[Comparison]:
    return compare([estimate(arms, {name: 1, "0": -1}) for name in list(arms)[1:]])


def rates(arms: int, noisy: int | None, seeds: int, images: float, sweeps: int) -> tuple[float, float]:
    """How often any difference is claimed, and how often arm 1 is found better by the difference stated for it."""
    rng = np.random.default_rng(0)
    noise = np.where(np.arange(arms) == noisy, 3.0, 1.0)
    claimed = found = 0
    for _ in range(sweeps):
        scores = simulated(rng, noise, seeds, images)
        equal = verdicts(scores)
        claimed += any(comparison.verdict != SAME for comparison in equal)
        scores["1"] = scores["1"]._replace(by_seed=scores["1"].by_seed + equal[0].detectable)
        found += verdicts(scores)[0].verdict == BETTER
    return claimed / sweeps, found / sweeps


def main() -> None:
    sweeps = int(sys.argv[1]) if sys.argv[1:] else 1000
    print("arms  noisy arm  seeds  image noise  false claims  found")
    for arms, noisy, (seeds, images) in product(
        (2, 3, 5, 12), (None, 0, 1), ((3, 0), (3, 0.5), (3, 2), (2, 0.5), (5, 0.5))
    ):
        claimed, found = rates(arms, noisy, seeds, images, sweeps)
        which = {None: "none", 0: "baseline", 1: "other"}[noisy]
        print(f"{arms:4}  {which:9}  {seeds:5}  {images:11}  {claimed:12.1%}  {found:5.0%}", flush=True)


if __name__ == "__main__":
    main()
