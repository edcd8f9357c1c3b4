"""Times npu-sim beside its peers on the same models and inputs, in one run.

    python tools/benchmark.py                 # the five standard models, from ../shared/corpus/tflite
    python tools/benchmark.py my_int8.tflite  # any TFLite files
    python tools/benchmark.py --suite vela    # Vela's programs, beside XNNPACK on the source model
    python tools/benchmark.py --suite stateful --suite float --suite transformer

The transformer is the MiniLM that `make published` fetches. Contestants take turns, and each keeps its best
round. Times are on the wall clock, so use an idle machine; on a busy one, --cpu-time gives fair figures for
one thread. Exits 1 if a goal is missed.
"""

import argparse
import itertools
import math
import os
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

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
MODELS = {
    "graphs": STANDARD,
    "vela": (*STANDARD, "yolo-fastest_192_face_v4"),
    "stateful": ("dtln_noise_suppression", "trained_lstm_int8"),
    "float": ("pretrainedResnet_float",),
}
ETHOS_U = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")
LITERT = {
    "XNNPACK": OpResolverType.AUTO,
    "LiteRT optimised": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "LiteRT reference": OpResolverType.BUILTIN_REF,
}
BATCH, TWO_THREADS, TEN_TIMES, RUN = "run_batch", "run_batch, 2 threads", "run_batch, 10x samples", "run"
TEN_CALLS, FIRST_CALL = "run_batch, 10 calls", "first call, ms"
TFLM, TOSA = "tflite-micro", "tosa_reference_model"
TURN_SECONDS = 0.04
TFLM_ARENA_BYTES = 1 << 25

Samples = dict[str, np.ndarray]
Contestant = Callable[[Samples], Any]
Row = dict[str, float]
Clock = Callable[[], float]
Goal = tuple[str, float, bool]
"""What is asked, the figure, and whether it holds."""


def one_by_one(run: Callable[[list[np.ndarray]], object]) -> Contestant:
    return lambda samples: [run(list(sample)) for sample in zip(*samples.values(), strict=True)]


def by_run(emulator: npu_sim.Emulator) -> Contestant:
    names = [each.name for each in emulator.model.inputs]
    return one_by_one(lambda sample: emulator.run(dict(zip(names, sample, strict=True))))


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
        RUN: by_run(emulator),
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


def seconds_per_sample(run: Contestant, samples: Samples, clock: Clock) -> float:
    start = clock()
    run(samples)
    return (clock() - start) / len(next(iter(samples.values())))


def take_turns(
    runs: Mapping[str, Contestant], samples: Samples, counts: Mapping[str, int], rounds: int, clock: Clock
) -> Row:
    best = dict.fromkeys(runs, math.inf)
    for turn in range(rounds):
        for name, run in runs.items():
            if turn < 3 or best[name] < 2 * TURN_SECONDS:  # The slowest peers need no fine timing.
                best[name] = min(best[name], seconds_per_sample(run, first(samples, counts[name]), clock))
    return best


def race(runs: Mapping[str, Contestant], few: Samples, rounds: int, clock: Clock) -> Row:
    """Each contestant gets `few` repeated, as many as fill its turn."""

    def repeated(count: int) -> Samples:
        return {name: values.take(range(count), 0, mode="wrap") for name, values in few.items()}

    counts = {}
    for name, run in runs.items():
        run(few)
        # So few samples of a small model time little but the call, so they only give a first guess.
        guess = math.ceil(TURN_SECONDS / seconds_per_sample(run, few, clock))
        counts[name] = math.ceil(TURN_SECONDS / seconds_per_sample(run, repeated(guess), clock))
    if TWO_THREADS in counts:
        # The same batch, since a larger one has fresh memory for its results, which takes longer to write.
        counts[TWO_THREADS] = counts[BATCH]
    return take_turns(runs, repeated(max(counts.values())), counts, rounds, clock)


