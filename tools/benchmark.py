"""Times npu-sim beside five peers on the same models and inputs, in one run.

    python tools/benchmark.py                 # the five standard models, from ../shared/corpus/tflite
    python tools/benchmark.py my_int8.tflite  # any TFLite files

Contestants take turns, and each keeps its best round. Times are on the wall clock, so use an idle machine;
on a busy one, --cpu-time gives fair figures for one thread. Exits 1 if a goal is missed.
"""

import argparse
import math
import os
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from tflite_micro import runtime as tflite_micro

import npu_sim
from npu_sim.check.oracles.tosa_ref import TosaReference
from npu_sim.formats.values import random_inputs
from npu_sim.ir import Context
from npu_sim.kernels import isa, library
from npu_sim.kernels.batch.runner import BatchRunner

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus" / "tflite"
STANDARD = (
    "kws_ref_model",
    "pretrainedResnet_quant",
    "vww_96_int8",
    "ad01_int8",
    "mobilenet_v2_1.0_224_INT8",
)
LITERT = {
    "XNNPACK": OpResolverType.AUTO,
    "LiteRT optimised": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "LiteRT reference": OpResolverType.BUILTIN_REF,
}
BATCH, TWO_THREADS, TEN_TIMES, RUN = "run_batch", "run_batch, 2 threads", "run_batch, 10x samples", "run"
TEN_CALLS = "run_batch, 10 calls"
TFLM, TOSA = "tflite-micro", "tosa_reference_model"
TURN_SECONDS = 0.04
TFLM_ARENA_BYTES = 1 << 25

Samples = dict[str, np.ndarray]
Contestant = Callable[[Samples], object]
Row = dict[str, float]


def one_by_one(run: Callable[[list[np.ndarray]], object]) -> Contestant:
    return lambda samples: [run(list(sample)) for sample in zip(*samples.values(), strict=True)]


def in_ten_calls(run: Contestant) -> Contestant:
    """As long as one call with ten times the samples, and so disturbed as much by other work."""

    def run_tenths(samples: Samples) -> object:
        tenths = zip(*(np.array_split(values, 10) for values in samples.values()), strict=True)
        return [run(dict(zip(samples, tenth, strict=True))) for tenth in tenths]

    return run_tenths


def on_kernels(model: npu_sim.Model, instruction_set: str) -> Contestant:
    runner = BatchRunner(model.graph, instruction_set=instruction_set)
    return lambda samples: runner.run(list(samples.values()), Context())


def litert(path: Path, resolver: OpResolverType) -> Contestant:
    interpreter = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    inputs = [each["index"] for each in interpreter.get_input_details()]
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def run(sample: list[np.ndarray]) -> list[np.ndarray]:
        for index, value in zip(inputs, sample, strict=True):
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return one_by_one(run)


def tflm(path: Path, outputs: int) -> Contestant:
    interpreter = tflite_micro.Interpreter.from_file(str(path), arena_size=TFLM_ARENA_BYTES)

    def run(sample: list[np.ndarray]) -> list[np.ndarray]:
        for index, value in enumerate(sample):
            interpreter.set_input(value, index)
        interpreter.invoke()
        return [interpreter.get_output(index) for index in range(outputs)]

    return one_by_one(run)


def contestants(
    path: Path, model: npu_sim.Model, options: argparse.Namespace, stack: ExitStack
) -> dict[str, Contestant]:
    target, other_kernels = options.target, options.kernels
    emulator, names = npu_sim.Emulator(model, target), [each.name for each in model.inputs]
    tosa = stack.enter_context(TosaReference(model))
    return {
        BATCH: emulator.run_batch,
        TWO_THREADS: npu_sim.Emulator(model, target, threads=2).run_batch,
        TEN_TIMES: emulator.run_batch,
        TEN_CALLS: in_ten_calls(emulator.run_batch),
        **{f"run_batch, {name} kernels": on_kernels(model, name) for name in other_kernels},
        RUN: one_by_one(lambda sample: emulator.run(dict(zip(names, sample, strict=True)))),
        **{name: litert(path, resolver) for name, resolver in LITERT.items()},
        TFLM: tflm(path, len(model.outputs)),
        TOSA: one_by_one(lambda sample: tosa.run(dict(zip(names, sample, strict=True)))),
    }


def draw(model: npu_sim.Model, count: int) -> Samples:
    """Up to 64 different samples, repeated."""
    random = np.random.default_rng(0)
    drawn = [random_inputs(model.graph, random, spread=0.25) for _ in range(min(count, 64))]
    return {name: np.stack([drawn[at % len(drawn)][name] for at in range(count)]) for name in drawn[0]}


