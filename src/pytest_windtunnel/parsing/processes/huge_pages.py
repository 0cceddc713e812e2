"""Move a fork server's heap onto huge pages, which Linux 6.1 and later forks and frees faster."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20


def gather_pages() -> None:
    """Does nothing where the system cannot."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    for region in _heap_regions():
        # Only whole huge pages can be gathered.
        start = region.start + -region.start % _HUGE_PAGE
        end = region.stop - region.stop % _HUGE_PAGE
        if start < end:
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


def _heap_regions() -> Iterator[range]:
    """The addresses of this process's private memory that belongs to no file."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, mode, _, _, _, *name = line.split()
        if mode == "rw-p" and name in ([], ["[heap]"]):
            start, _, end = span.partition("-")
            yield range(int(start, 16), int(end, 16))
