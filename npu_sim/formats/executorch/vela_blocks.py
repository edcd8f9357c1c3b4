"""The data of an Ethos-U delegate: a row of named blocks that hold Vela's raw output."""

import struct
from collections.abc import Callable
from typing import NamedTuple

from npu_sim.ir import Shape, require

_HEADER = struct.Struct("<16sIB11x")
_FIRST, _LAST = "vela_bin_stream", "vela_end_stream"
_ALIGNMENT = 16
_IS_KEY = 1
OLD_RANK, _RANK = 4, 6
"""ExecuTorch gave each input and output four dimensions until version 0.7, and six since 1.0."""


class ScratchTensor(NamedTuple):
    """An input or output. The runtime finds each in the scratch, whatever region the block names."""

    shape: Shape
    element_bytes: int
    offset: int


class VelaBlocks(NamedTuple):
    commands: bytes
    constants: bytes
    scratch_bytes: int
    inputs: list[ScratchTensor]
    outputs: list[ScratchTensor]


def read_blocks(content: bytes, named_data: Callable[[str], bytes]) -> VelaBlocks:
    """`named_data` gives the payload of a block that holds only its key."""
    blocks = _split(content, named_data)
    for name in ("cmd_data", "inputs", "outputs"):
        require(name in blocks, f"the delegate's data has no block '{name}'")
    if "scratch_size" in blocks:
        require(len(blocks["scratch_size"]) == 4, "the block 'scratch_size' must have 4 bytes")
        scratch_bytes = int.from_bytes(blocks["scratch_size"], "little")
    else:
        require("scratch_data" in blocks, "the delegate's data has no block 'scratch_size' or 'scratch_data'")
        scratch_bytes = len(blocks["scratch_data"])
    inputs, outputs = (_tensors(blocks[name], name) for name in ("inputs", "outputs"))
    return VelaBlocks(blocks["cmd_data"], blocks.get("weight_data", b""), scratch_bytes, inputs, outputs)


def _split(content: bytes, named_data: Callable[[str], bytes]) -> dict[str, bytes]:
    require(content.startswith(_FIRST.encode()), f"the delegate's data must start with '{_FIRST}'")
    blocks: dict[str, bytes] = {}
    position = 0
    while _LAST not in blocks:
        start = position + _HEADER.size
        require(start <= len(content), f"the delegate's data is truncated: it has no block '{_LAST}'")
        padded_name, size, flag = _HEADER.unpack_from(content, position)
        name = padded_name.partition(b"\0")[0].decode(errors="replace")
        require(start + size <= len(content), f"the delegate's data is truncated in the block '{name}'")
        require(name not in blocks, f"the delegate's data has the block '{name}' twice")
        payload = content[start : start + size]
        blocks[name] = named_data(payload.decode(errors="replace")) if flag == _IS_KEY else payload
        position = start + size + -size % _ALIGNMENT
    return blocks


def _tensors(block: bytes, name: str) -> list[ScratchTensor]:
    """The block's length tells the two layouts apart. The older one fills a shape up with zeros."""
    count = int.from_bytes(block[:4], "little")
    ranks = [rank for rank in (_RANK, OLD_RANK) if len(block) == 4 + count * 4 * (rank + 3)]
    require(bool(ranks), f"the block '{name}' has {len(block):,} bytes, which does not fit {count:,} tensors")
    tensors = []
    for *shape, element_bytes, offset, _region in struct.iter_unpack(f"<{ranks[0] + 3}i", block[4:]):
        require(min(*shape, element_bytes) >= 0, f"the block '{name}' has a negative size")
        tensors.append(ScratchTensor(tuple(extent or 1 for extent in shape), element_bytes, offset))
    return tensors
