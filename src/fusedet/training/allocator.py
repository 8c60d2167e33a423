"""The C library's allocator, set up for a loop that needs the same memory again and again."""

import ctypes
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for the rest of the process, which speeds up CPU training.

    By itself it hands every large tensor back to the system, and the next step pays a page fault
    for each 4 KB of it. It cannot be undone, so the command line calls it and the API does not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)  # or the loader's thread would keep a heap of its own
