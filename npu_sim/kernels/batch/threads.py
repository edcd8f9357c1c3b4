"""Shares a list of tasks between threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Task], Result], tasks: Sequence[Task], threads: int) -> list[Result]:
    """The calling thread is one of them, so that a short job does not wait for another to start."""
    others = min(threads, len(tasks)) - 1
    if others < 1:
        return list(map(function, tasks))
    pool = ThreadPoolExecutor(others)
    try:
        futures = [pool.submit(function, task) for task in tasks]
        # The others work from the front. The caller takes from the back whatever they have not begun.
        own = {at: function(tasks[at]) for at in reversed(range(len(tasks))) if futures[at].cancel()}
        return [own[at] if at in own else future.result() for at, future in enumerate(futures)]
    finally:
        pool.shutdown(cancel_futures=True)
