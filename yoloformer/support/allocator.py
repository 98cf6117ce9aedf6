"""Tuning glibc's allocator, which would hand each large tensor back, so that a CPU step faults its pages in again."""

import ctypes
import platform

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4

KEEPING = {M_MMAP_MAX: 0, M_TOP_PAD: 2**27, M_TRIM_THRESHOLD: -1}  # off the main thread, only the pad keeps a heap
# The values cannot be read. These are the defaults, with the two thresholds as high as glibc itself lets them grow.
USUAL = {M_MMAP_MAX: 65536, M_TOP_PAD: 2**17, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}


def keep_freed_memory() -> None:
    _configure(KEEPING)


def release_freed_memory() -> None:
    """Undoes `keep_freed_memory`, and hands back what was kept."""
    _configure(USUAL)


def _configure(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        for setting, value in settings.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
