"""The kinds of input: where sound samples of each come from."""

import contextlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import npu_sim
from npu_sim.formats.datasets import Dataset, seeded_dataset
from npu_sim.formats.labels import read_labels
from npu_sim.formats.values import random_inputs
from tests.support import MODELS, ROOT, SHARED
from tools.fuzz import operators
from tools.fuzz.sample import Sample, copy_folder, emulate, use_model

CORPUS = SHARED / "corpus"


def _found(*patterns: str) -> list[Path]:
    return [path for folder in (MODELS, CORPUS) for each in patterns for path in sorted(folder.rglob(each))]


def _models(*patterns: str) -> Callable[[Path], Iterator[Sample]]:
    return lambda folder: (Sample(path, use_model) for path in _found(*patterns))


def _side_files(folder: Path) -> Iterator[Sample]:
    return (Sample(path.with_suffix(""), use_model, path.name) for path in _found("*.interface"))


def _bundles(*patterns: str) -> Callable[[Path], Iterator[Sample]]:
    return lambda folder: (
        Sample(bundle, use_model, str(part.relative_to(bundle.parent)))
        for bundle in _found("*.mlmodelc", "*.mlpackage")
        for pattern in patterns
        for part in bundle.rglob(pattern)
    )


def _compiled(tensor: int) -> Callable[[Path], Iterator[Sample]]:
    """Vela's first tensor is the command stream, and its second the weights and scales."""

    def samples(folder: Path) -> Iterator[Sample]:
        from npu_sim.compiler.vela import run_vela
        from npu_sim.formats.tflite.container import parse

        for npu in ("ethos-u55-128", "ethos-u85-256"):
            path = run_vela(MODELS / "tiny_cnn_int8.tflite", folder / npu, ["--accelerator-config", npu]).path
            whole = path.read_bytes()
            content = parse(whole, npu).subgraphs[0].tensors[tensor].content
            yield Sample(
                path, use_model, span=slice(whole.index(content), whole.index(content) + len(content))
            )

    return samples


def _executorch(folder: Path) -> Iterator[Sample]:
    """Most of an exported file is weights, so small made-up files give the tables their share of damage."""
    from tests.formats.executorch.programs import small_programs

    def use_bundle(path: Path) -> None:
        npu_sim.check_model(npu_sim.load(path), samples=1)

    for name, content in small_programs().items():
        (folder / name).write_bytes(content)
    for path in [*sorted(folder.iterdir()), *_found("*.pte", "*.bpte")]:
        yield Sample(path, use_bundle if path.suffix == ".bpte" else use_model)


def _c_arrays(folder: Path) -> Iterator[Sample]:
    from tests.formats.c_generators import STYLES
    from tests.formats.tflite.cases import drawn

    for name, style in STYLES.items():
        (folder / f"{name}.cc").write_bytes(style(drawn("FULLY_CONNECTED", "int8", 1).to_bytes()))
        yield Sample(folder / f"{name}.cc", use_model)


def _raw_vela(folder: Path) -> Iterator[Sample]:
    """A changed byte fails the archive's checksum, so most trials damage a member and repack it."""
    from tests.formats.vela_raw import compiled_raw, with_damaged_member

    for npu in ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256"):
        path = compiled_raw(MODELS / "tiny_cnn_int8.tflite", folder / npu, "--accelerator-config", npu)
        yield Sample(path, use_model, damage=with_damaged_member)
    yield Sample(path, use_model)


def _special_tflite(folder: Path) -> Iterator[Sample]:
    from tests.formats.tflite.special_cases import BUILDERS

    for build in BUILDERS:
        for seed in range(4):
            path = folder / f"{build.__name__}_{seed}.tflite"
            path.write_bytes(build(seed).to_bytes())
            yield Sample(path, use_model)


