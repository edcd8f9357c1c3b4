"""Writes small .pte and .bpte files, in each layout that ExecuTorch's exporter has used."""

import struct

import flatbuffers
import numpy as np

from npu_sim.formats.executorch import schema

SCALAR_TYPES = {
    "uint8": 0,
    "int8": 1,
    "int16": 2,
    "int32": 3,
    "int64": 4,
    "float32": 6,
    "float64": 7,
    "bool": 11,
}
SHARED_SRAM = {"compile_flags": "--output-format=raw --memory-mode=Shared_Sram", "output_format": "vela"}
SHAPE, CHANNELS_LAST = (1, 2, 3, 4), (0, 2, 3, 1)
RAMP = np.arange(24, dtype=np.float32).reshape(SHAPE)


def member(kind, **fields):
    return {"item_type": kind, "item": fields}


def finished(table, record, identifier):
    builder = flatbuffers.Builder()
    builder.Finish(table.encode(builder, record), identifier)
    return bytes(builder.Output())


class PteWriter:
    """One method. With `inline`, constants and delegates lie in the FlatBuffer, as they did before 2024."""

    def __init__(self, inline=False):
        self.inline, self.planned = inline, 0
        self.values, self.instructions, self.operators, self.delegates = [], [], [], []
        self.constants, self.first_values, self.delegate_data, self.named = [b""], [b""], [], {}

    def add(self, kind, **fields):
        self.values.append(member(kind, **fields))
        return len(self.values) - 1

    def scalar(self, value):
        if value is None:
            return self.add("Null")
        return self.add({bool: "Bool", int: "Int", float: "Double"}[type(value)], value=value)

    def tensor(self, shape, dtype="float32", *, order=None, data=None, planned=True, view_of=None):
        order = order or tuple(range(len(shape)))
        fields = {"scalar_type": SCALAR_TYPES[dtype], "sizes": shape, "dim_order": bytes(order)}
        if view_of is not None:
            fields["allocation_info"] = self.values[view_of]["item"]["allocation_info"]
        elif planned:
            fields["allocation_info"] = {"memory_id": 1, "offset_low": self.planned}
            self.planned += len(padded(np.zeros(shape, dtype).tobytes()))
        if data is not None:
            stored = self.first_values if planned else self.constants
            fields["data_buffer_idx"] = len(stored)
            stored.append(padded(np.asarray(data, dtype).reshape(shape).transpose(order).tobytes()))
        return self.add("Tensor", **fields)

    def constant(self, data, **options):
        return self.tensor(data.shape, data.dtype.name, data=data, planned=False, **options)

    def call(self, kind, *arguments):
        name, _, overload = kind.partition(".")
        self.operators.append({"name": name, "overload": overload})
        self.instructions.append(member("KernelCall", index=len(self.operators) - 1, args=arguments))

    def sum(self, first, second, shape, **options):
        result = self.tensor(shape, **options)
        self.call("aten::add.out", first, second, self.scalar(1), result, result)
        return result

    def delegate(self, backend, content, arguments, specs=SHARED_SRAM):
        number = len(self.delegates)
        processed = {"location": 0 if self.inline else 1, "index": number}
        listed = [{"key": key, "value": value.encode()} for key, value in specs.items()]
        self.delegates.append({"id": backend, "processed": processed, "compile_specs": listed})
        self.delegate_data.append(content)
        self.instructions.append(member("DelegateCall", index=number, args=arguments))

    def content(self, inputs, outputs):
        method = {
            "name": "forward",
            "values": self.values,
            "inputs": inputs,
            "outputs": outputs,
            "chains": [{"instructions": self.instructions}],
            "operators": self.operators,
            "delegates": self.delegates,
            "non_const_buffer_sizes": [0, self.planned],
        }
        root = {"execution_plan": [method]}
        if self.inline:
            root["constant_buffer"] = [{"data": each} for each in self.constants]
            root["backend_delegate_data"] = [{"data": each} for each in self.delegate_data]
            return finished(schema.PROGRAM, root, schema.PROGRAM_IDENTIFIER)
        count = len(self.delegate_data)
        segments = [*self.delegate_data, b"".join(self.constants), b"".join(self.first_values)]
        root["named_data"] = [
            {"key": key, "segment_index": at} for at, key in enumerate(self.named, count + 2)
        ]
        segments += self.named.values()
        places = zip(starts(segments), segments, strict=True)
        root["segments"] = [{"offset": start, "size": len(each)} for start, each in places]
        root["constant_segment"] = {"segment_index": count, "offsets": starts(self.constants)}
        root["mutable_data_segments"] = [{"segment_index": count + 1, "offsets": starts(self.first_values)}]
        plain, tail = finished(schema.PROGRAM, root, schema.PROGRAM_IDENTIFIER), b"".join(segments)
        size = len(plain) + 32
        header = struct.pack("<4sIQQQ", b"eh00", 32, size, size, len(tail))
        return (
            struct.pack("<I", int.from_bytes(plain[:4], "little") + 32)
            + plain[4:8]
            + header
            + plain[8:]
            + tail
        )

    def save(self, folder, inputs, outputs):
        path = folder / "model.pte"
        path.write_bytes(self.content(inputs, outputs))
        return path


