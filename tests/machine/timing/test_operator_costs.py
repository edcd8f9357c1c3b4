"""Our compiler charges each operator for the kind of work that it is."""

import inspect

import pytest

import npu_sim
from npu_sim.compiler.placement import has_operator
from npu_sim.ir import DType, GraphBuilder, Primitive, ops

SHAPE = (1, 32, 32, 16)
ELEMENTS = 32 * 32 * 16
TRANSCENDENTAL = [ops.Exp, ops.Log, ops.Sin, ops.Cos, ops.Tanh, ops.Erf, ops.Sigmoid]


def cycles(operator, dtype, target, **rates):
    builder = GraphBuilder()
    inputs = [builder.input(f"x{position}", SHAPE, dtype) for position in range(operator.arity)]
    model = npu_sim.Model(builder.finish([builder.add(operator, *inputs)]))
    target = npu_sim.load_target(target, {f"npu.output_cycles.{name}": rate for name, rate in rates.items()})
    return npu_sim.Emulator(model, target, compiler="npu-sim").estimate().npu_cycles


def at_rate(cycles_per_element):
    """The output stage bounds the layer, and filling and draining add a little."""
    return pytest.approx(cycles_per_element * ELEMENTS * 1.01, rel=0.01)


def test_an_integer_division_takes_the_divider_s_time():
    assert cycles(ops.IntDiv(), DType.INT32, "ethos-u85-256") == at_rate(33)
    assert cycles(ops.IntDiv(), DType.INT32, "ethos-u85-256", divide=50) == at_rate(50)


@pytest.mark.parametrize("kind", [ops.Divide, ops.Reciprocal, ops.Sqrt, ops.Rsqrt])
def test_float_divisions_and_roots_take_it_too(kind):
    assert cycles(kind(), DType.FP16, "reference-fp16", divide=9, transcendental=20) == at_rate(9)


@pytest.mark.parametrize("kind", TRANSCENDENTAL)
def test_a_transcendental_function_has_its_own_rate_or_else_the_divider_s(kind):
    assert cycles(kind(), DType.FP16, "reference-fp16") == at_rate(4)
    assert cycles(kind(), DType.FP16, "reference-fp16", transcendental=7) == at_rate(7)


def test_a_power_is_a_logarithm_and_an_exponential():
    assert cycles(ops.Pow(), DType.FP16, "reference-fp16", transcendental=7) == at_rate(14)


@pytest.mark.parametrize("kind", [ops.Abs, ops.Ceil, ops.Floor])
def test_simple_functions_pay_for_neither(kind):
    assert cycles(kind(), DType.FP16, "reference-fp16", divide=9, transcendental=9) < ELEMENTS


@pytest.mark.parametrize("operator", [ops.Transpose((0, 2, 1, 3)), ops.Reverse(2)])
def test_reordering_halves_the_output_stage_s_rate(operator):
    assert cycles(operator, DType.INT8, "reference", other=4) == at_rate(8)


def test_every_operator_of_an_npu_belongs_to_a_family_whose_work_is_described():
    described = (
        ops.Weighted,
        ops.MatMul,
        ops.Pool,
        ops.Resize,
        ops.Reduction,
        ops.ArgMax,
        ops.ArraySum,
        ops.Elementwise,
        ops.Movement,
    )
    operators = [kind for _, kind in inspect.getmembers(ops, inspect.isclass) if issubclass(kind, Primitive)]
    assert len(operators) > 60
    support = npu_sim.load_target("reference").support
    assert support.operators == "all"
    on_npu = [kind for kind in operators if hasattr(kind, "name") and has_operator(support, kind.name)]
    assert [kind for kind in on_npu if not issubclass(kind, described)] == []
