import json

import pytest

import npu_sim
from npu_sim.ir import DType, GraphBuilder, Layer
from npu_sim.ir.ops import Abs
from npu_sim.machine.program import Allocation, Branch, HostCall
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.machine.timing.queues import count_cycles
from tests.machine.timing.programs import DRAIN, DRAM, LAYER, SRAM, addition, convolution, dma, program

REFERENCE = npu_sim.load_target("reference")
FIRST, SECOND, HOSTED = (
    Layer(index, name, "TEST") for index, name in enumerate(("first", "second", "hosted"))
)
SMALL, LARGE = (program([addition((size, 8, 32), layer=layer)]) for size, layer in ((2, FIRST), (8, SECOND)))


def host_call(elements=1000):
    builder = GraphBuilder()
    with builder.layer("hosted", "ABS"):
        result = builder.add(Abs(), builder.input("x", (elements,), DType.INT32))
    return HostCall(HOSTED, (), (), tuple(builder.finish([result]).nodes), "it has no ABS")


def test_a_host_operator_costs_latency_but_no_npu_cycles():
    target = npu_sim.load_target("reference", {"host.driver_overhead_us": 10, "host.clock_mhz": 250})
    work = addition((8, 8, 32))
    estimate = estimate_program(program([work, host_call(), work]), target)
    hosted = estimate.layers[1]
    assert (hosted.runs_on, hosted.bound, hosted.reason, hosted.rough) == (
        "host",
        "host",
        "it has no ABS",
        True,
    )
    assert hosted.cycles == 0
    assert hosted.host_ms == pytest.approx((500 + 1000 * 8) / 250_000)
    assert estimate.npu_cycles == 2 * count_cycles([work], target)
    assert estimate.driver_ms == pytest.approx(2 * 0.010)
    assert estimate.latency_ms == pytest.approx(estimate.npu_cycles / 500_000 + hosted.host_ms + 0.020)
    before, host, after = estimate.timeline
    assert (before.end, host.engine, host.end) == (host.start, "host", after.start)


def test_a_branch_counts_its_dearer_side():
    for sides in ((SMALL, LARGE), (LARGE, SMALL)):
        estimate = estimate_program(program([Branch(LAYER, (), (), *sides)]), REFERENCE)
        assert estimate.npu_cycles == count_cycles(LARGE.commands, REFERENCE)
        assert [row.name for row in estimate.layers] == [LAYER.name, "second"]
        assert "dearer branch" in estimate.notes[0]


def test_rows_follow_the_operations_not_the_prefetches():
    commands = [dma(64, layer=SECOND), addition((8, 8, 32), layer=FIRST), addition((8, 8, 32), layer=SECOND)]
    assert [row.name for row in estimate_program(program(commands), REFERENCE).layers] == ["first", "second"]


def test_a_chain_is_one_job_in_which_each_layer_has_cycles():
    first = convolution((8, 8, 16), 16, (3, 3), layer=FIRST, chained=True)
    estimate = estimate_program(program([first, addition((8, 8, 16), layer=SECOND)]), REFERENCE)
    assert estimate.causes["mac"] == estimate.layers[0].causes["mac"] == 576
    assert estimate.layers[1].cycles > 0
    assert len(estimate.timeline) == 1


def test_sram_in_use_follows_the_allocations():
    commands = [addition((8, 8, 32), layer=FIRST), *DRAIN, addition((8, 8, 32), layer=SECOND)]
    allocations = (
        Allocation("a", SRAM, 0, 100, 0, 3),
        Allocation("b", SRAM, 112, 50, 3, 3),
        Allocation("c", DRAM, 0, 9, 0, 3),
    )
    estimate = estimate_program(program(commands, allocations=allocations), REFERENCE)
    assert [row.sram_bytes for row in estimate.layers] == [100, 150]
    half = estimate.npu_cycles // 2
    assert [(each.start, each.end) for each in estimate.allocations[:2]] == [(0, 2 * half), (half, 2 * half)]


def test_the_dictionary_survives_json():
    estimate = estimate_program(program([dma(64), *DRAIN, addition((8, 8, 32)), host_call()]), REFERENCE)
    document = estimate.to_dict()
    assert json.loads(json.dumps(document)) == document
    assert (document["version"], document["npu_cycles"]) == (1, estimate.npu_cycles)


def test_an_empty_program_takes_no_time():
    estimate = estimate_program(program([]), npu_sim.load_target("renesas-ra8p1"))
    assert (estimate.npu_cycles, estimate.latency_ms, estimate.layers) == (0, 0, ())
