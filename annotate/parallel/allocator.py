"""The settings of glibc's memory allocator for processes that allocate an image after another."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
"""The parameter numbers of `mallopt`."""
_MAX_RETAINED_BYTES, _MAX_HEAP_BLOCK_BYTES = 256 * 2**20, 32 * 2**20


@cache
def retain_freed_memory() -> None:
    """Make this process reuse freed images, instead of faulting in fresh pages for each one.

    A dask worker starts with a setting under which every large array goes back to the kernel.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)