def assert_batch_equals_run(emulator: npu_sim.Emulator, samples: Samples) -> None:
    emulator.reset()
    expected = [list(outputs.values()) for outputs in by_run(emulator)(samples)]
    emulator.reset()
    found = [list(sample) for sample in zip(*emulator.run_batch(samples).values(), strict=True)]
    np.testing.assert_equal(found, expected, f"run_batch differs from run on {emulator.model.name}")


def working_bytes(run: Contestant, samples: Samples) -> int:
    """The most that a call allocates, apart from its results."""
    tracemalloc.start()
    results = run(samples)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del results
    return peak - held


def measure(path: Path, options: argparse.Namespace, clock: Clock) -> Row:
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
            TWO_THREADS: counts[BATCH],
            TEN_TIMES: 10 * counts[BATCH],
            TEN_CALLS: 10 * counts[BATCH],
        }
        samples = draw(model, max(counts.values()))
        best = take_turns(runs, samples, counts, options.rounds, clock)
        memory = {
            name: working_bytes(runs[name], first(samples, counts[name])) for name in (BATCH, TEN_TIMES)
        }
        ours = [list(sample) for sample in zip(*runs[BATCH](first(few, 4)).values(), strict=True)]
        np.testing.assert_equal(ours, runs[TFLM](first(few, 4)), f"{path.name} differs from {TFLM}")
    return best | {"growth": memory[TEN_TIMES] - memory[BATCH]}


def goals(rows: Mapping[str, Row], wall_clock: bool) -> Iterator[Goal]:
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


def graphs(paths: Sequence[Path], options: argparse.Namespace, clock: Clock) -> Iterator[Goal]:
    rows = {path.stem: measure(path, options, clock) for path in paths}
    table = Table(f"microseconds a sample ({isa.choose().name})", *map(escape, rows))
    for name in (each for each in next(iter(rows.values())) if each != "growth"):
        table.add_row(name, *(f"{row[name] * 1e6:,.1f}" for row in rows.values()))
    table.add_row("run_batch / XNNPACK", *(f"{row[BATCH] / row['XNNPACK']:.2f}" for row in rows.values()))
    Console(width=160).print(table)
    yield from goals(rows, not options.cpu_time)


def vela(paths: Sequence[Path], options: argparse.Namespace, clock: Clock) -> Iterator[Goal]:
    rows = {}
    for path, target in itertools.product(paths, ETHOS_U):
        model = npu_sim.load(path)
        emulator, few = npu_sim.Emulator(model, target, "vela"), draw(model, 16)
        by_run(emulator)(first(few, 1))  # This holds the program against its source, once.
        # The table shows microseconds, and this column milliseconds.
        lifting = seconds_per_sample(emulator.run_batch, first(few, 1), clock) / 1000
        assert_batch_equals_run(emulator, first(few, 4))
        runs = {BATCH: emulator.run_batch, "XNNPACK": litert(path, LITERT["XNNPACK"])}
        if not options.cpu_time:
            runs[TWO_THREADS] = npu_sim.Emulator(model, target, "vela", threads=2).run_batch
        rows[f"{path.stem}, {target}"] = race(runs, few, options.rounds, clock) | {FIRST_CALL: lifting}
    ratios = show(rows, ["XNNPACK"])
    mean = statistics.geometric_mean(ratios)
    yield "Vela's program: run_batch / XNNPACK, geometric mean, at most 1", mean, mean <= 1
    yield "Vela's program: run_batch / XNNPACK, worst, at most 2", max(ratios), max(ratios) <= 2
    if not options.cpu_time:
        worst = min(row[BATCH] / row[TWO_THREADS] for row in rows.values())
        yield "Vela's program: speed-up from two threads, worst, at least 1.7", worst, worst >= 1.7


