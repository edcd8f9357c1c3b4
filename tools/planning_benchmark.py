"""Our compiler beside Vela: the least SRAM, and the CPU time to plan. Also times a 200-point sweep.

python tools/planning_benchmark.py [FOLDER]    # FOLDER holds the models; default ../shared/corpus/tflite
"""

import gc
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import npu_sim
from npu_sim.compiler.vela import run_vela

TARGET = "ethos-u55-128"
MOBILENET = "mobilenet_v2_1.0_224_INT8"
MODELS = ("kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "kws_micronet_m", MOBILENET)
SWEPT_TARGETS = ("reference", "ethos-u55-64", "ethos-u55-256", "ethos-u65-256", "ethos-u85-256")
GRID = {
    "memory.sram.size_bytes": [kib * 1024 for kib in (32, 48, 64, 96, 128, 256, 512, 1024)],
    "memory.external.bytes_per_cycle": [0.5, 1, 2, 4, 8],
}


def by_vela(model: Path, folder: Path, goal: str, target: str = TARGET) -> Path:
    return run_vela(model, folder, ["--accelerator-config", target, "--optimise", goal]).path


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


def seconds(work: Callable[[], object]) -> float:
    """Of CPU time, with that of child processes."""
    gc.collect()
    start = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - start


def compare_times(model: Path, target: str, scratch: Path) -> None:
    ours = seconds(lambda: npu_sim.Emulator(npu_sim.load(model), target, compiler="npu-sim").estimate())
    theirs = seconds(lambda: by_vela(model, scratch, "Performance", target))
    print(f"{model.stem} on {target}: {ours:.2f} s, {ours / theirs:.2f} of Vela's {theirs:.2f} s")


def main(corpus: Path, scratch: Path) -> None:
    print("CPU time to load, compile and estimate")
    for name in ("vww_96_int8", MOBILENET):
        for target in (TARGET, "ethos-u85-256"):
            compare_times(corpus / f"{name}.tflite", target, scratch)
    print(f"\nLeast SRAM on {TARGET}, in KiB\n{'':28}{'ours':>8}{'Vela':>8}")
    for name in MODELS:
        model = corpus / f"{name}.tflite"
        vela_bytes = npu_sim.Emulator(npu_sim.load(by_vela(model, scratch, "Size"))).estimate().sram_bytes
        print(f"{name:28}{least_sram(model) / 1024:8.1f}{vela_bytes / 1024:8.1f}")
    taken = seconds(
        lambda: npu_sim.run_sweep(
            [corpus / "vww_96_int8.tflite"], SWEPT_TARGETS, GRID, compiler="npu-sim", workers=1
        )
    )
    print(f"\nA 200-point sweep of vww_96_int8: {taken:.1f} s of CPU time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/corpus/tflite"), Path(folder))
