import gc
import sys
import weakref

from npu_sim.compiler.collection import without_collection


class Cycle:
    def __init__(self, blocks):
        self.itself, self.held = self, [object() for _ in range(blocks)]


def test_earlier_searches_are_freed_once_the_heap_has_grown():
    with without_collection():
        assert not gc.isenabled()
        garbage = weakref.ref(Cycle(sys.getallocatedblocks()))
    assert gc.isenabled()
    with without_collection():
        assert garbage() is None


def test_the_programs_own_settings_are_kept():
    gc.freeze()
    gc.disable()
    try:
        with without_collection():
            pass
        assert not gc.isenabled()
        gc.enable()
        with without_collection():
            pass
        assert gc.get_freeze_count()
    finally:
        gc.enable()
        gc.unfreeze()
