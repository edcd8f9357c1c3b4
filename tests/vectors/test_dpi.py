"""The generated C against the Python datapath, over random datapaths."""

import ctypes
import random
import re
import subprocess

import numpy as np
import pytest

import npu_sim
from npu_sim.fixedpoint.accumulator import signed_range
from npu_sim.fixedpoint.interpolation import LookupTable, Slope
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Context, DType, TensorType, ops
from npu_sim.ir.ops.staged import Conversion, operand_type
from tests.cli.running import cli
from tests.support import program

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-nostdinc"]
STAGE_ROUNDINGS = ["single", "truncate", "half-away", "half-even"]
COUNT = 60


class Library:
    """Calls each function by the header's prototype, and reads the header's constants."""

    def __init__(self, target, folder):
        header, source, _ = npu_sim.write_dpi(target, folder)
        flags = ["-std=c99", *STRICT, "-fsanitize=undefined", "-shared", "-fPIC"]
        subprocess.run([program("gcc"), *flags, "-o", folder / "npu.so", source], check=True)
        self._library, text = ctypes.CDLL(folder / "npu.so"), header.read_text()
        self._parameters = dict(re.findall(r"long long npu_(\w+)\((.*)\);", text))
        lists = (names.split(", ") for names in re.findall(r"enum { (.*) };", text))
        self._codes = {name: code for names in lists for code, name in enumerate(names)}

    def __call__(self, name, *arguments):
        function, passed = self._library[f"npu_{name}"], []
        function.restype = ctypes.c_longlong
        for declared, value in zip(self._parameters[name].split(", "), arguments, strict=True):
            kind = ctypes.c_longlong if "long long" in declared else ctypes.c_int
            if isinstance(value, str):
                value = self._codes[f"NPU_{value.upper().replace('-', '_')}"]
            passed.append((kind * len(value))(*value) if "[" in declared else kind(value))
        return function(*passed)


@pytest.fixture(autouse=True)
def no_undefined_behaviour(capfd):
    yield
    assert "runtime error" not in capfd.readouterr().err


def number(rng, bits):
    """Of any magnitude, and often an extreme or one with few bits set, which makes ties."""
    low, high = signed_range(rng.choice([bits, rng.randint(1, bits)]))
    sparse = rng.randint(-4, 3) << rng.randrange(max(bits - 2, 1)) if bits > 3 else 0
    return rng.choice([low, high, sparse, sparse, rng.randint(low, high), rng.randint(low, high)])


def numbers(rng, bits):
    return [number(rng, bits) for _ in range(COUNT)]


def computed(operator, values, dtype, *others, datapath=None):
    """An operator's results, once its own rules have accepted the settings."""
    inputs = [np.array(values, dtype.numpy), *(np.array(each, kind.numpy) for each, kind in others)]
    types = [
        TensorType(each.shape, kind)
        for each, kind in zip(inputs, [dtype, *(k for _, k in others)], strict=True)
    ]
    return operator.execute(Context(datapath), inputs, operator.output_types(types))[0].ravel().tolist()


def with_datapath(**fields):
    return npu_sim.load_target("reference", {f"datapath.{name}": value for name, value in fields.items()})


