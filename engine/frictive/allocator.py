"""The C allocator's settings, which make training on a CPU faster."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
# glibc cannot report its settings. These are its default, and the thresholds to which it rises by itself.
USUAL_MALLOC = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}
_is_keeping = False


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, which must then zero it page by page for the next step."""
    global _is_keeping
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # what loading has freed belongs to its threads, and training would never reuse it
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        _is_keeping = True


def release_freed_memory() -> None:
    """Undoes `keep_freed_memory`, and hands back what was kept."""
    global _is_keeping
    if _is_keeping:
        libc = ctypes.CDLL(None)
        for parameter, value in USUAL_MALLOC.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
        _is_keeping = False
