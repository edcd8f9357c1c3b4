"""What Vela makes of TOSA operators, against the source graph."""

import numpy as np
import pytest

import npu_sim
from npu_sim.ir import DType, GraphBuilder, ops
from tests.ethosu.support import assert_batch_equals_run, compiled_from_tosa
from tests.ethosu.tosa_operators import OPERATORS
from tests.graphs import assert_same


def case(operator, *operands):
    builder, tensors, sample = GraphBuilder(), [], {}
    for position, (values, dtype) in enumerate(operands):
        if position and isinstance(operator, ops.Weighted):
            tensors.append(builder.constant(values, dtype))
        else:
            tensors.append(builder.input(f"x{position}", values.shape, dtype))
            sample[f"x{position}"] = values.astype(dtype.numpy)
    return npu_sim.Model(builder.finish([builder.add(operator, *tensors, name="y")])), sample


def is_miscompiled(node, configuration):
    """Vela 5.2.0 writes other arithmetic for these than TOSA defines."""
    operator, dtype, is_u85 = node.operator, node.inputs[0].dtype, configuration.startswith("u85")
    if isinstance(operator, ops.Mul):
        return dtype is DType.INT32 and not 0 < operator.shift < 32
    if isinstance(operator, ops.Cast):
        return not is_u85 and operator.dtype.bits < dtype.bits
    return not is_u85 and operator == ops.ArithmeticRightShift(round=False)


def assert_equal_to_sources(cases, folder, configuration):
    """Returns how many of them Vela accepted."""
    compiled = compiled_from_tosa([source for source, _ in cases], folder, configuration)
    for model, (source, sample) in zip(compiled, cases, strict=True):
        if model:
            emulator = npu_sim.Emulator(model)
            assert_same(emulator.run(sample), npu_sim.evaluate(source, sample))
            assert_batch_equals_run(emulator, [sample])
    return sum(map(bool, compiled))


@pytest.mark.parametrize(
    ("configuration", "seeds"),
    [
        ("u85-256", range(1)),
        pytest.param("u85-1024", range(1, 13), marks=pytest.mark.long),
        pytest.param("u65-256", range(12), marks=pytest.mark.long),
    ],
)
def test_random_operators(tmp_path, configuration, seeds):
    cases = [case(*make(np.random.default_rng(seed))) for make in OPERATORS for seed in seeds]
    cases = [each for each in cases if not is_miscompiled(each[0].graph.nodes[0], configuration)]
    accepted = assert_equal_to_sources(cases, tmp_path, configuration)
    assert accepted == len(cases) if configuration.startswith("u85") else accepted > len(cases) // 4


def test_part_of_a_kernel_that_sees_only_padding_and_a_rescale_of_int48(tmp_path):
    rng = np.random.default_rng(0)
    padded = case(
        ops.DepthwiseConv2d(weight_zp=102, pad=(6, 2, 3, 6), stride=(2, 3), dilation=(3, 3)),
        (rng.integers(-999, 999, (2, 1, 4, 3)), DType.INT16),
        (rng.integers(-127, 127, (3, 3, 3, 2)), DType.INT8),
        (rng.integers(-999, 999, 6), DType.INT48),
    )
    rescale = ops.Rescale(dtype=DType.INT16, multiplier=(30613,), shift=(44,), scale32=False)
    wide = case(rescale, (rng.integers(-(1 << 44), 1 << 44, (9, 5)), DType.INT48))
    assert assert_equal_to_sources([padded, wide], tmp_path, "u85-128") == 2
