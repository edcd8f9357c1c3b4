import stat
import subprocess

import pytest

import npu_sim
from npu_sim.compiler.vela import cache, process
from npu_sim.files import CACHE_VARIABLE
from tests.ethosu.models import write_model


@pytest.fixture
def vela_runs(tmp_path, monkeypatch):
    """An empty cache, and the commands that were run since."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    commands, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **how: commands.append(command) or run(command, **how)
    )
    return commands


def cycles(path, **overrides):
    target = npu_sim.load_target("ethos-u55-128", overrides)
    return npu_sim.Emulator(npu_sim.load(path), target).estimate().npu_cycles


def test_vela_runs_again_only_for_another_model_setting_or_version(tmp_path, vela_runs, monkeypatch):
    path = write_model(tmp_path, "add")
    assert cycles(path) == cycles(path) == cycles(path, **{"host.clock_mhz": 100})
    assert len(vela_runs) == 1
    cycles(path, **{"memory.sram.size_bytes": 1 << 16})
    path.write_bytes(write_model(tmp_path, "chain").read_bytes())
    cycles(path)
    monkeypatch.setattr(process, "vela_version", lambda: "0.1")
    cycles(path)
    assert len(vela_runs) == 4


def test_a_damaged_entry_is_made_again_in_a_private_folder(tmp_path, vela_runs):
    first = cycles(path := write_model(tmp_path, "add"))
    (entry,) = (tmp_path / "cache").rglob("*.zip")
    assert stat.S_IMODE(entry.parent.stat().st_mode) == 0o700
    content = bytearray(entry.read_bytes())
    content[200] ^= 1
    entry.write_bytes(content)
    assert (cycles(path), len(vela_runs)) == (first, 2)


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, vela_runs):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert cycles(write_model(tmp_path, "add")) > 0


def test_the_least_recently_used_entry_is_evicted(vela_runs, monkeypatch):
    monkeypatch.setattr(cache, "_CAPACITY_BYTES", 2500)
    made = []
    for key in (b"a", b"b", b"a", b"c", b"a", b"b"):
        cache.cached([key], lambda key=key: made.append(key) or {"value": bytes(1000)})
    assert made == [b"a", b"b", b"c", b"b"]
