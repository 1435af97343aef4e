"""Imports are most of a short command's time."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What they make is never garbage, so the collector is kept from it, at exit too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
