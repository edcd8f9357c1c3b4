"""Keeps the garbage collector from rescanning the millions of objects that a search makes and keeps."""

import contextlib
import gc
import sys
from collections.abc import Iterator

_GROWTH = 1.5
_least_blocks = sys.maxsize
"""The smallest heap that a search has started from, since the last full collection here."""


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the collector, and afterwards move what was made to the oldest generation without a scan.

    The collector does not count those objects towards its next full collection. So a search starts with one
    if the heap has grown by half, which frees earlier searches.
    """
    global _least_blocks
    if not gc.isenabled():
        yield
        return
    if sys.getallocatedblocks() > _GROWTH * _least_blocks:
        gc.collect()
        _least_blocks = sys.maxsize
    _least_blocks = min(_least_blocks, sys.getallocatedblocks())
    gc.disable()
    try:
        yield
    finally:
        # What the program has frozen itself must stay so. Other allocators than Python's count no blocks.
        if _least_blocks and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()
