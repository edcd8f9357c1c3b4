"""A program that misuses memory is caught before it gives a result."""

import dataclasses

import numpy as np
import pytest

import npu_sim
from npu_sim.errors import ProgramError
from npu_sim.ir import Context, DType
from npu_sim.machine.executor import Machine
from npu_sim.machine.memory import Memory, Region, View, Wrap
from npu_sim.machine.program import Compute, Dma, Wait
from npu_sim.machine.storage import Storage
from tests.graphs import inputs_for, target_with
from tests.support import MODELS


@pytest.fixture(scope="module")
def emulator():
    return npu_sim.Emulator(npu_sim.load(MODELS / "ds_cnn.tosa"), target_with(8192))


def with_command(program, position, *replacements):
    commands = (*program.commands[:position], *replacements, *program.commands[position + 1 :])
    return dataclasses.replace(program, commands=commands)


def positions(program, kind):
    return [position for position, command in enumerate(program.commands) if isinstance(command, kind)]


def moved(view, distance):
    wraps = tuple(dataclasses.replace(wrap, base=wrap.base + distance) for wrap in view.wraps)
    return dataclasses.replace(view, base=view.base + distance, wraps=wraps)


def test_any_corrupted_address_is_an_error_or_changes_a_result(emulator):
    program, rng = emulator.program, np.random.default_rng(0)
    inputs = list(inputs_for(emulator.model).values())

    def results_of(candidate):
        results = []
        Machine(candidate).run(inputs, Context(), lambda done: results.append(done.stages[-1][1].tobytes()))
        return results

    right = results_of(program)
    for position in rng.choice(positions(program, Dma | Compute), 25):
        command = program.commands[position]
        field = rng.choice(["source", "destination"]) if isinstance(command, Dma) else "output"
        wrong = dataclasses.replace(command, **{field: moved(getattr(command, field), 48)})
        try:
            assert results_of(with_command(program, position, wrong)) != right
        except ProgramError as error:
            assert "command" in str(error) or "the output" in str(error)


def test_an_address_outside_its_region_is_named(emulator):
    position = positions(emulator.program, Compute)[0]
    command = emulator.program.commands[position]
    wrong = dataclasses.replace(command, output=moved(command.output, 8192))
    with pytest.raises(
        ProgramError, match=f"'conv'.*command {position} addresses bytes 0x[0-9a-f]+ to .* of sram"
    ):
        Machine(with_command(emulator.program, position, wrong))


def test_a_dropped_transfer_is_a_read_of_unwritten_memory(emulator):
    with pytest.raises(ProgramError, match="nothing has written"):
        Machine(with_command(emulator.program, positions(emulator.program, Dma)[0]))


def test_a_buffer_that_another_has_taken_over_cannot_be_read(emulator):
    program = emulator.program
    first = program.commands[positions(program, Compute)[0]]
    with pytest.raises(ProgramError, match=r"reads '.*' from .* which holds '"):
        Machine(dataclasses.replace(program, commands=(*program.commands, first)))


def test_a_missing_wait_is_a_race(emulator):
    with pytest.raises(ProgramError, match="without waiting for the dma queue"):
        Machine(with_command(emulator.program, positions(emulator.program, Wait)[0]))


def test_constants_cannot_be_written(emulator):
    program = emulator.program
    position = next(at for at in positions(program, Dma) if not program.commands[at].source.region.writable)
    load = program.commands[position]
    with pytest.raises(ProgramError, match="read-only"):
        Machine(with_command(program, position, load, Dma(load.layer, load.destination, load.source)))


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16, DType.INT48])
def test_each_element_of_a_bricked_wrapped_reversed_view_lies_at_its_address(dtype):
    region, size = Region("sram", Memory.SRAM, 8192), dtype.itemsize
    wraps = (Wrap((0, 0, 0, 0), (1, 1, 2, 21), 512 * size), Wrap((0, 1, 0, 0), (1, 2, 2, 21), 16 * size))
    view = View(region, 0, (1, 3, 2, 21), dtype, (0, 64 * size, -16 * size, size), 32 * size, wraps)
    values = np.random.default_rng(0).integers(*dtype.range, view.shape).astype(dtype.numpy)
    storage = Storage([region])
    storage.write(view, values)
    np.testing.assert_array_equal(storage.read(view), values)
    for position in np.ndindex(view.shape):
        stored = storage.read(View.of_bytes(region, view.address_of(position), size)).tobytes()
        assert int.from_bytes(stored, "little", signed=True) == values[position]
