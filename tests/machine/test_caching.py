from npu_sim.machine.caching import IdentityCache


def test_equal_objects_share_a_result_and_a_reused_address_does_not():
    listed = IdentityCache(list)
    assert listed(range(3)) is listed(range(3))
    assert all(listed(range(n)) == list(range(n)) for n in range(100))