def beside_litert(paths: Sequence[Path], options: argparse.Namespace, clock: Clock) -> list[float]:
    rows, peers = {}, ["XNNPACK", "LiteRT optimised"]
    for path in paths:
        model = npu_sim.load(path)
        emulator, few = npu_sim.Emulator(model, options.target), draw(model, 64)
        assert_batch_equals_run(emulator, first(few, 4))
        runs = {BATCH: emulator.run_batch} | {name: litert(path, LITERT[name]) for name in peers}
        rows[path.stem] = race(runs, few, options.rounds, clock)
    return show(rows, peers)


def stateful(paths: Sequence[Path], options: argparse.Namespace, clock: Clock) -> Iterator[Goal]:
    worst = max(beside_litert(paths, options, clock))
    yield "a step with state: run_batch / LiteRT, worst, at most 2", worst, worst <= 2


def floats(paths: Sequence[Path], options: argparse.Namespace, clock: Clock) -> Iterator[Goal]:
    """These have no goal: npu-sim sums in float64, and LiteRT in float32."""
    beside_litert(paths, options, clock)
    yield from ()


def transformer(paths: Sequence[Path], options: argparse.Namespace, clock: Clock) -> Iterator[Goal]:
    """MiniLM as `quantize` makes it, beside onnxruntime on the publisher's own int8 file."""
    import onnxruntime

    calibration, few = (
        dict(np.load(options.published / f"minilm_{split}.npz")) for split in ("calibration", "test")
    )
    source = npu_sim.load(
        options.published / "minilm.onnx", {name: each.shape[1:] for name, each in few.items()}
    )
    emulator = npu_sim.Emulator(npu_sim.quantize(source, calibration), options.target, "cpu")
    assert_batch_equals_run(emulator, first(few, 1))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(options.published / "minilm_int8.onnx", settings)
    peer = one_by_one(lambda sample: session.run(None, dict(zip(few, sample, strict=True))))
    row = race({BATCH: emulator.run_batch, "onnxruntime": peer}, few, options.rounds, clock)
    (ratio,) = show({"MiniLM": row}, ["onnxruntime"])
    yield "MiniLM: run_batch / onnxruntime, at most 2", ratio, ratio <= 2


SUITES = {"graphs": graphs, "vela": vela, "stateful": stateful, "float": floats, "transformer": transformer}


def show(rows: Mapping[str, Row], peers: Sequence[str]) -> list[float]:
    """Print the rows. Returns `run_batch`'s time over that of the fastest peer, for each."""
    ratios = [row[BATCH] / min(row[name] for name in peers) for row in rows.values()]
    table = Table(f"microseconds a sample ({isa.choose().name})", *next(iter(rows.values())), "ratio")
    for (name, row), ratio in zip(rows.items(), ratios, strict=True):
        table.add_row(escape(name), *(f"{each * 1e6:,.1f}" for each in row.values()), f"{ratio:.2f}")
    Console(width=160).print(table)
    return ratios


def cpu_seconds() -> float:
    """Child processes included."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, help="in place of a suite's own TFLite files")
    parser.add_argument("--suite", action="append", choices=SUITES, help="by default, graphs")
    parser.add_argument("--published", type=Path, default=Path("build/models"), help="where MiniLM is")
    parser.add_argument("--target", default="reference")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kernels", action="append", default=[], help="also time avx2 or portable kernels")
    parser.add_argument("--cpu-time", action="store_true", help="time the processor, not the wall clock")
    options = parser.parse_args()
    library.load(isa.choose())
    clock = cpu_seconds if options.cpu_time else time.perf_counter
    results: list[Goal] = []
    for suite in options.suite or ["graphs"]:
        paths = options.models or [CORPUS / f"{name}.tflite" for name in MODELS.get(suite, ())]
        results += SUITES[suite](paths, options, clock)
    for goal, value, holds in results:
        print(f"{'holds ' if holds else 'MISSED'} {value:6.2f}  {goal}")
    return not all(holds for _, _, holds in results)


if __name__ == "__main__":
    sys.exit(main())
