"""Prices a layer's activity, traffic and time with a target's `[energy]` coefficients."""

from collections import defaultdict

from npu_sim.machine.energy.activity import Arithmetic, activity_of
from npu_sim.machine.energy.area import BUFFERS, largest_first, leakage_mw
from npu_sim.machine.timing.accounting import LayerTotals
from npu_sim.machine.timing.pipeline import Cause
from npu_sim.target.array import Dataflow
from npu_sim.target.energy import ACCUMULATORS, INPUT_BUFFER, STATED_SRAM_BYTES, Energy
from npu_sim.target.schema import Target

LEAKAGE, HOST = "leakage", "host"
# Below this size a memory's periphery outweighs its cells, and an access gets no cheaper.
_SMALLEST_SRAM_BYTES = 1024
_UJ_PER_PJ = 1e-6


class EnergyModel:
    """Every result is in microjoules, by cause. A milliwatt for a millisecond is a microjoule."""

    def __init__(self, target: Target, energy: Energy) -> None:
        self._target, self._energy = target, energy
        self._leakage_mw = leakage_mw(target, energy)

    def of_layer(self, totals: LayerTotals, latency_ms: float, host_ms: float) -> dict[str, float]:
        picojoules: dict[str, float] = defaultdict(float)
        for command, runs in totals.operations:
            activity, engine = activity_of(command, self._target), command.engine
            own = Cause.of_engine(engine) if engine in self._target.engine else None
            picojoules[own or Cause.MAC] += runs * self._arithmetic(activity.windows)
            picojoules[own or Cause.OUTPUT_STAGE] += runs * self._arithmetic(activity.elements)
            picojoules[BUFFERS] += runs * (
                self._accesses(INPUT_BUFFER, activity.input_bytes_read, activity.input_bytes_written)
                + self._accesses(ACCUMULATORS, activity.accumulator_bytes, activity.accumulator_bytes)
            )
        for memory in dict.fromkeys((*totals.read, *totals.written)):
            moved = totals.read[memory], totals.written[memory]
            picojoules[Cause.of_memory(memory)] += self._accesses(str(memory), *moved)
        dynamic = {str(cause): each * _UJ_PER_PJ for cause, each in picojoules.items()}
        return largest_first(dynamic | self.of_time(latency_ms, host_ms))

    def of_time(self, latency_ms: float, host_ms: float) -> dict[str, float]:
        """The NPU also leaks while the host works."""
        return {LEAKAGE: self._leakage_mw * latency_ms, HOST: (self._energy.host_mw or 0) * host_ms}

    def note(self, host_ms: float, driver_ms: float) -> str:
        """The sentence that says what an energy rests on, and what it leaves out."""
        clauses = [f"coefficients for {self._energy.process}"]
        if self._energy.host_mw is None and (host_ms or driver_ms):
            work = "layers" if host_ms else "driver"
            clauses.append(
                f"leaves out the host's {work}, {host_ms + driver_ms:.3g} ms, since energy.host_mw is not set"
            )
        if any(name.startswith(("fp", "bf")) for name in self._target.support.types):
            clauses.append("float arithmetic is priced as integer arithmetic of the same width")
        return "; ".join([*clauses, "the energy model was not validated against silicon"])

    def _arithmetic(self, counts: Arithmetic) -> float:
        energy = self._energy
        return (
            counts.multiplies * energy.multiply_pj
            + counts.additions * energy.add_pj
            + counts.register_bits * energy.register_pj_per_bit
        )

    def _accesses(self, memory: str, read: float, written: float) -> float:
        energy = self._energy
        if own := energy.memory.get(memory):
            return read * own.read_pj_per_byte + written * own.write_pj_per_byte
        if memory == "external":
            return (read + written) * energy.external_pj_per_byte
        growth = (
            max(self._size(memory), _SMALLEST_SRAM_BYTES) / STATED_SRAM_BYTES
        ) ** energy.sram_size_exponent
        return growth * (read * energy.sram_read_pj_per_byte + written * energy.sram_write_pj_per_byte)

    def _size(self, memory: str) -> int:
        npu = self._target.npu
        if memory == ACCUMULATORS and npu.array.dataflow is Dataflow.STRIPES:
            # It holds up to two stripes of 32-bit sums for each column.
            return 2 * npu.array.stripe_pixels * npu.array.columns * 4
        buffers = {INPUT_BUFFER: npu.buffers.input_bytes, ACCUMULATORS: npu.buffers.accumulator_bytes}
        return buffers.get(memory) or self._target.memories[memory].size_bytes