@pytest.mark.parametrize("seed", range(12))
def test_sums_rescales_and_tables(seed, tmp_path):
    rng = random.Random(seed)
    target = with_datapath(
        accumulator_bits=rng.randint(8, 64),
        overflow=["wrap", "saturate"][seed % 2],
        multiplier_bits=rng.choice([32, rng.randint(2, 31)]),
        rounding=rng.choice(list(Rounding)) if seed % 3 == 0 else "model",
        table_entries=rng.choice([3, 17, 129, 513]),
    )
    c, datapath = Library(target, tmp_path), target.datapath
    for dtype in (DType.INT32, DType.INT48):
        sums = numbers(rng, 54)
        held = Context(datapath).accumulated(np.array(sums), dtype).tolist()
        assert [c("finish_sum", c("accumulate", each - 5, 5), dtype.bits) for each in sums] == held
    for rule in list(Rounding) * 8:
        source, result = rng.choice([DType.INT16, DType.INT32, DType.INT48]), rng.choice(ops.rules.INTEGERS)
        wide = 22 * (rule is Rounding.FLOAT64_AWAY)
        multiplier = rng.choice([1 << 30, 3 << 29, rng.getrandbits(31), abs(number(rng, 31))]) << wide
        shift, zero_point = rng.choice([rng.randint(0, 63), rng.randint(29, 40)]) + wide, number(rng, 8)
        operator = ops.Rescale(
            dtype=result, multiplier=(multiplier,), shift=(shift,), output_zp=zero_point, rounding=rule
        )
        values = numbers(rng, source.bits)
        ours = [c("rescale", each, multiplier, shift, rule, zero_point, *result.range) for each in values]
        assert ours == computed(operator, values, source, datapath=datapath), operator
    for dtype, size in ((DType.INT8, 256), (DType.INT16, 513)):
        entries, values = [number(rng, dtype.bits) for _ in range(size)], numbers(rng, dtype.bits)
        ours = [c(f"table{dtype.bits}", each, entries) for each in values]
        assert ours == computed(ops.Table(tuple(entries)), values, dtype, datapath=datapath)


def random_stages(rng):
    def stage(name, kind, **fields):
        rounding = {"rounding": rng.choice(STAGE_ROUNDINGS)} if kind != "relu" else {}
        return {
            "name": name,
            "kind": kind,
            "bits": rng.choice([32, rng.randint(8, 48)]),
            **rounding,
            **fields,
        }

    def with_operand(most):
        return {"operand_bits": rng.randint(2, 32), "widened_operand_bits": rng.randint(2, most)} | {
            "operand_converter": True
        }

    return [
        stage("cut", "shift", **rng.choice([{}, {"rounding_window_bits": rng.randint(1, 16)}])),
        stage("alu", "alu", **with_operand(48)),
        stage("mul", "multiply", **with_operand(32), prelu_overflow=rng.choice(["wrap", "saturate"])),
        stage("relu", "relu"),
        stage(
            "lut",
            "table",
            entries=[rng.randint(2, 70), rng.randint(2, 260)],
            logarithmic=[True, True],
            operand_bits=rng.randint(4, 24),
            interpolation=rng.choice(["increment", "value"]),
        ),
        stage("out", "convert", operand_bits=rng.randint(2, 32), offset_bits=rng.randint(1, 48)),
        stage("pool", "pool", fraction_bits=rng.randint(1, 30)) | {"bits": 16},
    ]


def random_table(rng, count, bits):
    below, above = (Slope(number(rng, bits), rng.randint(-20, 40)) for _ in range(2))
    exponent = rng.choice([None, None, rng.randint(-count, 31)])
    entries = tuple(number(rng, bits) for _ in range(count))
    return LookupTable(entries, number(rng, 32), rng.randint(-8, 22), below, above, None, exponent)


def registers(table):
    indexing = table.first_exponent is not None, table.first_exponent or 0
    return [table.start, table.index_shift, table.last_input, *table.below, *table.above, *indexing]