def _tensor_files(folder: Path) -> Iterator[Sample]:
    graph = npu_sim.load(MODELS / "fully_connected.tosa").graph
    (values,) = random_inputs(graph, np.random.default_rng(0)).values()
    listed, names = ", ".join(map(str, values.ravel())), [f"{number}.bin" for number in range(2)]
    np.save(folder / "x.npy", values)
    np.save(folder / "columns.npy", np.asfortranarray([values, values]))
    np.savez(folder / "x.npz", x=values)
    np.savez_compressed(folder / "packed.npz", x=[values, values], labels=[1, 2])
    texts = {
        "x.csv": f"# two samples\n{listed}\n{listed}\n",
        "x.h": f"#include <stdint.h>\n/* input */\nconst int8_t x[{values.size}] = {{{listed}}};\n",
        "xxd.c": f"unsigned char x[] = {{0x{values.tobytes().hex(',').replace(',', ', 0x')}}};\n",
        "x.json": json.dumps({"type": "int8", "data": values.tolist()}),
        "labels.csv": "".join(f"{name},12,3\n" for name in names),
        "labels.txt": "1\n2\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    values.tofile(folder / "x.bin")
    np.save(folder / "labels.npy", np.eye(2, 3))
    pair = Dataset(2, seeded_dataset(graph, 2).samples, True, tuple(map(Path, names)))

    def read_inputs(path: Path) -> None:
        with contextlib.suppress(npu_sim.Error):
            list(npu_sim.open_dataset(graph, [path], many=True, quantize=True))
        list(npu_sim.open_dataset(graph, [path], many=True))

    for path in sorted(folder.iterdir()):
        yield Sample(path, partial(read_labels, dataset=pair) if path.stem == "labels" else read_inputs)


def _targets(folder: Path) -> Iterator[Sample]:
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
    copy_folder(ROOT / "targets", folder / "targets")
    for name, part in {
        "reference": "reference",
        "systolic-32x32": "systolic-32x32",
        "renesas-ra8p1": "renesas-ra8p1",
        "ethos-u55-128": "families/ethos-u55",
        "ethos-u85-256": "families/ethos-u85",
    }.items():
        use = partial(lambda name, copy: emulate(model, copy / f"{name}.toml"), name)
        yield Sample(folder / "targets", use, f"targets/{part}.toml")


def _logs(folder: Path) -> Iterator[Sample]:
    from npu_sim.check.board.importer import import_log
    from npu_sim.report.comparison import on_terminal
    from tests.check.board.logs.samples import dequantised, executorch_log, kit_log, one_run

    model = npu_sim.load(MODELS / "fully_connected.tosa")
    inputs, outputs = one_run(model)
    real = dequantised(model.inputs, inputs), dequantised(model.outputs, outputs)
    for name, log in {"kit": kit_log(model, inputs, outputs), "executorch": executorch_log(*real)}.items():
        (folder / f"{name}.log").write_text(log)
        yield Sample(folder / f"{name}.log", lambda path: on_terminal(import_log(path, model)))


def _serial_replies(folder: Path) -> Iterator[Sample]:
    from tools.fuzz import replay

    model = npu_sim.load(MODELS / "fully_connected.tosa")
    for path in replay.record(model, folder):
        yield Sample(path, partial(replay.check, model))


SUBJECTS: dict[str, Callable[[Path], Iterator[Sample]]] = {
    "tosa": _models("*.tosa"),
    "tosa-json": _models("test.json"),
    "tosa-interface": _side_files,
    "tosa-operators": operators.tosa,
    "tflite": _models("*.tflite"),
    "tflite-operators": operators.tflite,
    "tflite-special": _special_tflite,
    "c-arrays": _c_arrays,
    "vela-raw": _raw_vela,
    "onnx": _models("*.onnx"),
    "onnx-operators": operators.onnx,
    "mil-text": _bundles("model.mil"),
    "mil-package": _bundles("*.mlmodel", "Manifest.json"),
    "blobs": _bundles("weight.bin"),
    "executorch": _executorch,
    "command-streams": _compiled(0),
    "weight-streams": _compiled(1),
    "tensor-files": _tensor_files,
    "targets": _targets,
    "logs": _logs,
    "serial-replies": _serial_replies,
}
"""Each gives its samples, and may make them in the folder that it is given."""


def samples_of(subject: str, folder: Path, largest_bytes: int) -> list[Sample]:
    folder.mkdir(parents=True, exist_ok=True)
    return [sample for sample in SUBJECTS[subject](folder) if sample.file.stat().st_size <= largest_bytes]
