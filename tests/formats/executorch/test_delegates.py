"""Each layout of a delegate's data, around streams that Vela compiles here."""

import struct
import subprocess
import sys

import numpy as np
import pytest

import npu_sim
from npu_sim.ethosu.segment import segments_of
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.machine.memory import Memory
from tests.formats.executorch.programs import PteWriter, vela_blocks
from tests.support import MODELS

NHWC, NCHW = (1, 4, 6, 8), (1, 8, 4, 6)
IMAGE = np.random.default_rng(0).integers(-128, 128, NCHW, dtype=np.int8)
REVERSAL = tuple(range(127, -129, -1))


def compiled(folder, table=REVERSAL, npu="ethos-u55-128", mode="Shared_Sram", pool=ops.MaxPool2d):
    """A table, then a pool over two columns, so that the layout matters."""
    builder = GraphBuilder()
    image = builder.input("x", NHWC, DType.INT8)
    looked_up = image if table is None else builder.add(ops.Table(tuple(map(int, table))), image)
    pooled = builder.add(pool(kernel=(1, 2), stride=(1, 1), pad=(0, 0, 0, 1)), looked_up)
    folder.mkdir(exist_ok=True)
    npu_sim.Model(builder.finish([pooled])).save(source := folder / "source.tosa")
    system = "Ethos_U55_High_End_Embedded" if "u55" in npu else "Ethos_U85_SYS_DRAM_Mid"
    flags = [f"--accelerator-config={npu}", "--config=Arm/vela.ini", f"--system-config={system}"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "ethosu.vela",
            source,
            *flags,
            f"--memory-mode={mode}",
            "--output-format=raw",
            f"--output-dir={folder}",
        ],
        check=True,
        capture_output=True,
    )
    with np.load(folder / "source_vela.npz") as raw:
        return source, {key: raw[key] for key in raw if "quantization" not in key}


def expected(image):
    looked_up = ~image
    return np.maximum(looked_up, np.concatenate([looked_up[..., 1:], looked_up[..., -1:]], axis=3))


@pytest.fixture(scope="module")
def pooling(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("pooling"))


def around(folder, backend, content, *, order=(0, 2, 3, 1), writer=None, shape=NCHW, **options):
    writer = writer or PteWriter()
    tensors = [writer.tensor(shape, "int8", order=order) for _ in range(2)]
    writer.delegate(backend, content, tensors, **options)
    return npu_sim.load(writer.save(folder, tensors[:1], tensors[1:]))


@pytest.mark.parametrize(
    ("backend", "layout", "order", "inline"),
    [
        ("EthosUBackend", {}, (0, 2, 3, 1), False),
        ("EthosUBackend", {"rank": 4}, None, False),
        ("EthosUBackend", {"rank": 4, "scratch": "scratch_data"}, None, True),
        ("ArmBackend", {"rank": 4, "scratch": "scratch_data"}, None, True),
    ],
)
def test_each_layout_of_the_blocks(tmp_path, pooling, backend, layout, order, inline):
    model = around(
        tmp_path, backend, vela_blocks(pooling[1], **layout), order=order, writer=PteWriter(inline)
    )
    np.testing.assert_array_equal(
        npu_sim.Emulator(model).run({"input_0": IMAGE})["output_0"], expected(IMAGE)
    )


def test_a_block_may_be_named_data(tmp_path, pooling):
    writer = PteWriter()
    content = vela_blocks(pooling[1], keyed=writer.named)
    model = around(tmp_path, "EthosUBackend", content, writer=writer)
    np.testing.assert_array_equal(npu_sim.evaluate(model, {"input_0": IMAGE})["output_0"], expected(IMAGE))
    with pytest.raises(npu_sim.UnsupportedError, match=r"kept in a \.ptd file"):
        around(tmp_path, "EthosUBackend", content)


@pytest.mark.parametrize("order", [None, (0, 2, 3, 1)])
def test_a_tosa_delegate_is_compiled_like_any_model(tmp_path, pooling, order):
    model = around(tmp_path, "TOSABackend", pooling[0].read_bytes(), order=order, specs={})
    emulator = npu_sim.Emulator(model, "reference")
    np.testing.assert_array_equal(emulator.run({"input_0": IMAGE})["output_0"], expected(IMAGE))


