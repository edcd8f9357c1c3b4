"""Selects rows by index, as an embedding does."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.calls import GATHER_BYTES, GatherCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import move, pointer, read_call


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def gather(address: int, first: int, samples: int) -> int:
        call = read_call(GatherCall, address)
        indices, at, batch = pointer(call.indices, np.int32), 0, 0
        while batch < samples * call.batches:
            table = call.source + batch // call.batches * call.sample_stride
            table += batch % call.batches * call.row_count * call.row_bytes
            batch += 1
            while at < batch * call.index_count:
                if not 0 <= indices[at] < call.row_count:
                    return 1
                source, output = table + indices[at] * call.row_bytes, call.output + at * call.row_bytes
                done = 0
                while done < call.row_bytes:  # The last move spills into the next row, which comes later.
                    move(output + done, source + done, GATHER_BYTES)
                    done += GATHER_BYTES
                at += 1
        return 0

    return gather
