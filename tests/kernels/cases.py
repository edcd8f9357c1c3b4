"""Seeded random graphs that lean towards extremes, and their comparison with the plain operators."""

import numpy as np
import pytest

from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.multiplier import to_multiplier
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Context, DType, GraphBuilder, ops
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.kernels import isa
from npu_sim.kernels.batch.runner import BatchRunner
from npu_sim.kernels.routine import Routine

every_instruction_set = pytest.mark.parametrize("instruction_set", [each.name for each in isa.supported()])
FASTEST = isa.choose().name


class Case:
    def __init__(self, seed):
        self.seed, self.random, self.builder = seed, np.random.default_rng(seed), GraphBuilder()
        self.add = self.builder.add

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return self.pick(low, high, *self.random.integers(low, high + 1, 3).tolist())

    def values(self, shape, dtype):
        """Uniform, small, or only the ends of the range."""
        if dtype.is_float:
            return (self.random.normal(size=shape) * self.pick(0.1, 3, 300)).astype(dtype.numpy)
        low, high = dtype.range
        uniform = self.random.integers(low, high, shape, endpoint=True)
        small = self.random.integers(max(low, -3), min(high, 3), shape, endpoint=True)
        ends = self.random.choice([low, high], shape)
        chosen = self.pick(uniform, uniform, small, ends, np.full(shape, self.pick(low, high)))
        return np.asarray(chosen).astype(dtype.numpy)

    def input(self, shape, dtype):
        return self.builder.input("x", shape, dtype)

    def constant(self, shape, dtype):
        return self.builder.constant(self.values(shape, dtype), dtype)

    def zero_point(self, dtype):
        return self.number(*dtype.range) if dtype.bits == 8 else 0

    def rescale(self, tensor, dtype, scale, roundings=tuple(Rounding), per_channel=False, input_zp=0):
        """Half of the scales are powers of two, where ties tell the rounding rules apart."""
        count, scale32 = (
            tensor.shape[-1] if per_channel else 1,
            scale > 2**12 or self.pick(True, True, True, False),
        )
        exponents = np.log2(scale) + self.random.uniform(-2, 2, count)
        scales = np.exp2(self.pick(exponents, np.round(exponents)))
        scales[self.random.random(count) < 0.05] = self.pick(0, 2.0**-30, 2.0**-45)
        multiplier, shift = zip(*(to_multiplier(each, 32 if scale32 else 16) for each in scales), strict=True)
        rescale = ops.Rescale(
            dtype=dtype,
            multiplier=multiplier,
            shift=shift,
            input_zp=input_zp,
            output_zp=self.zero_point(dtype),
            rounding=self.pick(*roundings),
            scale32=scale32,
        )
        return self.add(rescale, tensor)

    def activation(self, tensor):
        if self.pick(True, False):
            tensor = self.add(ops.Clamp(*sorted(self.number(*tensor.dtype.range) for _ in "lh")), tensor)
        if tensor.dtype is DType.INT8 and self.pick(True, False, False):
            tensor = self.add(ops.Table(tuple(self.random.integers(-128, 128, 256).tolist())), tensor)
        return tensor

    def check(self, outputs, instruction_set=FASTEST, datapath=None, samples=None, threads=1):
        """Compare bits, hazards and errors. Says whether the kernels alone ran the graph."""
        outputs = outputs if isinstance(outputs, list) else [outputs]
        graph, count = self.builder.finish(outputs), samples or self.pick(1, 2, 5)
        inputs = [np.stack([self.values(t.shape, t.dtype) for _ in range(count)]) for t in graph.inputs]
        runner = BatchRunner(graph, datapath, threads, instruction_set)
        hazards = agree(runner, inputs, f"seed {self.seed}")
        return hazards is not None and all(partition.builder for partition in runner.partitions)


def agree(runner, inputs, label=""):
    """The hazards, or None if both ways stop at a broken rule."""
    plain, fast = Context(runner.datapath), Context(runner.datapath)
    try:
        expected = [run_graph(runner.graph, sample, plain) for sample in zip(*inputs, strict=True)]
    except UnpredictableError:
        with pytest.raises(UnpredictableError):
            runner.run(inputs, fast)
        return None
    for found, wanted in zip(runner.run(inputs, fast), zip(*expected, strict=True), strict=True):
        np.testing.assert_array_equal(found, np.stack(wanted), label, strict=True)
        assert found.tobytes() == np.stack(wanted).tobytes() or np.isnan(found).any(), "the sign of a zero"
    assert set(fast.hazards) == set(plain.hazards), label
    return fast.hazards


def check_layers(layer, instruction_set, seeds):
    on_kernels = 0
    for seed in seeds:
        case = Case(seed)
        on_kernels += case.check(layer(case), instruction_set)
    assert on_kernels >= 0.7 * len(seeds)


def completes(runner, inputs):
    """Whether one routine makes the whole result, and does not give up."""
    (partition,) = runner.partitions
    given = [inputs[runner.graph.inputs.index(tensor)] for tensor in partition.inputs]
    return Routine(partition.builder).run(given, len(inputs[0]), Context()) is not None
