"""`yoloformer.report`."""

from collections.abc import Sequence

from pipelines.tracker import Tracker, tracking_uri
from tune.record import REPORT_FOLDER, Sweep
from tune.report.collect import collect
from tune.report.result import Report, require_report_folder
from yoloformer.api.calls import Device, Place, each_of, public_call
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location
from yoloformer.support.terminal import say

MAX_NAMED = 3


@public_call
def report(
    *folders: Place | Sequence[Place],
    out: Place | None = None,
    baseline: Place | None = None,
    mlflow: bool = True,
    device: Device = "auto",
) -> Report:
    """Compares sweeps, runs or folders of them, and says which differences are real.

    `out` is `report` inside a sweep, or else in the current folder, unless given. `baseline` is an arm's name or a run.
    """
    places = [Location.of(folder) for folder in each_of(folders)]
    if not places:
        raise UserError("Give at least one DIR: a sweep, a run, or a folder of those.")
    collection = collect(places)
    sweep = places[0] if len(places) == 1 and Sweep.is_in(places[0]) else None
    folder = Location.of(out or (sweep / REPORT_FOLDER if sweep else REPORT_FOLDER))
    require_report_folder(folder)
    from tune.report.output import write_report  # PyTorch takes seconds to import, so mistakes come first

    name = ", ".join(place.name for place in places[:MAX_NAMED])
    if len(places) > MAX_NAMED:
        name += " and others"
    result = write_report(collection, name, folder, collection.arm_name(baseline) if baseline else None, device)
    if mlflow:
        _log(folder, sweep, collection.folders[0])
    return result


def _log(report: Location, sweep: Location | None, first_run: Location) -> None:
    """To the sweep's parent run, or else to a run of its own in the store of the runs."""
    try:
        tracker = Tracker(tracking_uri(sweep or first_run))
    except UserError as no_store:
        say(f"MLflow lacks this report. {no_store}")
        return
    tracker.follow("report", sweep or report)
    tracker.close_and_say(report=report)
