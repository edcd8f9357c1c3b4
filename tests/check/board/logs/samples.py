"""Logs as the two runners print them."""

import numpy as np

import npu_sim
from tests.graphs import inputs_for

KIT_COUNTERS = [
    "Profile for Inference:",
    "NPU AXI0_RD_DATA_BEAT_RECEIVED: 5100 beats",
    "NPU ACTIVE: 91200 cycles",
    "NPU IDLE: 300 cycles",
    "NPU TOTAL: 91500 cycles",
]
EXECUTORCH_COUNTERS = [
    "NPU Inferences : 4",
    "NPU delegations: 4 (1.00 per inference)",
    "ethos-u : cycle_cnt : 8000 cycles (2000.00 per inference)",
    "Inference CPU ratio: ?.?? %",
    "ethosu_pmu_cycle_cntr : 364800 (91200.00 per inference)",
    "ethosu_pmu_cntr0 : 20400",
    "ethosu_pmu_cntr1 : 1200",
    "Ethos-U PMU Events:[ETHOSU_PMU_AXI0_RD_DATA_BEAT_RECEIVED, ETHOSU_PMU_NPU_IDLE]",
    "method_allocator_used:     1355 / 62914560  free: 62913205 ( used: 0 % )",
]


def one_run(model, seed=0):
    inputs = inputs_for(model, seed)
    return inputs, npu_sim.evaluate(model, inputs)


def kit_messages(messages):
    return "".join(f"INFO - {message}\n" for message in messages)


def kit_log(model, inputs, outputs, counters=KIT_COUNTERS):
    def described(tensors):
        for tensor in tensors:
            yield f"\ttensor type is {tensor.dtype.name.upper()}"
            yield f"\ttensor occupies {np.zeros(tensor.shape, tensor.dtype).nbytes} bytes with dimensions"
            yield from (f"\t\t{axis}: {extent:3}" for axis, extent in enumerate(tensor.shape))
            yield from (f"Scale[0] = {tensor.scale or 0:f}", f"ZeroPoint[0] = {tensor.zero_point or 0}")

    def dump(heading, tensors):
        text = kit_messages([heading])
        for value in tensors.values():
            cells = (
                ("\n\t" if at % 16 == 0 else "") + f"0x{byte:02x}, "
                for at, byte in enumerate(value.tobytes())
            )
            text += "".join(cells) + "\n"
        return text

    def blank(tensors):
        return {name: np.zeros_like(value) for name, value in tensors.items()}

    opening = [
        *("\tArch:       v1.1.0", "\tMACs/cc:    128"),
        *(
            "Model INPUT tensors: ",
            *described(model.inputs),
            "Model OUTPUT tensors: ",
            *described(model.outputs),
        ),
        "Activation buffer (a.k.a tensor arena) size used: 22548",
        *("Number of operators: 2", "\tOperator 0: ethos-u", "\tOperator 1: SOFTMAX"),
    ]
    return (
        kit_messages(opening)
        + dump("Initial input tensors values", blank(inputs))
        + dump("Initial output tensors values", blank(outputs))
        + dump("input tensors populated", inputs)
        + kit_messages(["Total number of inferences: 1", *counters])
        + dump("output tensors post inference", outputs)
        + kit_messages(["Inference completed."])
    )


def executorch_messages(messages):
    return "".join(f"I [executorch:arm_executor_runner.cpp:470 main()] {message}\n" for message in messages)


def executorch_log(inputs, outputs, counters=EXECUTORCH_COUNTERS):
    forms = {"int8": "(char) {}", "int32": "(int) {}", "float32": "(float) {:f}"}

    def elements(side, tensors):
        return "".join(
            f"{side}[{number}][{at}]: {forms[value.dtype.name].format(element)}\n"
            for number, value in enumerate(tensors.values())
            if value.dtype.name in forms
            for at, element in enumerate(value.ravel().tolist())
        )

    return (
        elements("Input", inputs)
        + executorch_messages([*counters, f"{len(outputs)} outputs: "])
        + elements("Output", outputs)
        + executorch_messages(["Program complete, exiting."])
    )


def dequantised(tensors, values):
    return {t.name: (values[t.name].astype(np.float32) - t.zero_point) * np.float32(t.scale) for t in tensors}


def with_one_wrong_bit(outputs):
    wrong = {name: value.copy() for name, value in outputs.items()}
    next(iter(wrong.values())).flat[3] ^= 1
    return wrong
