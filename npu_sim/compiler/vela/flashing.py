"""The forms in which Vela's file is kept: with its interface's scales, as a C array, and its settings."""

import re
import shlex
from collections.abc import Mapping, Sequence

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npu_sim.compiler.vela.settings import SETTINGS_FILE, VelaSettings
from npu_sim.formats.tflite.container import IDENTIFIER
from npu_sim.ir import Quantization

ALIGNMENT = 16
"""The Ethos-U driver refuses a command stream or weights at any other address."""
_BYTES_IN_A_ROW = 16


class _AligningBuilder(flatbuffers.Builder):
    def CreateNumpyVector(self, x: np.ndarray) -> int:
        self.Prep(ALIGNMENT, x.nbytes)
        return int(super().CreateNumpyVector(x))


def with_scales(content: bytes, scales: Mapping[int, Quantization]) -> bytes:
    """The file with a scale and zero point on these tensors. TOSA has none, but firmware looks for them."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    for index, known in scales.items():
        stated = model.subgraphs[0].tensors[index].quantization = schema.QuantizationParametersT()
        stated.scale, stated.zeroPoint = [known.scale], [known.zero_point]
    builder = _AligningBuilder()
    builder.Finish(model.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())


def as_c_array(content: bytes, name: str, remarks: Sequence[str], is_header: bool) -> str:
    """Valid as C and as C++. A header's array is static, so that several files may include it."""
    rows = (content[at : at + _BYTES_IN_A_ROW] for at in range(0, len(content), _BYTES_IN_A_ROW))
    storage = "static const" if is_header else "const"
    # Without these declarations, a constant of a C++ file would be invisible to the other files.
    declared = [f"extern const unsigned char {name}[];", f"extern const unsigned int {name}_len;"]
    lines = [
        *(f"// {_plain(remark)}" for remark in remarks),
        *(["#pragma once"] if is_header else declared),
        "",
        f"{storage} unsigned char {name}[] __attribute__((aligned({ALIGNMENT}))) = {{",
        *(f"    0x{row.hex(',').replace(',', ', 0x')}," for row in rows),
        "};",
        f"{storage} unsigned int {name}_len = {len(content)};",
    ]
    return "\n".join(lines) + "\n"


def as_settings_file(settings: VelaSettings, name: str, given: str, remarks: Sequence[str]) -> str:
    """Vela's .ini file, to be saved as `name`, headed by the command that compiles `given` with it."""
    arguments = [each.replace(SETTINGS_FILE, name) for each in settings.arguments]
    heading = [*remarks, shlex.join(["vela", given, *arguments])]
    return "".join(f"; {_plain(line)}\n" for line in heading) + settings.ini


def _plain(remark: str) -> str:
    """A name from a model must not end a comment's line, or continue it with a backslash or a trigraph."""
    return re.sub(r"[^ -~]|[\\?]", "_", remark)