@pytest.mark.parametrize(
    ("mode", "constants", "arena"),
    [
        ("Sram_Only", Memory.SRAM, Memory.SRAM),
        ("Shared_Sram", Memory.EXTERNAL, Memory.SRAM),
        ("Dedicated_Sram_384KB", Memory.EXTERNAL, Memory.EXTERNAL),
    ],
)
def test_the_target_and_the_memory_mode_come_from_the_file(tmp_path, mode, constants, arena):
    _, raw = compiled(tmp_path, npu="ethos-u85-128", mode=mode)
    model = around(
        tmp_path, "EthosUBackend", vela_blocks(raw), specs={"compile_flags": f"--memory-mode={mode}"}
    )
    emulator = npu_sim.Emulator(model)
    (segment,) = segments_of(emulator.graph)
    assert emulator.target.name == "ethos-u85-128"
    assert (segment.compiled.constants_memory, segment.arena_memory) == (constants, arena)
    stated = int(raw["scratch_fast_size"]) if arena is Memory.EXTERNAL else 0
    assert segment.cache_bytes == stated
    estimate = emulator.estimate()
    in_sram = (arena is Memory.SRAM) * (
        2 * IMAGE.size + int(raw["scratch_size"]) + estimate.arena_parts["runtime"]
    )
    assert estimate.sram_bytes == in_sram + stated + (constants is Memory.SRAM) * raw["weight_data"].nbytes
    np.testing.assert_array_equal(emulator.run({"input_0": IMAGE})["output_0"], expected(IMAGE))


def test_only_the_default_target_grows_to_hold_the_program(tmp_path, pooling):
    writer = PteWriter()
    writer.planned = 3 << 20
    model = around(tmp_path, "EthosUBackend", vela_blocks(pooling[1]), writer=writer)
    assert npu_sim.Emulator(model).target.name == "ethos-u55-128-4MiB"
    with pytest.raises(npu_sim.DoesNotFitError):
        npu_sim.Emulator(model, "ethos-u55-128")


def test_a_source_finds_its_delegate_among_several_of_one_shape(tmp_path, pooling):
    other = compiled(tmp_path / "other", table=np.arange(-128, 128) // 2)
    writer = PteWriter()
    tensors = [writer.tensor(NHWC, "int8") for _ in range(3)]
    writer.delegate("EthosUBackend", vela_blocks(pooling[1]), tensors[:2])
    writer.delegate("EthosUBackend", vela_blocks(other[1]), tensors[1:])
    model = npu_sim.load(writer.save(tmp_path, tensors[:1], tensors[2:]))
    for number, (source, _) in enumerate([pooling, other]):
        result = npu_sim.check_model(model, source=npu_sim.load(source), samples=1)
        assert result.passed and f"delegate_{number}" in result.notes[0]
    with pytest.raises(npu_sim.InputError, match=r"no delegate is: delegate_0 is int8\[1, 4, 6, 8\]"):
        npu_sim.check_model(model, source=npu_sim.load(MODELS / "fully_connected.tosa"))


def test_a_tensor_that_the_delegate_does_not_take_is_refused(tmp_path, pooling):
    with pytest.raises(npu_sim.ModelError, match=r"the program has int8\[1, 8, 4, 5\], but the delegate"):
        around(tmp_path, "EthosUBackend", vela_blocks(pooling[1]), shape=(1, 8, 4, 5))


def test_a_u85_average_is_not_divided_again_by_the_reciprocal_of_vela_4(tmp_path):
    source, raw = compiled(tmp_path, None, "ethos-u85-128", pool=ops.AvgPool2d)
    head, _, tail = vela_blocks(raw).rpartition(struct.pack("<HHI", 0x4024, 0x2000, 1))
    assert head
    model = around(
        tmp_path, "EthosUBackend", head + struct.pack("<HHI", 0x4024, 0x201F, (1 << 30) + 1) + tail
    )
    assert npu_sim.check_model(model, source=npu_sim.load(source), samples=1).passed
