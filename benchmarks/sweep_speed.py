"""What a sweep adds to each trial, and the time of a report on 36 runs of 5,000 test images."""

import shutil
from pathlib import Path

import numpy as np

from benchmarks.common import sample, workspace, yoloformer
from benchmarks.scoring import IMAGES, simulated_image
from tune.record import Sweep
from yoloformer.dataset.classes import VOC_CLASSES
from yoloformer.evaluation import voc
from yoloformer.evaluation.match_file import save_matches
from yoloformer.support.storage import Location
from yoloformer.training.run import Result, Run

FLAGS = ("--model.size", "nano", "--image-size", 64, "--batch-size", 16, "--epochs", 1)
DETECTIONS_TIMES = 3  # a model fills the cap of 300 an image


def overhead(data: Path, out: Path) -> None:
    """All that is not the loop itself: starting Ray, each trial's start and last scoring, MLflow, and the report."""
    seconds = yoloformer("sweep", "table1", data, "--out", out, "--seeds", 1, *FLAGS).seconds
    results = [trial.run_in(Location.of(out)).read(Result) for trial in Sweep.read(Location.of(out)).trials().values()]
    training = sum(result.seconds for result in results)
    each = (seconds - training) / len(results)
    print(f"{len(results)} trials in {seconds:.0f} s, {training:.0f} s of it in the loop: {each:.1f} s more for each")


def large_report(sweep: Path, folder: Path) -> None:
    """Copies of the sweep's runs, as twelve arms of three seeds, with simulated matches in place of their own."""
    rng = np.random.default_rng(0)
    trials = sorted((sweep / "trials").iterdir())
    matches = [voc.match(*simulated_image(rng)) for _ in range(IMAGES)]
    matches = [
        m._replace(
            labels=np.tile(m.labels, DETECTIONS_TIMES),
            scores=rng.random(len(m.scores) * DETECTIONS_TIMES),
            true_positives=np.pad(m.true_positives, (0, len(m.scores) * (DETECTIONS_TIMES - 1))),
        )
        for m in matches
    ]
    scores = voc.score_matches(matches, VOC_CLASSES).as_json()
    for arm, seed in np.ndindex(12, 3):
        run = Run(Location.of(shutil.copytree(trials[arm % len(trials)], folder / f"runs/{arm}-{seed}")))
        config = run.config().model_copy(update={"seed": seed, "min_steps": 1 + arm})
        result = run.read(Result)
        run.config_file.write_bytes(config.model_dump_json().encode())
        result.scores["test"] |= scores
        run.write(result)
        save_matches(run.location, matches)
    print(f"report on 36 runs: {yoloformer('report', folder / 'runs', '--out', folder / 'report').seconds:.0f} s")


def main() -> None:
    with workspace() as folder:
        yoloformer("prepare", sample("bccd"), "--out", folder / "data", "--image-size", 128)
        overhead(folder / "data", folder / "sweep")
        large_report(folder / "sweep", folder)


if __name__ == "__main__":
    main()
