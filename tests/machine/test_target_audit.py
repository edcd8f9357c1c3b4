"""A program that asks of a target what it cannot do is caught, as is a missing wait between engines."""

from dataclasses import replace

import numpy as np
import pytest

import npu_sim
from npu_sim.errors import ProgramError
from npu_sim.ir import DType, Layer, ops
from npu_sim.machine.audit import audit
from npu_sim.machine.listing import format_program
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Allocation, Compute, Dma, Operand, Program, Queue, Wait
from npu_sim.machine.target_audit import audit_on_target
from npu_sim.machine.work import Work, WorkKind

LAYER = Layer(0, "layer", "ABS")
TARGET = npu_sim.load_target("multicore-example", {"engine.pool.kind": "pooling", "memory.sram.banks": 256})
REGIONS = {
    name: Region(name, Memory(name), 4096)
    for name in ("sram", "weights", "l2", "external", "stream", "table")
}


def at(memory, base=0):
    return View.dense(REGIONS[memory], base, (1, 1, 1, 16), DType.INT8)


def compute(engine, source, output, chained=False):
    work = Work(WorkKind.ELEMENTWISE, (1, 1, 16), 16, (1, 1, 16), engine=engine, chained=chained)
    return Compute(LAYER, ops.Abs(), (Operand(source),), DType.INT8, (), output, work)


def program(*commands, allocations=()):
    return Program(tuple(REGIONS.values()), commands, (at("sram"),), (), allocations)


def test_each_engine_has_a_queue_that_the_others_must_wait_for():
    first, second = (
        compute("vector", at("sram"), at("sram", 16)),
        compute("pool", at("sram", 16), at("sram", 32)),
    )
    for waits in [(), (Wait(LAYER, Queue.COMPUTE),), (Wait(LAYER, Queue.of("vector"), 1),)]:
        with pytest.raises(ProgramError, match="without waiting for the vector queue"):
            audit(program(first, *waits, second))
    waiting = program(first, Wait(LAYER, Queue.of("vector")), second)
    audit(waiting)
    assert [line.split()[-1] for line in format_program(waiting).splitlines()[-3:]] == ["vector", "0", "pool"]


def test_a_stream_needs_no_wait_but_the_result_of_its_chain_does():
    chain = (
        compute("npu", at("sram"), at("stream"), chained=True),
        compute("vector", at("stream"), at("sram", 16)),
    )
    audit(program(*chain))
    audit_on_target(program(*chain), TARGET)
    with pytest.raises(ProgramError, match="without waiting for the vector queue"):
        audit(program(*chain, Wait(LAYER, Queue.COMPUTE), Dma(LAYER, at("sram", 16), at("l2"))))


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ([compute("scalar", at("sram"), at("sram"))], "runs on 'scalar', and the engines are"),
        ([compute("dma", at("sram"), at("sram"))], "cannot run on 'dma'"),
        ([Dma(LAYER, at("sram"), at("l2"), engine="vector")], "cannot run on 'vector'"),
        ([compute("vector", at("l2"), at("sram"))], "in l2, which 'vector' does not reach"),
        ([compute("npu", at("weights"), at("sram"))], "in weights, which holds no inputs"),
        ([compute("npu", at("sram"), at("weights"))], "in weights, which holds no results"),
        ([Dma(LAYER, at("external"), at("sram"))], "between external and sram, past the memories"),
        ([Dma(LAYER, at("sram"), at("weights"))], "between sram and weights, past the memories"),
        ([compute("npu", at("sram"), at("stream"), True), Wait(LAYER, Queue.DMA)], "no operation follows"),
        (
            [compute("npu", at("sram"), at("stream"), True), compute("pool", at("stream"), at("sram"))],
            "from 'npu' to 'pool', which it does not feed",
        ),
        ([compute("vector", at("stream"), at("sram"))], "takes a stream that no operation before it gives"),
        ([compute("vector", at("sram"), at("stream"))], "leaves its result in a stream"),
    ],
)
def test_a_command_that_the_target_cannot_run_is_named(commands, message):
    with pytest.raises(ProgramError, match=f"'layer'.*command 0 .*{message}"):
        audit_on_target(program(*commands), TARGET)


def test_a_bank_has_one_owner_at_a_time():
    one = Allocation("one", REGIONS["sram"], 1024, 1025, first=0, last=3)
    for other in (replace(one, base=3072), replace(one, base=2064, first=4, last=5), one):
        audit_on_target(program(allocations=(one, other)), TARGET)
    with pytest.raises(ProgramError, match="'one' and 'two' are both in bank 2 of sram at command 3"):
        audit_on_target(program(allocations=(one, replace(one, name="two", base=2064, first=3))), TARGET)


def test_a_program_fits_each_memory():
    with pytest.raises(ProgramError, match="4,096 bytes of l2, which has 4,095"):
        audit_on_target(program(), npu_sim.load_target(TARGET, {"memory.l2.size_bytes": 4095}))


def test_an_array_that_loads_its_own_buffer_keeps_within_it():
    layer = npu_sim.LayerBuilder("nvdla-small", (1, 32, 32, 64), "int8")
    layer.convolve(np.ones((8, 1, 1, 64), int))
    emulator = npu_sim.Emulator(layer.stage("cvt", dtype="int8").model(), "nvdla-small")
    audit_on_target(emulator.program, emulator.target)
    first, *rest = emulator.program.commands
    for change, message in [
        ({"weight_buffer_bytes": 65537}, "loads 131,073 bytes"),
        ({"reuses_weights": True}, "reuses"),
    ]:
        wrong = replace(first, work=replace(first.work, **change))
        with pytest.raises(ProgramError, match=f"command 0 {message}"):
            audit_on_target(replace(emulator.program, commands=(wrong, *rest)), emulator.target)
