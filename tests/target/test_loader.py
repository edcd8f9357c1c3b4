import re

import pytest

import npu_sim
from npu_sim.target.loader import BUILTIN_FOLDER, builtin_names
from npu_sim.target.messages import field_names
from npu_sim.target.validation import describe_validation
from npu_sim.target.writer import save_target
from tests.support import ROOT

ETHOS_U = [
    f"ethos-{family}-{macs}"
    for family, sizes in {
        "u55": (32, 64, 128, 256),
        "u65": (256, 512),
        "u85": (128, 256, 512, 1024, 2048),
    }.items()
    for macs in sizes
]
NVDLA = ["nvdla-small", "nvdla-small-256", "nvdla-full"]
OTHERS = [
    "reference",
    "reference-fp16",
    "systolic-32x32",
    "multicore-example",
    "alif-ensemble-hp",
    "himax-wiseeye2",
    "infineon-psoc-edge",
]
MEASURED_CHIPS = ["alif-ensemble-he", "nuvoton-m55m1", "nxp-imx93", "renesas-ra8p1"]


def test_the_built_in_targets():
    assert set(builtin_names()) == {*ETHOS_U, *OTHERS, *NVDLA, *MEASURED_CHIPS}
    assert [npu_sim.load_target(name).name for name in builtin_names()] == builtin_names()
    for name in ETHOS_U:
        npu = npu_sim.load_target(name).npu
        assert (npu.configuration, npu.macs_per_cycle) == (name, int(name.rpartition("-")[2]))


@pytest.mark.parametrize("path", sorted(BUILTIN_FOLDER.rglob("*.toml")), ids=lambda path: path.stem)
def test_each_constant_says_where_it_comes_from(path):
    for line in path.read_text().partition("[validation]")[0].splitlines():
        if re.match(r"(?!version|extends|description|configuration|validation)\w+ = ", line):
            assert re.search(r"# (documented|fitted|assumed)", line), line


