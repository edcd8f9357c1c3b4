"""Uses one file in a process of its own, under the cap on memory and time.

The caps are 5 s of CPU time and 2 GiB of address space; an undamaged MobileNetV2 needs about the whole 5 s.
A model is loaded, compiled, estimated and, up to 100 million float products, run. A small one is also
batched, run on an Ethos-U55 and saved.
"""

import multiprocessing
import resource
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

import npu_sim

SECONDS = 5
"""Of processor time, which does not depend on what else the machine is doing."""
MEMORY_BYTES = 2 << 30


@dataclass(frozen=True)
class Outcome:
    seconds: float
    refusal: str | None = None
    """The class and the message of an `npu_sim.Error`."""
    fault: str | None = None
    """What else happened, and where."""
    trace: str = ""


class _TooSlow(BaseException):
    pass


def attempt(use: Callable[[], object]) -> Outcome:
    """The process is forked, so it starts with whatever this one has imported and compiled."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_capped, args=(use, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        return Outcome(0, fault=f"the process ended with the code {process.exitcode}")
    finally:
        process.join()
        receiver.close()


def _capped(use: Callable[[], object], sender: Connection) -> None:
    def interrupt(*_: object) -> None:
        raise _TooSlow(f"more than {SECONDS} s")

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    # Native code does not see the timer.
    resource.setrlimit(resource.RLIMIT_CPU, (3 * SECONDS, 3 * SECONDS))
    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    start = time.process_time()
    try:
        refusal = refusal_of(use)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sender.send(Outcome(time.process_time() - start, refusal))
    except (Exception, _TooSlow) as cause:
        signal.setitimer(signal.ITIMER_PROF, 0)
        sender.send(Outcome(time.process_time() - start, None, _place(cause), traceback.format_exc()))


def refusal_of(use: Callable[[], object]) -> str | None:
    """A stray warning, such as NumPy's of an overflow, is a fault too: users would see it."""
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            warnings.simplefilter("ignore", UserWarning)
            use()
    except npu_sim.Error as error:
        return f"{type(error).__name__}: {error}"
    return None


def _place(cause: BaseException) -> str:
    frames = traceback.extract_tb(cause.__traceback__)
    frame = next((each for each in reversed(frames) if "/npu_sim/" in each.filename), frames[-1])
    return f"{type(cause).__name__} at {frame.filename.rpartition('/npu_sim/')[2]}:{frame.lineno}"
