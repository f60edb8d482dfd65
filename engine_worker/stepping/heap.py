"""Has glibc keep a step's memory for the next step, and not take it from the kernel each time."""

import ctypes
import os
import platform

# Larger blocks still go back to the kernel when they are freed. glibc allows no higher value.
MMAP_THRESHOLD = 32 * 2**20
# A heap keeps at most this much free memory at its end.
TRIM_THRESHOLD = 256 * 2**20

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """An operator's own thresholds are left as they are."""
    if platform.libc_ver()[0] != "glibc":
        return
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    for option, name, size in (
        (_M_MMAP_THRESHOLD, "mmap_threshold", MMAP_THRESHOLD),
        (_M_TRIM_THRESHOLD, "trim_threshold", TRIM_THRESHOLD),
    ):
        if f"MALLOC_{name.upper()}_" not in os.environ and name not in tunables:
            ctypes.CDLL(None).mallopt(option, size)
