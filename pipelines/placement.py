"""What can be known about where a command runs without importing Ray."""

import os
import re
from pathlib import Path

from yoloformer.errors import UserError
from yoloformer.storage import Location

UPLOADED_FOLDER = re.compile(r".*/runtime_resources/working_dir_files/[^/]+")


def on_a_cluster() -> bool:
    """`ray job submit` sets the address for its jobs, and a user may set it to drive a cluster from one of its nodes."""
    return os.environ.get("RAY_ADDRESS", "local") != "local"


def require_lasting(place: Location, flag: str) -> None:
    """A job runs in an uploaded copy of the working folder, which Ray deletes afterwards."""
    if place.is_local and UPLOADED_FOLDER.match(Path(place.path).resolve().as_posix()):
        raise UserError(
            f"{flag} {place} is in the job's temporary folder, and would vanish with it. "
            "Give an absolute path on shared storage, or a URI such as s3://bucket/name."
        )
