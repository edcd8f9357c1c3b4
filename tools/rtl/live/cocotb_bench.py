"""Drives lane.v with random transactions under cocotb and Icarus Verilog, against npu-sim's scoreboard.

Run it as a script. It exits with 1 if the design disagrees.
"""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import FallingEdge
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

import npu_sim

HERE = Path(__file__).resolve().parent
ROUNDINGS = ("single", "double", "double-up", "truncate", "half-away", "half-even")
"""In the order of the unit's codes."""


def random_transaction(rng: random.Random, table: list[int]) -> npu_sim.Transaction:
    """Short sums and multipliers that are powers of two make ties common."""
    count, size = rng.randint(1, 8), rng.choice([3, 127])
    return npu_sim.Transaction(
        values=[rng.randint(-size - 1, size) for _ in range(count)],
        weights=[rng.randint(-size - 1, size) for _ in range(count)],
        bias=rng.randint(-100, 100),
        input_zp=rng.randint(-size - 1, size),
        multiplier=rng.choice([1 << 30, rng.randrange(1 << 30, 1 << 31)]),
        shift=rng.randint(31, 34 if size == 3 else 40),
        rounding=rng.choice(ROUNDINGS),
        output_zp=rng.randint(-20, 20),
        table=table,
    )


async def cycle(dut: Any, **ports: int) -> None:
    for name, value in ({"load": 0, "enable": 0, "write": 0} | ports).items():
        getattr(dut, name).value = value
    await FallingEdge(dut.clk)


@cocotb.test()
async def lane_equals_the_model(dut: Any) -> None:
    rng, scoreboard = random.Random(0), npu_sim.Scoreboard("reference")
    table = rng.sample(range(-128, 128), 256)
    Clock(dut.clk, 2).start()
    await FallingEdge(dut.clk)
    for address, entry in enumerate(table):
        await cycle(dut, write=1, address=address, entry=entry)
    for _ in range(1000):
        work = random_transaction(rng, table)
        scoreboard.expect(work)
        registers = {name: getattr(work, name) for name in ("input_zp", "multiplier", "shift", "output_zp")}
        await cycle(dut, load=1, bias=work.bias, rounding=ROUNDINGS.index(work.rounding), **registers)
        for value, weight in zip(work.values, work.weights, strict=True):
            await cycle(dut, enable=1, value=value, weight=weight)
        scoreboard.observe(accumulator=dut.sum.value, rescale=dut.scaled.value, table=dut.result.value)
    scoreboard.finish()
    cocotb.log.info("%d transactions matched.", scoreboard.matched)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the build")
    parser.add_argument("--plant-bug", action="store_true", help="take negative ties the wrong way")
    arguments, runner = parser.parse_args(), get_runner("icarus")
    runner.build(
        sources=[HERE.parent / "npu_unit.v", HERE / "lane.v"],
        hdl_toplevel="lane",
        defines={"PLANT_ROUNDING_BUG": 1} if arguments.plant_bug else {},
        build_dir=arguments.folder,
        timescale=("1ns", "1ns"),
        always=True,
    )
    tests, failures = get_results(runner.test(test_module=Path(__file__).stem, hdl_toplevel="lane"))
    sys.exit(int(failures > 0 or not tests))


if __name__ == "__main__":
    main()
