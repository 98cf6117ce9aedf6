"""Reading a prepared dataset: its labels from the shards, and its images at random through a cache on this node."""

import shutil
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock
from pyarrow import parquet

from yoloformer.data.manifest import Manifest, Shard, read_manifest
from yoloformer.data.schema import LABEL_COLUMNS, SCHEMA, Row, key_of
from yoloformer.data.shards import checksum
from yoloformer.errors import UserError
from yoloformer.sources.record import SPLITS
from yoloformer.storage import Location, cache_root

DOWNLOADS_AT_ONCE = 4
SAMPLED_SHARDS = 16  # train is shuffled, so its first shards are a fair sample


@dataclass(frozen=True)
class Dataset:
    location: Location
    manifest: Manifest

    @classmethod
    def open(cls, where: str | Path | Location) -> "Dataset":
        location = Location.of(where)
        return cls(location, read_manifest(location))

    def size(self, split: str) -> int:
        return self.manifest.splits[split].images

    def split_to_score(self, asked: str | None) -> str:
        split = asked or ("test" if self.size("test") else "val")
        if not self.size(split):
            held = " or ".join(name for name in SPLITS if self.size(name))
            raise UserError(f"{self.location} has no {split} images. Use --split {held}.")
        return split

    def check_shards(self) -> None:
        """Finds a missing or truncated shard at once. Any other damage is found when the shard is read."""
        for name, part in self.manifest.splits.items():
            sizes = {f"{name}/{entry.base_name}": entry.size for entry in (self.location / name).entries()}
            for shard in part.shards:
                if sizes.get(shard.file) != shard.bytes:
                    raise self._broken(shard, "damaged" if shard.file in sizes else "missing")

    def labels(self, split: str, most_shards: int | None = None) -> Iterator[Row]:
        """The split's rows without their images."""
        for shard in self.manifest.splits[split].shards[:most_shards]:
            yield from (Row(**row) for row in self.read_shard(shard, LABEL_COLUMNS).to_pylist())

    def rows(self, split: str, most_shards: int | None = None) -> Iterator[Row]:
        for shard in self.manifest.splits[split].shards[:most_shards]:
            yield from self.rows_in(shard)

    def rows_in(self, shard: Shard) -> Iterator[Row]:
        return (Row(**row) for row in self.read_shard(shard).to_pylist())

    def rows_at(self, split: str, indexes: list[int]) -> list[Row]:
        """Reads only the shards that hold them."""
        rows, start = dict[int, Row](), 0
        for shard in self.manifest.splits[split].shards:
            if here := [index for index in indexes if start <= index < start + shard.rows]:
                taken = self.read_shard(shard).take([index - start for index in here]).to_pylist()
                rows |= {index: Row(**row) for index, row in zip(here, taken, strict=True)}
            start += shard.rows
        return [rows[index] for index in indexes]

    def box_sizes(self) -> np.ndarray:
        """Widths and heights of a sample of training boxes, as shares of their image's longest side."""
        sizes = [
            (row.box_array[:, 2:] - row.box_array[:, :2])[~np.array(row.crowd, bool)] / max(row.width, row.height)
            for row in self.labels("train", SAMPLED_SHARDS)
        ]
        return np.concatenate([np.empty((0, 2)), *sizes])

    def keys_in(self, shard: Shard) -> list[str]:
        """Without reading the shard's images."""
        file = self.location / shard.file
        with file.filesystem.open_input_file(file.path) as stream:
            return [key_of(**row) for row in parquet.ParquetFile(stream).read(["source", "path"]).to_pylist()]

    def read_shard(self, shard: Shard, columns: list[str] | None = None) -> pa.Table:
        try:
            data = (self.location / shard.file).read_bytes()
        except FileNotFoundError:
            raise self._broken(shard, "missing") from None
        if checksum(data) != shard.checksum:
            raise self._broken(shard, "damaged")
        return parquet.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)

    def cached(self, *splits: str) -> list["CachedSplit"]:
        """Copies what this node lacks of `splits` into its cache."""
        shards = [self.manifest.splits[split].shards for split in splits]
        (cache_root() / "shards").mkdir(parents=True, exist_ok=True)
        absent = [shard for part in shards for shard in part if not _is_cached(shard)]
        needed, free = sum(shard.bytes for shard in absent), shutil.disk_usage(cache_root()).free
        if needed > free:
            raise UserError(
                f"{cache_root()} has {free / 1e9:.1f} GB free, and {self.location} needs {needed / 1e9:.1f} GB "
                "there. Free some space, or set YOLOFORMER_CACHE to a folder on a larger disk."
            )
        with ThreadPool(DOWNLOADS_AT_ONCE) as pool:
            pool.map(self._cache, absent, chunksize=1)
        return [CachedSplit([_cache_file(s) for s in part], [s.rows for s in part]) for part in shards]

    def _cache(self, shard: Shard) -> None:
        file = _cache_file(shard)
        with FileLock(file.with_suffix(".lock")):  # only saves work: the file appears whole in any case
            if not _is_cached(shard):
                table = self.read_shard(shard).cast(SCHEMA).combine_chunks()
                with Location.of(file).writing() as stream, pa.ipc.new_file(stream, SCHEMA) as writer:
                    writer.write_table(table)

    def _broken(self, shard: Shard, how: str) -> UserError:
        return UserError(
            f"The shard {self.location / shard.file} is {how}. Restore it, or run `prepare` again with --replace."
        )


def _cache_file(shard: Shard) -> Path:
    return cache_root() / "shards" / f"{shard.checksum}.arrow"


def _is_cached(shard: Shard) -> bool:
    try:
        with pa.memory_map(str(_cache_file(shard))) as file:
            return pa.ipc.open_file(file).num_record_batches == 1
    except (OSError, pa.ArrowInvalid):
        return False


class CachedSplit:
    """Rows by index, through memory maps: the images never count against a process's own memory."""

    def __init__(self, files: list[Path], rows: list[int]) -> None:
        self._files = files
        self._starts = [0, *accumulate(rows)]
        self._batches: dict[int, pa.RecordBatch] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A loader process maps the files for itself."""
        return CachedSplit, (self._files, [end - start for start, end in pairwise(self._starts)])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        number = bisect_right(self._starts, index) - 1
        if number not in self._batches:
            with pa.memory_map(str(self._files[number])) as file:  # the mapping outlives the descriptor
                self._batches[number] = pa.ipc.open_file(file).get_batch(0)
        return Row(**self._batches[number].slice(index - self._starts[number], 1).to_pylist()[0])
