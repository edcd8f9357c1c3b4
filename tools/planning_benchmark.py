"""Our compiler beside Vela: the CPU time to plan, and the least SRAM. Also times a 200-point sweep.

python tools/planning_benchmark.py [MODEL...] [--target NAME]... [--repeats N] [--only-times]

By default it takes the networks of ../shared/corpus, on every Ethos-U.

Both compile the same file for the same target, in turn, and each keeps the least of its repeats. Our time is
to load, compile and estimate with empty caches. Vela's is that of the processes which npu-sim starts for it.
That includes its start-up, which is printed too, while our own imports are not counted. Vela does not read
ONNX, and the time to convert for it is not counted either. For ONNX and TOSA it may be started more than
once, to find the parts that it accepts.
"""

import argparse
import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import npu_sim
from npu_sim.compiler.compilation import compiled_for
from npu_sim.compiler.vela import run_vela
from npu_sim.compiler.vela.installation import current_vela
from npu_sim.files import CACHE_VARIABLE
from npu_sim.target.loader import builtin_names
from npu_sim.target.schema import Target

CORPUS = Path("../shared/corpus")
NETWORKS = ("tflite/*.tflite", "onnx/*.onnx", "tosa/networks/*/*.tosa")
GOAL = 2
TARGET = "ethos-u55-128"
MOBILENET = "mobilenet_v2_1.0_224_INT8"
MODELS = ("kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "kws_micronet_m", MOBILENET)
SWEPT_TARGETS = ("reference", "ethos-u55-64", "ethos-u55-256", "ethos-u65-256", "ethos-u85-256")
GRID = {
    "memory.sram.size_bytes": [kib * 1024 for kib in (32, 48, 64, 96, 128, 256, 512, 1024)],
    "memory.external.bytes_per_cycle": [0.5, 1, 2, 4, 8],
}


def own_seconds(work: Callable[[], object]) -> float:
    for name, module in list(sys.modules.items()):
        if name.startswith(("npu_sim.compiler", "npu_sim.machine")) and ".vela" not in name:
            for value in list(vars(module).values()):
                if not isinstance(value, type):
                    getattr(value, "cache_clear", tuple)()
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def child_seconds(work: Callable[[], object]) -> float:
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    work()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def by_us(model: Path, target: Target) -> float:
    return own_seconds(lambda: npu_sim.Emulator(npu_sim.load(model), target, compiler="npu-sim").estimate())


def by_vela(model: Path, target: Target) -> float:
    with tempfile.TemporaryDirectory() as empty:
        os.environ[CACHE_VARIABLE] = empty
        return child_seconds(lambda: npu_sim.Emulator(npu_sim.load(model), target, compiler="vela"))


def compare_times(models: list[Path], names: list[str], repeats: int) -> None:
    version = [*current_vela().command, "--version"]
    start_up = min(child_seconds(lambda: subprocess.run(version, capture_output=True)) for _ in range(3))
    print(f"CPU seconds to plan. Of Vela's, {start_up:.2f} are its start-up.")
    print(f"{'':60}{'ours':>7}{'Vela':>7}{'ratio':>7}")
    # The first plan of a process also pays for imports.
    by_us(Path(__file__).parents[1] / "models" / "tiny_cnn_int8.tflite", npu_sim.load_target(TARGET))
    ratios: dict[str, dict[str, float]] = {}
    for name in names:
        target = npu_sim.load_target(name)
        for model in models:
            label = f"{model.parent.name}/{model.name}"[-40:]
            try:
                times = [(by_us(model, target), by_vela(model, target)) for _ in range(repeats)]
            except npu_sim.Error as refusal:
                print(f"{name:20}{label:40} not compared: {str(refusal)[:60]}")
                continue
            ours, theirs = map(min, zip(*times, strict=True))
            if not theirs:
                print(f"{name:20}{label:40} not compared: Vela is given no part of it")
                continue
            ratios.setdefault(name, {})[label] = ours / theirs
            print(f"{name:20}{label:40}{ours:7.2f}{theirs:7.2f}{ours / theirs:7.2f}", flush=True)
    print(f"\n{'Our time / Vela':20}{'models':>7}{'median':>7}{f'over {GOAL}':>7}{'worst':>7}")
    for name, own in ratios.items():
        worst, over = max(own, key=own.__getitem__), sum(ratio > GOAL for ratio in own.values())
        print(f"{name:20}{len(own):7}{statistics.median(own.values()):7.2f}{over:7}{own[worst]:7.2f} {worst}")


def least_sram(model: Path) -> int:
    try:
        npu_sim.Emulator(
            npu_sim.load(model),
            npu_sim.load_target(TARGET, {"memory.sram.size_bytes": 1}),
            compiler="npu-sim",
        )
    except npu_sim.DoesNotFitError as refusal:
        return refusal.needed_bytes
    return 0


def compare_least_sram(folder: Path) -> None:
    print(f"\nLeast SRAM on {TARGET}, in KiB\n{'':28}{'ours':>8}{'Vela':>8}")
    for name in MODELS:
        model = folder / f"{name}.tflite"
        with tempfile.TemporaryDirectory() as scratch:
            compiled = run_vela(model, scratch, ["--accelerator-config", TARGET, "--optimise", "Size"]).path
            vela_bytes = npu_sim.Emulator(npu_sim.load(compiled)).program.arena_parts["tensors"]
        print(f"{name:28}{least_sram(model) / 1024:8.1f}{vela_bytes / 1024:8.1f}")


def time_sweep(model: Path) -> None:
    with tempfile.TemporaryDirectory() as empty:
        os.environ[CACHE_VARIABLE] = empty
        taken = own_seconds(
            lambda: npu_sim.run_sweep([model], SWEPT_TARGETS, GRID, compiler="npu-sim", workers=1)
        )
    print(f"\nA 200-point sweep of {model.stem}: {taken:.1f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--target", action="append", help="default: every Ethos-U")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only-times", action="store_true", help="leave out the least SRAM and the sweep")
    given = parser.parse_args()
    names = given.target or [name for name in builtin_names() if name.startswith("ethos-u")]
    models = given.models or [path for pattern in NETWORKS for path in sorted(CORPUS.glob(pattern))]
    sources = [path for path in models if not compiled_for(npu_sim.load(path).graph)]
    compare_times(sources, names, given.repeats)
    if not given.only_times:
        compare_least_sram(CORPUS / "tflite")
        time_sweep(CORPUS / "tflite" / "vww_96_int8.tflite")


if __name__ == "__main__":
    main()
