"""Mirroring a sweep into MLflow: a parent run, and a child for each trial."""

import threading
from contextlib import suppress

from pipelines.tracker import how_to_open, tracking_uri
from pipelines.tracking import Mirror, TrackedFolder
from tune.record import Sweep
from yoloformer.errors import without_credentials
from yoloformer.storage import Location
from yoloformer.terminal import say
from yoloformer.training.run import Launch, Result, Run

SYNC_SECONDS = 5


class SweepMirror:
    """Syncs on a thread of the driver, so that an outage never reaches a trial."""

    def __init__(self, out: Location) -> None:
        self.out, self.uri = out, tracking_uri(out)
        self.parent: TrackedFolder | None = None
        self.open: dict[str, Mirror] = {}
        self.ended = threading.Event()
        self.thread = threading.Thread(target=self._follow, daemon=True)
        self.thread.start()

    def stop_following(self) -> None:
        self.ended.set()
        self.thread.join()

    def close(self, status: str, report: Location | None) -> None:
        self.stop_following()
        try:
            if parent := self._sync(closing=True):
                if report:
                    parent.send_folder(report, "report")
                parent.client.set_terminated(parent.run_id, status)
                say(f"MLflow: {how_to_open(parent.tracking)}")
        except Exception as error:  # whatever an outage raises
            say(f"MLflow lacks part of this sweep ({without_credentials(str(error))[:200]}). Repeat the command later.")

    def _follow(self) -> None:
        while not self.ended.wait(SYNC_SECONDS):
            with suppress(Exception):  # the next round sends what this one missed
                self._sync(closing=False)

    def _sync(self, closing: bool) -> TrackedFolder | None:
        if (sweep := Sweep.read(self.out)) is None:
            return None
        self.parent = self.parent or self._parent_of(sweep)
        for title, trial in sweep.trials().items():
            run = trial.run_in(self.out)
            launch, result = run.read(Launch), run.read(Result)
            if launch is None or not run.config_file.exists() or (result and result.mlflow_run_id):
                continue
            if title not in self.open or self.open[title].launch.id != launch.id:
                tags = {"mlflow.parentRunId": self.parent.run_id, "arm": title.rpartition(", seed")[0]}
                self.open[title] = Mirror(run, self.uri, title, tags)
            self.open[title].close() if result or closing else self.open[title].send_metrics()
        return self.parent

    def _parent_of(self, sweep: Sweep) -> TrackedFolder:
        tags = {"sweep": sweep.name, "dataset": sweep.dataset, "dataset.fingerprint": sweep.fingerprint}
        return TrackedFolder(Run(self.out), self.uri, self.out.name, tags)


def log_report(report: Location, sweep: Location | None, first_run: Location) -> None:
    """To the sweep's parent run, or else to a run of its own in the store of the runs."""
    folder = sweep or report
    try:
        tracked = TrackedFolder(Run(folder), tracking_uri(sweep or first_run), folder.name, {}, reopen=False)
        tracked.send_folder(report, "report")
        if sweep is None:
            tracked.client.set_terminated(tracked.run_id)
        say(f"MLflow: {how_to_open(tracked.tracking)}")
    except Exception as error:  # whatever an outage raises
        say(f"MLflow lacks this report ({without_credentials(str(error))[:200]}). Repeat the command later.")
