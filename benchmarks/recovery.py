"""Seconds from the death of a node in mid-epoch to the next training step, on two local nodes."""

import time
from contextlib import ExitStack

from benchmarks.common import sample, workspace, yoloformer
from tests.servers import Cluster, wait_for
from yoloformer.support.storage import Location
from yoloformer.training.run import Heartbeat, Run


def main() -> None:
    with workspace() as folder, ExitStack() as stack:
        yoloformer("prepare", sample("bccd"), "--out", folder / "data")
        cluster = Cluster(stack, {})
        run = Run(Location.of(folder / "run"))
        flags = ("--recipe", "scratch", "--image-size", 128, "--epochs", 20, "--checkpoint-minutes", 0.05)
        job = cluster.yoloformer("train", folder / "data", "--out", folder / "run", *flags, "--workers", "1:2")
        wait_for(lambda: (beat := run.read(Heartbeat)) and beat.workers == 2 and beat.step >= 8, job)
        cluster.kill_a_node()
        killed_at = time.monotonic()
        wait_for(lambda: (beat := run.read(Heartbeat)) and beat.workers == 1, job)
        resumed = run.read(Heartbeat).step
        wait_for(lambda: run.read(Heartbeat).step > resumed, job)
        print(f"Training again {time.monotonic() - killed_at:.0f} s after the kill, from step {resumed}")


if __name__ == "__main__":
    main()
