import threading

import pytest

from npu_sim.kernels.batch.threads import map_in_threads


def test_each_task_runs_once_and_results_keep_their_order():
    both_working, done = threading.Barrier(2, timeout=60), []

    def square(number):
        if number in (0, 49):
            both_working.wait()
        done.append(number)
        return number**2

    assert map_in_threads(square, range(50), 2) == [number**2 for number in range(50)]
    assert sorted(done) == list(range(50))


@pytest.mark.parametrize("failing", [0, 9])
def test_an_error_reaches_the_caller_and_leaves_no_thread(failing):
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda number: 1 / (number - failing), range(10), 3)
    assert set(threading.enumerate()) <= before
