"""The official VOC and COCO archives: fetching, checking and unpacking them."""

import hashlib
import posixpath
import shutil
import tarfile
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import IO

import requests
from filelock import FileLock

from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location
from yoloformer.support.terminal import progress_bar, say

ATTEMPTS_WITHOUT_PROGRESS = 3
TIMEOUT_SECONDS = 60
BLOCK_BYTES = 2**16
PLAIN_LINE_SECONDS = 15


@dataclass(frozen=True)
class Archive:
    url: str
    algorithm: str
    digest: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def at_mirror(self, mirror: str) -> "Archive":
        return replace(self, url=f"{mirror.rstrip('/')}/{self.name}")


# Addresses and digests as torchvision lists them, in datasets/voc.py and prototype/datasets/_builtin/coco.py.
_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
_COCO = "http://images.cocodataset.org"
ARCHIVES = {
    "voc": [
        Archive(f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar", "md5", "c52e279531787c972589f7e41ab4ae64"),
        Archive(f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar", "md5", "b6e924de25625d8de591ea690078ad9f"),
        Archive(f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar", "md5", "6cd6e144f989b92b3379bac3b3de84fd"),
    ],
    "coco": [
        Archive(f"{_COCO}/{path}", "sha256", digest)
        for path, digest in {
            "zips/train2017.zip": "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
            "zips/val2017.zip": "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05",
            "annotations/annotations_trainval2017.zip": (
                "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268"
            ),
        }.items()
    ],
}


def install(archive: Archive, out: Location, downloads: Path) -> None:
    """Unpacks `archive` into `out`, unless that is done. The archive waits in `downloads` until then."""
    done = out / ".unpacked" / archive.name
    file = downloads / archive.name
    downloads.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if done.exists():
            say(f"{archive.name} is already unpacked.")
            return
        if not _matches(file, archive):
            say(f"Downloading {archive.name}")
            _fetch(archive, file)
            if not _matches(file, archive):
                file.unlink()
                raise UserError(f"{archive.url} does not have the official checksum. Try again, or use --mirror.")
        say(f"Unpacking {archive.name}")
        _unpack(file, out)
        done.write_bytes(archive.digest.encode())
        file.unlink()


def _matches(file: Path, archive: Archive) -> bool:
    if not file.exists():
        return False
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, archive.algorithm).hexdigest() == archive.digest


def _fetch(archive: Archive, file: Path) -> None:
    file.touch()
    furthest = file.stat().st_size
    failures = 0
    while True:
        try:
            _fetch_the_rest(archive, file)
            return
        except requests.RequestException as error:
            failures = 1 if file.stat().st_size > furthest else failures + 1
            furthest = max(furthest, file.stat().st_size)
            if failures >= ATTEMPTS_WITHOUT_PROGRESS:
                raise UserError(
                    f"Could not download {archive.url}: {error}. Run the command again to resume, or use --mirror."
                ) from None
            time.sleep(failures / 2)


def _fetch_the_rest(archive: Archive, file: Path) -> None:
    have = file.stat().st_size
    headers = {"Range": f"bytes={have}-", "Accept-Encoding": "identity"}
    with requests.get(archive.url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == requests.codes.range_not_satisfiable:  # it is all here; the checksum will judge it
            return
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:  # a server may ignore the range
            have = 0
        total = have + int(response.headers["Content-Length"]) if "Content-Length" in response.headers else None
        bar = progress_bar(archive.name, total, initial=have, bar_format=None, unit="B", unit_scale=True)
        printed_at = time.monotonic()
        with file.open("ab" if have else "wb") as stream, bar:
            for block in response.iter_content(BLOCK_BYTES):
                bar.update(stream.write(block))
                if bar.disable and time.monotonic() - printed_at > PLAIN_LINE_SECONDS:
                    printed_at = time.monotonic()
                    say(f"{archive.name}: {stream.tell() / 1e6:,.0f} of {(total or 0) / 1e6:,.0f} MB")


def _unpack(file: Path, out: Location) -> None:
    """Plain files only: no link is made, and no name leads out of `out`."""
    with progress_bar("Unpacking", None, _members(file), bar_format=None, unit=" files") as members:
        for name, content in members:
            path = posixpath.normpath(name.replace("\\", "/"))
            if PureWindowsPath(path).anchor or path.split("/")[0] == "..":
                raise UserError(f"{file.name} holds {name}, which would land outside {out}. It was not unpacked.")
            target = out / path
            if target.is_local:
                target.filesystem.create_dir(target.parent.path)
            with content, target.filesystem.open_output_stream(target.path, compression=None) as stream:
                shutil.copyfileobj(content, stream)


def _members(file: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zipped:
            yield from ((entry.filename, zipped.open(entry)) for entry in zipped.infolist() if not entry.is_dir())
    else:
        with tarfile.open(file) as tarred:
            yield from ((e.name, content) for e in tarred if e.isfile() and (content := tarred.extractfile(e)))