def first(samples: Samples, count: int) -> Samples:
    return {name: values[:count] for name, values in samples.items()}


def seconds_per_sample(run: Contestant, samples: Samples, clock: Callable[[], float]) -> float:
    start = clock()
    run(samples)
    return (clock() - start) / len(next(iter(samples.values())))


def working_bytes(run: Contestant, samples: Samples) -> int:
    """The most that a call allocates, apart from its results."""
    tracemalloc.start()
    results = run(samples)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del results
    return peak - held


def measure(path: Path, options: argparse.Namespace, clock: Callable[[], float]) -> Row:
    model = npu_sim.load(path)
    with ExitStack() as stack:
        runs, few = contestants(path, model, options, stack), draw(model, 64)
        counts = {}
        for name, run in runs.items():
            trial = few if name.startswith(BATCH) else first(few, 1)
            if name != TOSA:
                run(trial)
            counts[name] = math.ceil(TURN_SECONDS / seconds_per_sample(run, trial, clock))
        counts |= {
            TWO_THREADS: 2 * counts[BATCH],
            TEN_TIMES: 10 * counts[BATCH],
            TEN_CALLS: 10 * counts[BATCH],
        }
        samples, best = draw(model, max(counts.values())), dict.fromkeys(runs, math.inf)
        for turn in range(options.rounds):
            for name, run in runs.items():
                if turn < 3 or best[name] < 2 * TURN_SECONDS:  # The slowest peers need no fine timing.
                    best[name] = min(best[name], seconds_per_sample(run, first(samples, counts[name]), clock))
        memory = {
            name: working_bytes(runs[name], first(samples, counts[name])) for name in (BATCH, TEN_TIMES)
        }
        ours = [list(sample) for sample in zip(*runs[BATCH](first(few, 4)).values(), strict=True)]
        np.testing.assert_equal(ours, runs[TFLM](first(few, 4)), f"{path.name} differs from {TFLM}")
    return best | {"growth": memory[TEN_TIMES] - memory[BATCH]}


def goals(rows: Mapping[str, Row], wall_clock: bool) -> Iterator[tuple[str, float, bool]]:
    def ratios(ours: str, theirs: str, without: str = "") -> list[float]:
        return [row[ours] / row[theirs] for name, row in rows.items() if name != without] or [0]

    mean = statistics.geometric_mean(ratios(BATCH, "XNNPACK"))
    yield "run_batch / XNNPACK, geometric mean, at most 1.5", mean, mean <= 1.5
    worst = max(ratios(BATCH, "LiteRT optimised"))
    yield "run_batch / LiteRT optimised, worst, below 1", worst, worst < 1
    worst = max(ratios(RUN, TFLM, without="ad01_int8"))
    yield "run / tflite-micro, worst apart from ad01_int8, below 1", worst, worst < 1
    if wall_clock:
        worst = min(ratios(BATCH, TWO_THREADS))
        yield "speed-up from two threads, worst, at least 1.7", worst, worst >= 1.7
    worst = 10 * max(ratios(TEN_TIMES, TEN_CALLS))
    yield "time for ten times the samples, worst, at most 11", worst, worst <= 11
    worst = max(row["growth"] for row in rows.values()) / (1 << 20)
    yield "more working memory for ten times the samples, MiB, at most 2", worst, worst <= 2


def cpu_seconds() -> float:
    """Child processes included."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, default=[CORPUS / f"{n}.tflite" for n in STANDARD])
    parser.add_argument("--target", default="reference")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kernels", action="append", default=[], help="also time avx2 or portable kernels")
    parser.add_argument("--cpu-time", action="store_true", help="time the processor, not the wall clock")
    options = parser.parse_args()
    library.load(isa.choose())
    clock = cpu_seconds if options.cpu_time else time.perf_counter
    rows = {path.stem: measure(path, options, clock) for path in options.models}

    table = Table(f"microseconds a sample ({isa.choose().name})", *map(escape, rows))
    for name in (each for each in next(iter(rows.values())) if each != "growth"):
        table.add_row(name, *(f"{row[name] * 1e6:,.1f}" for row in rows.values()))
    table.add_row("run_batch / XNNPACK", *(f"{row[BATCH] / row['XNNPACK']:.2f}" for row in rows.values()))
    Console(width=160).print(table)
    results = list(goals(rows, not options.cpu_time))
    for goal, value, holds in results:
        print(f"{'holds ' if holds else 'MISSED'} {value:6.2f}  {goal}")
    return not all(holds for _, _, holds in results)


if __name__ == "__main__":
    sys.exit(main())
