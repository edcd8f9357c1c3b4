"""Quantises published transformers with the default scheme, and checks the results on held-out samples.

    python tools/quantization_accuracy.py [FOLDER [NAME...]]    # FOLDER is what `make published` wrote

Each result is saved in FOLDER, read back, and run on `reference` and by Arm's reference model. MiniLM also
runs as Vela's program. Float values are onnxruntime's. Exits 1 if a goal is missed.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

import npu_sim
from npu_sim.check.oracles.tosa_ref import TosaReference
from npu_sim.fixedpoint.difference import Difference
from npu_sim.formats.values import quantize_values
from npu_sim.quantizer.auto import int16_share
from npu_sim.quantizer.evaluation import Evaluator

MODELS = ("minilm", "dinov2", "whisper")
LEAST_DB, MOST_INT16, LEAST_COSINE = 20, 0.5, 0.99
VELA_TARGET = "ethos-u85-256"

Goal = tuple[str, bool]


def goals(folder: Path, name: str) -> Iterator[Goal]:
    path = folder / f"{name}.onnx"
    samples, tests = (dict(np.load(folder / f"{name}_{split}.npz")) for split in ("calibration", "test"))
    model = npu_sim.load(path, {key: values.shape[1:] for key, values in samples.items()})
    npu_sim.quantize(model, samples).save(folder / f"{name}_auto.tosa")
    small = npu_sim.load(folder / f"{name}_auto.tosa")
    share = int16_share(small.graph)
    yield f"{share:.0%} of the MACs at int16", share <= MOST_INT16

    reals = [dict(zip(tests, each, strict=True)) for each in zip(*tests.values(), strict=True)]
    codes = [encoded(small, sample) for sample in reals]
    (output,), session = small.outputs, onnxruntime.InferenceSession(path)
    wanted = np.stack([session.run(None, sample)[0] for sample in reals])
    results = np.stack([Evaluator(small.graph).run(sample)[0] for sample in codes])
    found = (results.astype(np.float64) - output.zero_point) * output.scale
    sqnr = Difference.between(found, wanted).sqnr_db
    worst = min(Difference.between(*pair).sqnr_db for pair in zip(found, wanted, strict=True))
    yield f"{sqnr:.1f} dB on {len(reals)} held-out samples, the worst at {worst:.1f} dB", sqnr >= LEAST_DB
    if "attention_mask" in tests:
        cosine = cosines(*((each * tests["attention_mask"][..., None]).sum(-2) for each in (found, wanted)))
        yield f"pooled cosine {cosine.mean():.4f}, at least {cosine.min():.4f}", cosine.min() >= LEAST_COSINE

    with TosaReference(small) as oracle:
        theirs = oracle.run(codes[0])[output.name]
    yield "equal to Arm's reference model", np.array_equal(theirs, results[0])
    for target in ("reference", VELA_TARGET) if name == "minilm" else ("reference",):
        emulator = npu_sim.Emulator(small, target)
        is_whole = all(layer.runs_on == "npu" for layer in emulator.estimate().layers)
        is_equal = np.array_equal(emulator.run(codes[0])[output.name], results[0])
        yield f"the same bits on {target}, by {emulator.compiler}, all on the NPU", is_whole and is_equal


def encoded(small: npu_sim.Model, sample: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        t.name: quantize_values(sample[t.name], t, t.name)
        if t.quantization
        else sample[t.name].astype(t.dtype.numpy)
        for t in small.graph.inputs
    }


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


def main(arguments: list[str]) -> int:
    folder, names, missed = Path(arguments[0] if arguments else "build/models"), arguments[1:] or MODELS, 0
    if absent := [name for name in names if not (folder / f"{name}.onnx").is_file()]:
        sys.exit(f"{folder} has no {absent[0]}.onnx; run `make published`")
    for name in names:
        for goal, holds in goals(folder, name):
            print(f"{name}: {goal}{'' if holds else '  MISSED'}", flush=True)
            missed += not holds
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
