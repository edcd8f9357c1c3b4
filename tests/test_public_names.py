import npu_sim
from npu_sim import errors


def test_every_name_in_the_stub_can_be_imported():
    assert [name for name in npu_sim.__all__ if not hasattr(npu_sim, name)] == []


def test_every_error_and_warning_is_public():
    kinds = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)]
    assert errors.Error in kinds
    assert [getattr(npu_sim, kind.__name__) for kind in kinds] == kinds
