import re
from typing import get_args

import pytest

import npu_sim
from npu_sim.ethosu.configuration import CONFIGURATIONS
from npu_sim.target.applicability import unread_by_vela
from npu_sim.target.array import EthosU
from npu_sim.target.loader import builtin_names
from npu_sim.target.writer import save_target, setting_lines

IDLE = [
    ("systolic-32x32", "npu.array.cores", "8"),
    ("systolic-32x32", "npu.array.cores", "2"),
    ("systolic-32x32", "npu.array.micro_blocks", "[[4, 4, 4]]"),
    ("systolic-32x32", "npu.array.pads_taps", "true"),
    ("systolic-32x32", "npu.array.weights_per_cycle", "16"),
    ("reference", "npu.array.rows", "16"),
    ("ethos-u55-128", "npu.array.columns", "16"),
    ("ethos-u55-128", "npu.array.fast_weights_per_cycle", "32"),
    ("reference", "npu.bus.fast_weight_buffer_bytes", "1024"),
    ("ethos-u85-256", "npu.bus.slice_fetch_cycles", "10"),
    ("reference", "npu.bus.turnaround_cycles", "10"),
]


@pytest.mark.parametrize(("base", "name", "value"), IDLE)
def test_a_field_that_does_not_apply_is_refused_however_it_is_set(base, name, value, tmp_path):
    extending, full = tmp_path / "extending.toml", tmp_path / "full.toml"
    extending.write_text(f'extends = "{base}"\n{name} = {value}\n')
    lines = [line for line in setting_lines(npu_sim.load_target(base)) if not line.startswith(f"{name} =")]
    full.write_text("\n".join([*lines, f"{name} = {value}"]))
    for arguments in [(base, {name: value}), (extending,), (full,)]:
        with pytest.raises(npu_sim.TargetError, match=rf": {re.escape(name)} is [^;]*no effect[^;]*$"):
            npu_sim.load_target(*arguments)


def written_in_full(target, folder):
    save_target(target, folder / "saved.toml")
    (folder / "listed.toml").write_text("\n".join(setting_lines(target)))
    return [npu_sim.load_target(folder / name) for name in ("saved.toml", "listed.toml")]


@pytest.mark.parametrize("name", builtin_names())
def test_a_target_that_was_written_in_full_loads(name, tmp_path):
    target = npu_sim.load_target(name)
    assert [each.npu for each in written_in_full(target, tmp_path)] == [target.npu] * 2


def test_inherited_values_may_stay_when_the_dataflow_changes(tmp_path):
    array = {"dataflow": "output-stationary", "rows": 16, "columns": 32}
    target = npu_sim.load_target("ethos-u65-512", {"npu": {"array": array}})
    assert target.npu.array.cores == 2
    assert [each.npu for each in written_in_full(target, tmp_path)] == [target.npu] * 2
    assert npu_sim.load_target(target, {"npu.array.cores": 1}).npu.array.cores == 1


def test_the_compiler_and_the_configuration_are_known_ones():
    assert set(get_args(EthosU)) == set(CONFIGURATIONS)
    with pytest.raises(npu_sim.TargetError, match=r"npu\.configuration is 'ethos-u55-100'"):
        npu_sim.load_target("ethos-u55-128", {"npu.configuration": "ethos-u55-100"})
    with pytest.raises(npu_sim.TargetError, match="reference: compiler is 'vela', which needs an Ethos-U"):
        npu_sim.load_target("reference", {"compiler": "vela"})


def test_the_fields_that_vela_would_not_read_are_found():
    stock = npu_sim.load_target("ethos-u55-128")
    changes = {"support.max_stride": 1, "npu.clock_mhz": 100, "memory.external": "none"}
    assert unread_by_vela(npu_sim.load_target(stock, changes), stock) == ["support.max_stride"]
