"""How soon `scratch` reaches the test mAP50 that Ultralytics reaches, both from random weights.

Set YOLOFORMER_BENCHMARK_OUT to keep the runs and the plot, and to go on after an interruption.
"""

import argparse
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes

from benchmarks import peer
from benchmarks.common import workspace
from benchmarks.contest import Contest, Result
from yoloformer.pages.charts import new_chart


class Schedule(NamedTuple):
    """Each length is a whole run, with a learning-rate schedule of its own."""

    image_size: int
    peer_epochs: tuple[int, ...]
    our_epochs: tuple[int, ...]
    finetune_epochs: int


SCHEDULES = {"bccd": Schedule(320, (20, 60), (5, 10, 14, 20, 40), 5), "voc2007-256": Schedule(256, (15,), (2, 4), 1)}


def verdict(target: Result, ours: list[Result]) -> str:
    goal = f"{target.name} reaches {target.voc:.3f} in {target.seconds:.0f} s"
    if first := next((result for result in ours if result.voc >= target.voc), None):
        return f"{goal}; scratch in {first.seconds:.0f} s, {first.seconds / target.seconds:.2f} of its time"
    return f"{goal}; no run of scratch does"


def plot(axes: Axes, title: str, results: list[Result]) -> None:
    styles = {
        "scratch": ("yoloformer nano", "C0", "o"),
        "yolo11n": ("yolo11n", "C1", "s"),
        "yolo26n": ("yolo26n", "C2", "^"),
    }
    for name, group in groupby(sorted(results, key=lambda r: (r.name, r.epochs)), lambda result: result.name):
        runs = list(group)
        (label, color, marker) = styles[name.split()[0]]
        on_defaults = name.endswith("defaults")
        axes.plot(
            [run.seconds for run in runs],
            [run.voc for run in runs],
            label=label + ", defaults" * on_defaults,
            color=color,
            marker=marker,
            markerfacecolor="white" if on_defaults else color,
        )
        for run in runs:
            axes.annotate(
                str(run.epochs),
                (run.seconds, run.voc),
                (0, 6),
                textcoords="offset points",
                ha="center",
                color=color,
                size=8,
            )
    axes.set(title=title, xlabel="Seconds for the whole run (labels are epochs)", ylabel="Test mAP50")
    axes.margins(0.08, 0.12)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize=9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment that has Ultralytics")
    parser.add_argument(
        "--all", action="store_true", help="or else each peer keeps the settings that won its first case"
    )
    arguments = parser.parse_args()
    peers = list(product(peer.MODELS, peer.SETTINGS))
    interpreter = str(Path(arguments.python).absolute())
    chart = new_chart(10, 3.8)
    with workspace() as folder:
        for (source, schedule), axes in zip(SCHEDULES.items(), chart.subplots(1, len(SCHEDULES)), strict=True):
            contest = Contest(source, schedule.image_size, folder.absolute() / source)
            ours = [contest.ours("scratch", epochs) for epochs in schedule.our_epochs]
            theirs = []
            for epochs in schedule.peer_epochs:
                runs = {pair: contest.peer(interpreter, *pair, epochs) for pair in peers}
                ranked = sorted(runs, key=lambda pair: -runs[pair].voc)
                if not arguments.all:
                    peers = [next(pair for pair in ranked if pair[0] == model) for model in peer.MODELS]
                theirs += runs.values()
                print(f"{source}, {epochs} epochs: {verdict(runs[ranked[0]], ours)}", flush=True)
            contest.ours("finetune", schedule.finetune_epochs)
            plot(axes, f"{source}, {schedule.image_size} px, from random weights", ours + theirs)
        chart.savefig(folder / "time-to-accuracy.png", dpi=110)


if __name__ == "__main__":
    main()
