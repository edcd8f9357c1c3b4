"""Times `quantize` and its report with the default scheme, beside onnxruntime's float pass, on one thread.

    python tools/quantization_benchmark.py [FOLDER [NAME...]]    # FOLDER is what `make published` wrote

Each model gets a process of its own, so that the peak memory is its own. Exits 1 if a goal is missed.
"""

import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

MODELS = ("resnet18", "minilm", "dinov2", "whisper")
MOST_SECONDS, MOST_BYTES = {"resnet18": 0.3}, {"whisper": 2e9}


class Figures(NamedTuple):
    """Times are CPU seconds for each sample."""

    samples: int
    quantizing: float
    reporting: float
    onnxruntime: float
    peak_bytes: int


def measure(folder: Path, name: str) -> Figures:
    import numpy as np
    import onnxruntime

    import npu_sim

    path, samples = folder / f"{name}.onnx", dict(np.load(folder / f"{name}_calibration.npz"))
    tests = dict(np.load(folder / f"{name}_test.npz"))
    count, held_out = (len(next(iter(each.values()))) for each in (samples, tests))
    model = npu_sim.load(path, {key: values.shape[1:] for key, values in samples.items()})
    quantize, report = npu_sim.quantize, npu_sim.quantization_report  # This imports them.
    start = time.process_time()
    small = quantize(model, samples)
    quantized = time.process_time()
    report(model, small, tests)
    reported = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, passes = onnxruntime.InferenceSession(path, options), []
    for position in range(min(count, 4)):
        before = time.process_time()
        session.run(None, {key: values[position] for key, values in samples.items()})
        passes.append(time.process_time() - before)
    return Figures(count, (quantized - start) / count, (reported - quantized) / held_out, min(passes), peak)


def main(arguments: list[str]) -> int:
    folder, missed = Path(arguments[0] if arguments else "build/models"), []
    names = arguments[1:] or MODELS
    if absent := [name for name in names if not (folder / f"{name}.onnx").is_file()]:
        sys.exit(f"{folder} has no {absent[0]}.onnx; run `make published`")
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    print("Model     Samples  Quantise s  Report s  onnxruntime s  Ratio  Peak GB")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(measure, folder, name).result()
        print(
            f"{name:9} {found.samples:7} {found.quantizing:11.3f} {found.reporting:9.3f} "
            f"{found.onnxruntime:14.3f} {found.quantizing / found.onnxruntime:6.1f} "
            f"{found.peak_bytes / 1e9:8.2f}",
            flush=True,
        )
        if found.quantizing > MOST_SECONDS.get(name, found.quantizing):
            missed.append(f"{name} takes more than {MOST_SECONDS[name]} s a sample")
        if found.peak_bytes > MOST_BYTES.get(name, found.peak_bytes):
            missed.append(f"{name} takes more than {MOST_BYTES[name] / 1e9:g} GB")
    for goal in missed:
        print(f"Missed: {goal}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
