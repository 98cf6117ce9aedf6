"""The one check of whether a command may write to its `--out`."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location

UPLOADED_FOLDER = re.compile(r".*/runtime_resources/working_dir_files/")


def require_writable(
    out: Location, command: str, is_earlier_output: Callable[[], bool], claimed: Iterable[Location] | None = None
) -> None:
    """Refuses a folder in which `command` would overwrite, or mix its files with, anything that it did not write.

    `claimed` is the paths that it needs for itself, or None for the whole folder but its hidden files. If any of them
    exists, `is_earlier_output` must vouch for it.
    """
    require_lasting(out, "--out")
    if out.is_file():
        raise UserError(f"--out {out} is a file. Give a folder.")
    if not out.exists():
        return
    in_the_way = next((path for path in (out.visible() if claimed is None else claimed) if path.exists()), None)
    if in_the_way is None or is_earlier_output():
        return
    if claimed is None:
        raise UserError(
            f"--out {out} is not from `yoloformer {command}`, and is not empty: it holds {in_the_way.name}. "
            "Give a new or empty folder."
        )
    raise UserError(f"{in_the_way} is not from `yoloformer {command}`, and would be overwritten. Give another --out.")


def require_lasting(place: Location, flag: str) -> None:
    """A Ray job runs in an uploaded copy of the working folder, which Ray deletes afterwards."""
    if place.is_local and UPLOADED_FOLDER.match(Path(place.path).resolve().as_posix()):
        raise UserError(
            f"{flag} {place} is in the job's temporary folder, and would vanish with it. "
            "Give an absolute path on shared storage, or a URI such as s3://bucket/name."
        )
