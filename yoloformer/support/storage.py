"""Files and folders on any filesystem that pyarrow opens."""

import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

import platformdirs
import pyarrow as pa
import xxhash
from pyarrow import fs

from yoloformer.support.errors import UserError, without_credentials

COPY_BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class Location:
    """A path and its filesystem. Printing one never shows credentials."""

    filesystem: fs.FileSystem = field(repr=False, compare=False)
    path: str
    scheme: str = ""
    query: str = ""
    credentials: str = field(default="", repr=False, compare=False)

    @classmethod
    def of(cls, where: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(where, Location):
            return where
        if not isinstance(where, str | os.PathLike):
            raise UserError(
                f"Expected a path, a URI or what an earlier call returned, and got a {type(where).__name__}."
            )
        text = os.fspath(where)
        if "://" not in text:
            return cls(fs.LocalFileSystem(), Path(os.path.abspath(Path(text).expanduser())).as_posix())  # noqa: PTH100
        try:
            filesystem, path = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            raise UserError(without_credentials(f"Cannot open {text}: {error}")) from None
        scheme = "" if isinstance(filesystem, fs.LocalFileSystem) else text.partition("://")[0]
        address, _, query = text.partition("://")[2].partition("?")
        credentials = address.partition("/")[0].rpartition("@")[0]
        return cls(filesystem, path.rstrip("/"), scheme, query, credentials)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        return f"{self.scheme}://{self.path}" + (f"?{self.query}" if self.query else "")

    def __truediv__(self, relative: str) -> Self:
        path = posixpath.normpath(posixpath.join(self.path, relative))
        return type(self)(self.filesystem, path, self.scheme, self.query, self.credentials)

    @property
    def uri(self) -> str:
        """With its credentials, for another process of ours to open."""
        return str(self).replace("://", f"://{self.credentials}@", 1) if self.credentials else str(self)

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return self / ".."

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self.info().type == fs.FileType.File

    def entries(self) -> list[fs.FileInfo]:
        """What this folder holds, by name. A missing folder is empty."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(found, key=lambda entry: entry.path)

    def visible(self) -> list[Self]:
        """What this folder holds, less its hidden files."""
        return [self / entry.base_name for entry in self.entries() if not entry.base_name.startswith(".")]

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def read_text(self) -> str:
        try:
            return self.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{self} is not UTF-8 text. Save it again as UTF-8.") from None

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        """This file under its own name, for a library that opens only local paths."""
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / self.name
            with self.filesystem.open_input_file(self.path) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy, COPY_BLOCK_BYTES)
            yield path

    def write_bytes(self, data: bytes | pa.Buffer) -> None:
        with self.writing() if self.is_local else self._upload() as stream:
            stream.write(data)

    def copy_from(self, source: IO[bytes]) -> None:
        with self.writing() if self.is_local else self._upload() as stream:
            shutil.copyfileobj(source, stream)

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """A stream whose content appears at this path whole or not at all."""
        with self.staged() as path, path.open("wb") as stream:
            yield stream

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty local file to fill or replace, whose content then appears at this path whole or not at all."""
        # An upload cannot be called off: closing it publishes whatever it holds.
        folder = Path(self.path).parent if self.is_local else Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{uuid.uuid4().hex}.partial"
        try:
            partial.touch(0o666 if self.is_local else 0o600)
            mode = partial.stat().st_mode
            yield partial
            with partial.open("rb+") as whole:
                if not self.is_local:
                    self.copy_from(whole)
                    return
                os.fsync(whole.fileno())
            partial.chmod(mode)  # a writer that replaces the file may have made it private
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def _upload(self) -> pa.NativeFile:
        return self.filesystem.open_output_stream(self.path, compression=None)

    def move_to(self, target: "Location") -> None:
        if self.is_local:
            self.filesystem.create_dir(target.parent.path)
        self.filesystem.move(self.path, target.path)

    def remove(self) -> None:
        """Deletes this file or folder, if it is there."""
        with suppress(FileNotFoundError):
            (self.filesystem.delete_file if self.is_file() else self.filesystem.delete_dir)(self.path)


def checksum(data: bytes | pa.Buffer) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def cache_root() -> Path:
    """Holds only what can be made again."""
    return Path(os.environ.get("YOLOFORMER_CACHE") or platformdirs.user_cache_dir("yoloformer"))
