"""The report's verdicts, and the resampling behind them."""

import numpy as np
import pytest

from benchmarks.calibration import rates
from tune.bootstrap import resampled_map, resampling_weights
from tune.statistics import BETTER, SAME, UNKNOWN, WORSE, Scores, compare, estimate
from yoloformer.evaluation.match_file import read_matches, save_matches
from yoloformer.evaluation.voc import Matches, score_matches
from yoloformer.support.storage import Location


def verdicts(**by_seed):
    arms = {name: Scores(np.array(scores), np.zeros(10)) for name, scores in by_seed.items()}
    return [one.verdict for one in compare([estimate(arms, {name: 1, "base": -1}) for name in list(arms)[1:]])]


def test_verdicts():
    base = [0.50, 0.51, 0.49]
    found = verdicts(
        base=base, up=[0.60, 0.61, 0.59], down=[0.4, 0.41, 0.39], near=[0.51, 0.52, 0.5], lone=[0.9], same=base
    )
    assert found == [BETTER, WORSE, SAME, UNKNOWN, SAME]


def test_image_noise_widens_the_interval_unless_the_arms_share_it():
    noise, other = np.random.default_rng(0).normal(0, 0.05, (2, 200))
    base = Scores(np.array([0.50, 0.51, 0.49]), noise)
    pairs = ({"base": base, "arm": Scores(base.by_seed + 0.05, resampled)} for resampled in (noise, other))
    assert [compare([estimate(arms, {"arm": 1, "base": -1})])[0].verdict for arms in pairs] == [BETTER, SAME]


@pytest.mark.parametrize(("arms", "noisy"), [(2, 0), (5, None), (5, 0), (5, 1)])
def test_calibration(arms, noisy):
    claimed, found = rates(arms, noisy, seeds=3, images=0.5, sweeps=600)
    assert claimed < 0.07 and 0.75 < found < 0.9


@pytest.mark.parametrize("seed", range(5))
def test_a_resample_scores_as_the_drawn_images_would(tmp_path, seed):
    rng = np.random.default_rng(seed)
    images = []
    for count in rng.integers(0, 12, 40):
        labels = rng.integers(3, size=count)
        hits = rng.random(count) < 0.4
        scores = rng.random(count, np.float32)
        images.append(Matches(labels, scores, hits, np.append(labels[hits], rng.integers(4, size=2))))
    save_matches(Location.of(tmp_path), images)
    weights = np.column_stack([np.ones(40, np.float32), resampling_weights(40)[:, :5]])
    drawn = (
        [image for image, times in zip(images, column, strict=True) for _ in range(int(times))] for column in weights.T
    )
    expected = [score_matches(sample, "abcde").voc for sample in drawn]
    np.testing.assert_allclose(resampled_map(read_matches(Location.of(tmp_path)), weights), expected, atol=1e-6)
