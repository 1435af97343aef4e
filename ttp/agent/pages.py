"""Has a spare copy in advance the template's pages that a rank writes to, which is a third of a short set-up."""

import contextlib
import ctypes
import mmap
import os
import re
from pathlib import Path

_MADV_POPULATE_WRITE = 23  # It leaves the contents as they are. Kernels before 5.14 refuse it.
_ENTRY_BYTES = 8
_OWN_PAGES = re.compile(rb"\x81+")  # the top bytes of entries in `pagemap`: present, anonymous and not shared


def writable() -> list[range]:
    """This process's private memory, in pages."""
    spans = re.findall(rb"^(\w+)-(\w+) rw-p", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    return [range(int(start, 16) // mmap.PAGESIZE, int(end, 16) // mmap.PAGESIZE) for start, end in spans]


def copy_like(pid: int, inherited: list[range]) -> None:
    """`pid` was forked from the same template, so its pages have the same addresses."""
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    with contextlib.suppress(OSError), open(f"/proc/{pid}/pagemap", "rb", buffering=0) as table:
        for span in inherited:
            entries = os.pread(table.fileno(), len(span) * _ENTRY_BYTES, span.start * _ENTRY_BYTES)
            for run in _OWN_PAGES.finditer(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]):
                advise(span[run.start()] * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE, _MADV_POPULATE_WRITE)