@pytest.mark.parametrize("seed", range(12))
def test_stages(seed, tmp_path):
    rng = random.Random(seed)
    target = with_datapath(
        stages=random_stages(rng),
        accumulator_bits=rng.randint(8, 48),
        **({"overflow": "saturate", "saturates_each_addition": True} if seed % 2 else {}),
    )
    c, on = Library(target, tmp_path), {s.name: {"engine": "npu", "stage": s} for s in target.datapath.stages}

    def same(operator, name, *settings, dtype=DType.INT48, values=None):
        values = values or numbers(rng, dtype.bits)
        assert [c(name, each, *settings) for each in values] == computed(operator, values, dtype), operator

    for _ in range(8):
        addends, total = numbers(rng, target.datapath.accumulator_bits), 0
        for addend in addends:
            total = c("accumulate", total, addend)
        array = ops.ArraySum(engine="npu", accumulator=target.datapath.accumulator)
        assert [c("finish_sum", total, 48)] == computed(array, addends, DType.INT48)

        shift = rng.choice([rng.randint(0, 63), rng.randint(0, 12)])
        same(ops.StageShift(**on["cut"], shift=shift), "cut", shift)
        same(ops.StageShift(**on["alu"]), "alu_bypass")
        same(ops.StageRelu(**on["relu"]), "relu")
        for name, kind in (("alu", ops.StageAlu), ("mul", ops.StageMultiply)):
            stage = on[name]["stage"]
            for function in stage.offered_functions:
                operand = number(rng, stage.operand_bits)
                same(
                    kind(**on[name], function=function, operand=operand, shift=shift),
                    name,
                    function,
                    operand,
                    shift,
                )
            conversion = Conversion(number(rng, 32), number(rng, stage.operand_bits), rng.randint(0, 40))
            values, operands = numbers(rng, 32), numbers(rng, stage.operand_bits)
            operator = kind(**on[name], function=function, shift=shift, conversion=conversion)
            ours = [
                c(name, value, function, c(f"{name}_operand", operand, *conversion), shift)
                for value, operand in zip(values, operands, strict=True)
            ]
            assert ours == computed(
                operator, values, DType.INT32, (operands, operand_type(stage.operand_bits))
            )

        stage = on["out"]["stage"]
        dtype = rng.choice([each for each in ops.rules.INTEGERS if each.bits <= max(stage.bits, 8)])
        conversion = Conversion(number(rng, stage.offset_bits), number(rng, stage.operand_bits), shift)
        same(
            ops.StageConvert(**on["out"], dtype=dtype, **conversion._asdict()), "out", *conversion, dtype.bits
        )

        stage = on["lut"]["stage"]
        tables = tuple(random_table(rng, count, stage.operand_bits) for count in stage.entries)
        loaded = [each for table in tables for each in (table.entries, registers(table))]
        near = [rng.choice(tables).start + each for each in numbers(rng, rng.randint(4, 31))]
        near = np.clip(near, *DType.INT32.range).tolist()
        same(
            ops.StageTable(**on["lut"], tables=tables[:1]), "lut", *loaded[:2], dtype=DType.INT32, values=near
        )
        choices = {name: rng.randint(0, 1) for name in ("below_both", "above_both", "otherwise")}
        both = ops.StageTable(**on["lut"], tables=tables, **choices)
        same(both, "lut_both", *loaded, *choices.values(), dtype=DType.INT32, values=near)

        pool = ops.StagePool(**on["pool"], function="average", kernel=(3, 5), stride=(1, 1), pad=(0, 0, 0, 0))
        window = np.reshape(numbers(rng, 16), (1, 3, 5, -1))
        ours = [c("pool", each, *pool.factors, 16) for each in window.sum((0, 1, 2)).tolist()]
        assert ours == computed(pool, window, DType.INT16)


@pytest.mark.parametrize("name", ["reference", "multicore-example", "nvdla-small", "nvdla-full"])
def test_a_built_in_target_compiles_as_c_and_as_cpp_and_lints_as_systemverilog(name, tmp_path):
    assert cli("dpi", "--target", name, "--output-dir", tmp_path).code == 0
    for language in ("c", "c++"):
        command = [program("g++"), "-x", language, *STRICT, "-fsyntax-only", tmp_path / "npu_datapath.c"]
        assert subprocess.run(command).returncode == 0
    (tmp_path / "top.sv").write_text("module top; import npu_datapath_pkg::*; endmodule\n")
    lint = [program("verilator"), "--lint-only", "npu_datapath_pkg.sv", "top.sv"]
    assert subprocess.run(lint, cwd=tmp_path).returncode == 0


def test_names_from_the_target_cannot_break_out_of_the_source(tmp_path):
    stages = [{"name": "a */ b", "kind": "relu"}]
    target = npu_sim.load_target(with_datapath(stages=stages), {"name": "x */ #error"})
    assert Library(target, tmp_path)("a____b", -3) == 0
    with pytest.raises(npu_sim.TargetError, match="both give the function npu_accumulate"):
        npu_sim.write_dpi(with_datapath(stages=[{"name": "accumulate", "kind": "relu"}]), tmp_path)