def test_every_field_is_in_the_manual():
    manual = (ROOT / "docs" / "targets.md").read_text()
    assert [
        name for name in field_names() if not re.search(rf"[`.\[]{name.rpartition('.')[2]}[`\]]", manual)
    ] == []


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("memory.sram.size_bytes", "65536", 65536),
        ("memory.sram.size_bytes", " 64 KiB", 65536),
        ("memory.sram.size_bytes", "256KB", 256 * 1024),
        ("memory.sram.size_bytes", "2 MB", 2 << 20),
        ("memory.sram.size_bytes", "4096 B", 4096),
        ("memory.sram.size_bytes", "0.5M", 1 << 19),
        ("memory.sram.size_bytes", "0x1000", 4096),
        ("memory.external.bytes_per_cycle", "2.5", 2.5),
        ("memory.external.writable", "false", False),
        ("memory.external", "none", None),
        ("datapath.overflow", "saturate", "saturate"),
        ("support.types", '["int8"]', ["int8"]),
        ("name", "123", "123"),
    ],
)
def test_overrides_may_be_typed(key, typed, value):
    assert npu_sim.load_target("reference", {key: typed}) == npu_sim.load_target("reference", {key: value})
    assert npu_sim.load_target("reference", {key: typed}) != npu_sim.load_target("reference")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"memory.sram.size_byte": 1},
            "no field 'memory.sram.size_byte'; did you mean 'memory.sram.size_bytes'",
        ),
        ({"memory.srm.size_bytes": 1}, "did you mean 'memory.sram.size_bytes'"),
        ({"sram.size_bytes": 1}, "did you mean 'memory.sram.size_bytes'"),
        ({"datapath.roundng": "single"}, "did you mean 'datapath.rounding'"),
        ({"memory.sram.size_bytes": 0}, "memory.sram.size_bytes is 0: .* greater than or equal to 1"),
        ({"memory.sram.size_bytes": True}, "size_bytes is True: input should be a number"),
        ({"memory.sram.bytes_per_cycle": "nan"}, "bytes_per_cycle is nan"),
        ({"npu.clock_mhz": "fast"}, "npu.clock_mhz is 'fast'"),
        ({"npu.clock_mhz.x": 1}, "npu.clock_mhz"),
        ({"npu.macs_per_cycle": 100}, r"macs_per_cycle \(100\) must be a multiple of the 32"),
        ({"npu.array.dataflow": "weight-stationary"}, "rows x array.columns is 1"),
        ({"datapath.accumulator_bits": 1}, "datapath.accumulator_bits must be from 2 to 64, not 1"),
        ({"support.operators": ["CONV"]}, "no operator named CONV"),
        ({"memory": "none"}, "memory is None"),
        ({"version": 2}, "version is 2"),
        (["a"], "overrides must map"),
    ],
)
def test_a_wrong_field_is_named(overrides, message):
    with pytest.raises(npu_sim.TargetError, match=message):
        npu_sim.load_target("reference", overrides)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[memory", "not valid TOML"),
        (b'extends = "mine.toml"', "extends itself"),
        (b'extends = "referense"', "did you mean 'reference'"),
        (b"extends = 3", "extends must be"),
        (b'extend = "reference"', "did you mean 'extends'"),
        (b"", "npu is missing"),
        ('extends = "reference"'.encode("utf-16"), "not UTF-8"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named(tmp_path, content, message):
    (tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(npu_sim.TargetError, match=message):
        npu_sim.load_target(tmp_path / "mine.toml")


@pytest.mark.parametrize(
    "name", ["ethos-u55-129", "absent.toml", "", "x" * 5000, "a\0.toml", None], ids=range(6)
)
def test_an_unknown_target_is_refused(name):
    with pytest.raises(npu_sim.TargetError):
        npu_sim.load_target(name)


def test_a_file_extends_another_beside_it(tmp_path):
    (tmp_path / "board.toml").write_text('extends = "ethos-u55-64"\n[npu]\nclock_mhz = 160\n')
    (tmp_path / "small.toml").write_bytes(
        b'\xef\xbb\xbfextends = "board.toml"\r\nmemory.sram.size_bytes = 4096\r\n'
    )
    target = npu_sim.load_target(tmp_path / "small.toml")
    assert (target.name, target.npu.clock_mhz, target.npu.macs_per_cycle) == ("small", 160, 64)
    assert (target.memory.sram.size_bytes, target.memory.sram.beat_bytes) == (4096, 8)


@pytest.mark.parametrize("name", builtin_names())
@pytest.mark.parametrize("extends", [False, True])
def test_a_saved_target_loads_as_it_was(tmp_path, name, extends):
    target = npu_sim.load_target(
        name, {"description": 'a "b"\n\\ \x7f é 😀', "memory.sram.pending_reads": None}
    )
    save_target(target, tmp_path / f"{name}.toml", name if extends else "")
    assert npu_sim.load_target(tmp_path / f"{name}.toml") == target


def test_each_target_says_how_far_it_was_validated():
    for name in ETHOS_U:
        assert re.match(
            r"validated against Arm's FVP.* on 5 networks.*%", describe_validation(npu_sim.load_target(name))
        )
    for name in MEASURED_CHIPS:
        assert describe_validation(npu_sim.load_target(name)).startswith("validated against silicon")
    for name in OTHERS:
        assert describe_validation(npu_sim.load_target(name)) == "not validated against measurements"


@pytest.mark.parametrize(
    ("key", "holds"),
    [
        ("memory.sram.size_bytes", True),
        ("npu.clock_mhz", True),
        ("datapath.accumulator_bits", True),
        ("memory.external.bytes_per_cycle", False),
        ("npu.control.operation_cycles", False),
    ],
)
def test_changing_a_timing_field_ends_the_validation(key, holds):
    assert (
        describe_validation(npu_sim.load_target("ethos-u55-128", {key: 33})).startswith("validated") == holds
    )


def test_a_size_in_a_file_may_have_a_unit(tmp_path):
    text = 'extends = "reference"\nnpu.buffers.input_bytes = "16kB"\n[memory.sram]\nsize_bytes = "512KiB"\n'
    (tmp_path / "mine.toml").write_text(text)
    target = npu_sim.load_target(tmp_path / "mine.toml")
    assert (target.memory.sram.size_bytes, target.npu.buffers.input_bytes) == (524288, 16384)


def test_a_comparison_holds_only_for_its_own_driver_overhead(tmp_path):
    (tmp_path / "same.toml").write_text('extends = "renesas-ra8p1"')
    (tmp_path / "slow.toml").write_text('extends = "renesas-ra8p1"\nhost.driver_overhead_us = 5000')
    assert describe_validation(npu_sim.load_target(tmp_path / "same.toml")).startswith("validated")
    for slow in (
        npu_sim.load_target(tmp_path / "slow.toml"),
        npu_sim.load_target("renesas-ra8p1", {"host.driver_overhead_us": "5000"}),
    ):
        assert describe_validation(slow).startswith("not validated")
