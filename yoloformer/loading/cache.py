"""A copy of a dataset's shards on this node, from which any row can be read at once."""

import shutil
from bisect import bisect_right
from functools import partial
from itertools import accumulate, pairwise
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from yoloformer.dataset.manifest import Shard
from yoloformer.dataset.reader import Dataset
from yoloformer.dataset.schema import SCHEMA, Row
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location, cache_root

DOWNLOADS_AT_ONCE = 4


def cached_splits(dataset: Dataset, *splits: str) -> list["CachedSplit"]:
    """Copies what this node lacks of `splits` into its cache."""
    shards_by_split = [dataset.manifest.splits[split].shards for split in splits]
    (cache_root() / "shards").mkdir(parents=True, exist_ok=True)
    absent = [shard for shards in shards_by_split for shard in shards if not _is_cached(shard)]
    needed = sum(shard.bytes for shard in absent)
    free = shutil.disk_usage(cache_root()).free
    if needed > free:
        raise UserError(
            f"{cache_root()} has {free / 1e9:.1f} GB free, and {dataset.location} needs {needed / 1e9:.1f} GB "
            "there. Free some space, or set YOLOFORMER_CACHE to a folder on a larger disk."
        )
    with ThreadPool(DOWNLOADS_AT_ONCE) as pool:
        pool.map(partial(_copy_to_cache, dataset), absent, chunksize=1)
    return [
        CachedSplit([_cache_file(shard) for shard in shards], [shard.rows for shard in shards])
        for shards in shards_by_split
    ]


def _copy_to_cache(dataset: Dataset, shard: Shard) -> None:
    file = _cache_file(shard)
    with FileLock(file.with_suffix(".lock")):  # only saves work: the file appears whole in any case
        if not _is_cached(shard):
            table = dataset.read_shard(shard).cast(SCHEMA).combine_chunks()
            with Location.of(file).writing() as stream, pa.ipc.new_file(stream, SCHEMA) as writer:
                writer.write_table(table)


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
