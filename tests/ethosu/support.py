"""Compiles with Vela, and compares what we make of the result with a runtime on the source."""

import json
import os
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import pytest

import npu_sim
from npu_sim.check.compiled import like_source, vela_departures
from npu_sim.check.oracles.tflite import LiteRT, TfliteMicro
from npu_sim.compiler.vela import run_vela
from npu_sim.ethosu.segment import segments_of
from npu_sim.formats.tosa.legalize import legalize
from npu_sim.formats.tosa.writer import to_binary
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context
from npu_sim.kernels import isa
from npu_sim.kernels.batch.runner import BatchRunner
from npu_sim.machine.executor import Machine
from tests.support import package

OLDER_VELA = "NPU_SIM_VELA_5_0_PYTHON"
# Importing Vela takes ten times as long as compiling a small model.
_MANY = """
import json, multiprocessing, sys
from ethosu.vela.vela import main
for arguments in json.loads(sys.argv[1]):
    job = multiprocessing.get_context("fork").Process(target=main, args=[arguments])
    job.start()
    job.join()
"""


def vela(source, folder, configuration="u55-128", *arguments, python=None):
    package("ethosu")
    return run_vela(
        source, folder, ["--accelerator-config", f"ethos-{configuration}", *arguments], python=python
    )


def vela_many(source, folder, jobs, python=None):
    """The compiled file for each job, which is a configuration and further arguments."""
    package("ethosu")
    folders = [folder / f"{job[0]}.{number}" for number, job in enumerate(jobs)]
    lines = [
        [str(source), "--output-dir", str(own), "--accelerator-config", f"ethos-{job[0]}", *job[1:]]
        for job, own in zip(jobs, folders, strict=True)
    ]
    subprocess.run([python or sys.executable, "-c", _MANY, json.dumps(lines)], check=True)
    return [own / f"{source.stem}_vela.tflite" for own in folders]


def compiled_from_tosa(models, folder, configuration):
    """Each model as Vela compiles it whole, with its own interface, or None where Vela refuses it."""
    package("ethosu")
    paths = [folder / f"model{number}.tosa" for number in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        path.write_bytes(to_binary(legalize(model.graph)[0]))
    options = ["--output-dir", str(folder), "--accelerator-config", f"ethos-{configuration}"]
    subprocess.run(
        [sys.executable, "-c", _MANY, json.dumps([[str(path), *options] for path in paths])], check=True
    )
    made = [folder / f"{path.stem}_vela.tflite" for path in paths]
    return [
        like_source(npu_sim.load(path), model) if path.exists() else None
        for model, path in zip(models, made, strict=True)
    ]


def older_vela():
    if OLDER_VELA not in os.environ:
        pytest.skip(f"needs {OLDER_VELA}: the Python of an environment with ethos-u-vela 5.0.0")
    return os.environ[OLDER_VELA]


def random_inputs(model, count=2):
    rng = np.random.default_rng(0)

    def draw(tensor):
        if tensor.dtype.kind == "f":
            return rng.normal(size=tensor.shape).astype(tensor.dtype)
        if tensor.dtype.kind == "b":
            return rng.random(tensor.shape) < 0.5
        limits = np.iinfo(tensor.dtype)
        return rng.integers(limits.min, limits.max, tensor.shape, tensor.dtype, endpoint=True)

    return [{tensor.name: draw(tensor) for tensor in model.inputs} for _ in range(count)]


def assert_batch_equals_run(emulator, samples):
    """`run_batch` must not use the emulated memories. It may spare a small job the kernels, so force them."""

    def restart():
        emulator.reset()
        if emulator._lifted.leftovers:  # These last as long as the memories do.
            for name in ("machine", "_states"):
                vars(emulator).pop(name, None)

    if emulator._needs_source_check:  # The first run looks for a miscompiled layer, through the memories.
        with warnings.catch_warnings(action="ignore", category=npu_sim.MiscompilationWarning):
            emulator.run(samples[0])
    restart()
    each = [emulator.run(sample) for sample in samples]
    restart()
    batch = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    datapath, lifted = emulator.target.datapath, emulator._lifted
    assert lifted.obstacle is None
    # A segment inside a branch or a loop of the graph is not lifted.
    is_whole = not segments_of(lifted.graph)
    assert is_whole or any(node.bodies for node in lifted.graph.nodes)
    with mock.patch.object(Machine, "run", autospec=True, side_effect=Machine.run) as through_memories:
        results = [emulator.run_batch(batch)]
        runner = BatchRunner(lifted.graph, datapath, instruction_set=isa.choose().name)
        outputs = runner.run(bind_inputs(emulator.graph, batch, batched=True), Context(datapath))
        results.append(emulator.model.named_outputs(outputs))
    assert not (is_whole and through_memories.called)
    for result in results:
        for name, values in result.items():
            np.testing.assert_array_equal(values, np.stack([outputs[name] for outputs in each]), strict=True)


class Golden:
    """A source model, samples, and a runtime's outputs for them in order."""

    def __init__(self, path, litert=False, count=2):
        package("tflite_micro")
        self.path, self.model = path, npu_sim.load(path, arithmetic="litert-reference" if litert else None)
        self.samples = random_inputs(self.model, count)
        with LiteRT(self.model, "reference") if litert else TfliteMicro(self.model) as oracle:
            self.expected = [oracle.run(sample) for sample in self.samples]

    def mismatches(self, compiled):
        model, state, count = like_source(compiled, self.model), {}, 0
        for sample, expected in zip(self.samples, self.expected, strict=True):
            for name, value in npu_sim.evaluate(model, sample, state=state).items():
                assert value.dtype == expected[name].dtype
                count += np.count_nonzero(value != expected[name])
        return count

    def assert_batch_equals_run(self, compiled):
        """With room for any model."""
        configuration = segments_of(compiled.graph)[0].configuration
        target = npu_sim.load_target(configuration, {"memory.sram.size_bytes": 1 << 28})
        assert_batch_equals_run(npu_sim.Emulator(like_source(compiled, self.model), target), self.samples)

    def departures(self, compiled):
        return vela_departures(compiled, self.model, self.samples, self.expected)
