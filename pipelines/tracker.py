"""The driver's side of tracking. MLflow runs in a process of its own, so that it can never stall or end training."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from pipelines.placement import on_a_cluster
from yoloformer.errors import UserError, without_credentials
from yoloformer.storage import Location, require_lasting
from yoloformer.terminal import command_line, say
from yoloformer.training.run import Run, Tracking

SQLITE = "sqlite:///"
START_SECONDS, CLOSE_SECONDS = 15, 120


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)).absolute() if uri.startswith(SQLITE) else None


def tracking_uri(run: Location) -> str:
    """The user's server, or else a SQLite file that the runs in one folder share."""
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not uri and not run.is_local and on_a_cluster():
        raise UserError("A job has no lasting place for MLflow's store. Set MLFLOW_TRACKING_URI, or --mlflow false.")
    uri = uri or SQLITE + (run.parent / "mlflow.db" if run.is_local else Location.of("mlflow.db")).path
    if database := sqlite_file(uri):
        require_lasting(Location.of(database), "The MLflow store")
        return SQLITE + database.as_posix()
    return uri


def how_to_open(tracking: Tracking) -> str:
    if tracking.uri.startswith("http"):
        return f"{tracking.uri.rstrip('/')}/#/experiments/{tracking.experiment_id}/runs/{tracking.run_id}"
    beside_python = Path(sys.executable).with_name("mlflow")
    program = Location.of(beside_python) if beside_python.exists() and not shutil.which("mlflow") else "mlflow"
    return command_line(program, "ui", "--backend-store-uri", tracking.uri)


class Tracker:
    """Follows a run with `yoloformer track`, which makes its last sync when its input closes, as on our death."""

    def __init__(self, run: Run, uri: str) -> None:
        self.run = run
        self.process = subprocess.Popen(
            [sys.executable, "-m", "yoloformer", "track", "--follow"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"MLFLOW_TRACKING_URI": uri},
            text=True,
            start_new_session=True,  # a Ctrl-C is the driver's to handle
        )

    def start(self) -> None:
        """Call once the run is claimed. The process has been importing MLflow meanwhile."""
        assert self.process.stdin
        with suppress(BrokenPipeError):  # it has already ended, and `close` will say why
            # Not an argument, since it may hold credentials; and not buffered, or it would fail again on closing.
            os.write(self.process.stdin.fileno(), os.fsencode(self.run.location.uri) + b"\n")

    def wait_until_quiet(self) -> None:
        """Until its start-up no longer takes a core from a timing."""
        deadline = time.monotonic() + START_SECONDS
        while self.run.read(Tracking) is None and self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)

    def close(self) -> None:
        output = "it took too long"
        with suppress(subprocess.TimeoutExpired):
            output, _ = self.process.communicate("\n", timeout=CLOSE_SECONDS)
        self.process.kill()
        if self.process.wait() == 0 and (tracking := self.run.read(Tracking)):
            say(f"MLflow: {how_to_open(tracking)}")
        elif self.process.returncode:
            cause = without_credentials(output.strip().splitlines()[-1] if output.strip() else "it was ended")
            say(f"MLflow lacks part of this run ({cause.removeprefix('error: ')})")
            say(f"Send it later with: {command_line('yoloformer', 'track', self.run.location)}")
