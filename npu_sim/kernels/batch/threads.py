"""Shares a list of tasks between threads."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Task], Result], tasks: Sequence[Task], threads: int) -> list[Result]:
    """Each thread, the caller's too, takes the next task when it is free. The first task's error is raised.

    Threads are not kept between calls: Linux starts a new one on an idle core, but may wake an old one on
    the caller's.
    """
    others = min(threads, len(tasks)) - 1
    if others < 1:
        return list(map(function, tasks))
    waiting, results, errors = deque(enumerate(tasks)), dict[int, Result](), dict[int, BaseException]()

    def work() -> None:
        with suppress(IndexError):
            while True:
                at, task = waiting.popleft()
                try:
                    results[at] = function(task)
                except BaseException as error:
                    errors[at] = error
                    waiting.clear()

    with ThreadPoolExecutor(others) as pool:
        for _ in range(others):
            pool.submit(work)
        work()
    if errors:
        raise errors[min(errors)]
    return [results[at] for at in range(len(tasks))]
