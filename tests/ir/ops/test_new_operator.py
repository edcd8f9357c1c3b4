"""A windowed operator that the package has never seen works throughout, from its one class."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import npu_sim
from npu_sim.ir import DType, GraphBuilder, TensorType, WorkClass, access, ops
from npu_sim.ir.ops.rules import Typed
from npu_sim.ir.ops.windows import Window
from npu_sim.machine.program import Compute
from npu_sim.machine.work import WorkKind
from tests.graphs import target_with


@dataclass(frozen=True)
class DilatedMinPool(Typed):
    name = "DILATED_MIN_POOL"
    work = WorkClass.MAX_POOL
    tosa_types = ()
    extra_types = (DType.INT8,)

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad: tuple[int, ...]

    @property
    def window(self):
        return Window(self.kernel, self.stride, self.dilation, self.pad)

    def infer(self, inputs):
        batch, *extents, channels = inputs[0].shape
        return TensorType((batch, *self.window.output_extents(extents), channels), inputs[0].dtype)

    def access_pattern(self, inputs):
        return [self.window.axes(inputs[0], access.identical(inputs[0][3], 3))]

    def for_tile(self, box, source, axes):
        return replace(self, pad=access.tile_padding(box, source, axes))

    def compute(self, context, inputs, result):
        least = np.full(result.shape, 127, np.int8)
        for tap in self.window.taps(inputs[0].shape[1:3]):
            least[tap.result] = np.minimum(least[tap.result], inputs[0][tap.source])
        return least


POOL = DilatedMinPool(kernel=(3, 2), stride=(2, 1), dilation=(2, 3), pad=(2, 1, 1, 2))
SHAPE = (1, 40, 24, 16)
SAMPLES = np.random.default_rng(0).integers(-128, 128, (3, *SHAPE), np.int8)


def model_of(operator):
    builder = GraphBuilder()
    return npu_sim.Model(
        builder.finish([builder.add(operator, builder.input("x", SHAPE, DType.INT8), name="y")])
    )


def expected(x):
    padded = np.pad(x, ((0, 0), (2, 1), (1, 2), (0, 0)), constant_values=127)
    return sliding_window_view(padded, (5, 4), (1, 2))[:, ::2, :, :, ::2, ::3].min((4, 5))


def emulator_of(operator, sram_bytes=1 << 20, **overrides):
    return npu_sim.Emulator(model_of(operator), target_with(sram_bytes, **overrides), compiler="npu-sim")


def commands_of(emulator):
    return [each for each in emulator.program.all_commands() if isinstance(each, Compute)]


def test_it_runs():
    np.testing.assert_array_equal(
        npu_sim.evaluate(model_of(POOL), {"x": SAMPLES[0]})["y"], expected(SAMPLES[0])
    )


@pytest.mark.parametrize("sram_bytes", [1024, 3000, 8192])
def test_it_is_tiled_in_a_small_sram_and_keeps_its_bits(sram_bytes):
    emulator = emulator_of(POOL, sram_bytes)
    assert len({command.operator.pad for command in commands_of(emulator)}) > 1
    assert emulator.estimate().sram_bytes <= sram_bytes
    np.testing.assert_array_equal(emulator.run({"x": SAMPLES[0]})["y"], expected(SAMPLES[0]))


def test_a_batch_is_computed_in_one_call(monkeypatch):
    emulator, batch_sizes, compute = emulator_of(POOL), [], DilatedMinPool.compute

    def counted(self, context, inputs, result):
        batch_sizes.append(len(inputs[0]))
        return compute(self, context, inputs, result)

    monkeypatch.setattr(DilatedMinPool, "compute", counted)
    np.testing.assert_array_equal(emulator.run_batch({"x": SAMPLES})["y"], list(map(expected, SAMPLES)))
    assert len(SAMPLES) in batch_sizes


def test_it_is_timed_as_a_window():
    for work in (command.work for command in commands_of(emulator_of(POOL))):
        assert (work.kind, work.kernel, work.stride, work.dilation) == (WorkKind.POOL, (3, 2), (2, 1), (2, 3))
    window = {"kernel": (3, 3), "stride": (1, 1), "pad": (1, 1, 1, 1)}
    undilated, twin = DilatedMinPool(**window, dilation=(1, 1)), ops.MaxPool2d(**window)
    larger = replace(undilated, kernel=(7, 7), pad=(3, 3, 3, 3))
    cycles = [emulator_of(each).estimate().npu_cycles for each in (undilated, twin, larger)]
    assert cycles[0] == cycles[1] < cycles[2]


def test_the_limits_of_a_window_apply_to_it():
    (layer,) = emulator_of(POOL, **{"support.max_stride": 1}).estimate().layers
    assert layer.runs_on != "npu"
    assert "stride 2 exceeds" in layer.reason


@pytest.mark.parametrize("stimulus", ["random", "saturation"])
def test_it_gets_vectors(tmp_path, stimulus):
    npu_sim.write_vectors(model_of(POOL), tmp_path / "v", per="layer", stimulus=stimulus, formats=["npy"])
    (x,), (y,) = (map(np.load, tmp_path.rglob(name)) for name in ("input0.npy", "output.npy"))
    np.testing.assert_array_equal(y, expected(x))