def bundle(program, cases):
    """`cases` pairs a list of inputs with a list of expected outputs."""

    def values(arrays):
        return [
            member("Tensor", scalar_type=SCALAR_TYPES[each.dtype.name], sizes=each.shape, data=each.tobytes())
            for each in arrays
        ]

    listed = [{"inputs": values(inputs), "expected_outputs": values(outputs)} for inputs, outputs in cases]
    root = {"method_test_suites": [{"method_name": "forward", "test_cases": listed}], "program": program}
    return finished(schema.BUNDLE, root, schema.BUNDLE_IDENTIFIER)


def vela_blocks(raw, *, rank=6, scratch="scratch_size", keyed=None):
    """A delegate's data from the arrays of Vela's raw output. `keyed` takes the weights out of it."""

    def tensors(side):
        packed = struct.pack("<i", len(raw[f"{side}_shape"]))
        for shape, *rest in zip(
            *(raw[f"{side}_{key}"] for key in ("shape", "elem_size", "offset", "region")), strict=True
        ):
            packed += struct.pack(f"<{rank + 3}i", *[*[1] * rank, *shape][-rank:], *rest)
        return packed

    size = int(raw["scratch_shape"][0])
    blocks = {
        "vela_bin_stream": b"",
        "cmd_data": raw["cmd_data"].tobytes(),
        "weight_data": raw["weight_data"].tobytes(),
        scratch: struct.pack("<I", size) if scratch == "scratch_size" else bytes(size),
        "inputs": tensors("input"),
        "outputs": tensors("output"),
        "vela_end_stream": b"",
    }
    if keyed is not None:
        keyed["0" * 64], blocks["weight_data"] = blocks["weight_data"], b"0" * 64
    return b"".join(
        struct.pack("<16sIB11x", name.encode(), len(data), keyed is not None and name == "weight_data")
        + padded(data)
        for name, data in blocks.items()
    )


def padded(data):
    return data + bytes(-len(data) % 16)


def starts(pieces):
    return np.cumsum([0, *map(len, pieces[:-1])]).tolist()


def adding(constant=RAMP, inline=False, order=None):
    writer = PteWriter(inline)
    given = writer.tensor(SHAPE, order=order)
    return writer.content(
        [given], [writer.sum(given, writer.constant(constant, order=order), SHAPE, order=order)]
    )


def accumulating(first):
    writer = PteWriter()
    state, given = writer.tensor((2,), data=first), writer.tensor((2,))
    total = writer.sum(writer.tensor((1, 2), view_of=state), given, (1, 2))
    flat = writer.tensor((2,), view_of=total)
    writer.call("aten::copy_", state, flat, writer.scalar(False), writer.tensor((2,), planned=False))
    return writer.content([given], [total])


def branching():
    writer = PteWriter()
    flag, first, second, result = writer.tensor((1,), "bool"), *(writer.tensor(SHAPE) for _ in range(3))
    writer.instructions.append(member("JumpFalseCall", condition=flag, destination=4))
    doubled = writer.sum(first, first, SHAPE)
    writer.instructions.append(member("MoveCall", source=doubled, destination=result))
    writer.instructions.append(member("JumpFalseCall", condition=writer.scalar(False), destination=6))
    shifted = writer.sum(second, writer.constant(RAMP), SHAPE)
    writer.instructions.append(member("MoveCall", source=shifted, destination=result))
    return writer.content([flag, first, second], [writer.sum(result, first, SHAPE)])


def small_programs():
    return {
        "inline.pte": adding(inline=True, order=CHANNELS_LAST),
        "state.pte": accumulating([5, 7]),
        "cond.pte": branching(),
        "add.bpte": bundle(adding(), [([RAMP], [2 * RAMP])]),
    }
