"""Test scores and wall-clock times of short runs, through the command line. Name cases to run only those."""

import json
import sys

from benchmarks.common import sample, scores, workspace, yoloformer

CASES = {
    "minutes": ("bccd", 320, ("--recipe", "scratch", "--minutes", 2.5)),
    "voc": ("voc2007-256", 256, ("--recipe", "finetune", "--epochs", 15)),
    "demo": None,
}


def main() -> None:
    with workspace() as folder:
        for name in sys.argv[1:] or CASES:
            data = folder / name / "dataset"
            run = folder / name / "run"
            if case := CASES[name]:
                source, size, flags = case
                seconds = yoloformer("prepare", sample(source), "--out", data).seconds
                training = yoloformer("train", data, "--out", run, "--image-size", size, *flags)
                timing = f"prepare {seconds:.1f} s, train {training.seconds:.1f} s"
            else:
                timing = f"in all {yoloformer('demo', '--out', folder / name).seconds:.1f} s"
            plan = json.loads((run / "plan.json").read_text())
            print(f"{name}: test {scores(data, '--model', run)}; {timing}; {plan}", flush=True)


if __name__ == "__main__":
    main()
