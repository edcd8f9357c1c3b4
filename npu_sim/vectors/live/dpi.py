"""Writes a target's datapath as C that includes no other header, with a SystemVerilog package to call it."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from npu_sim import files
from npu_sim.errors import TargetError
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target
from npu_sim.vectors.live.functions import ENUMERATIONS, CFunction, constant, functions_of

STEM = "npu_datapath"


def write_dpi(target: Target | str | os.PathLike[str], folder: str | os.PathLike[str]) -> list[Path]:
    """Writes npu_datapath.c, npu_datapath.h and npu_datapath_pkg.sv."""
    loaded = load_target(target)
    functions = [
        each._replace(name=f"npu_{_identifier(each.name)}") for each in functions_of(loaded.datapath)
    ]
    names = [each.name for each in functions]
    if twice := [name for name in names if names.count(name) > 1]:
        raise TargetError(f"two stages or engines of {loaded.name} would both give the function {twice[0]}")
    title = f"/* The datapath of the target {_identifier(loaded.name)}. Written by `npu-sim dpi`. */\n"
    contents = {
        Path(folder, f"{STEM}.h"): _header(functions),
        Path(folder, f"{STEM}.c"): _source(functions),
        Path(folder, f"{STEM}_pkg.sv"): _package(functions),
    }
    files.reserve_outputs(contents)
    for path, lines in contents.items():
        files.write_file(path, "\n".join([title, *lines, ""]))
    return list(contents)


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def _prototype(function: CFunction) -> str:
    parameters = (
        f"{'const ' * bool(length)}{'long long' if is_wide else 'int'} {name}{f'[{length}]' * bool(length)}"
        for name, is_wide, length in function.parameters
    )
    return f"long long {function.name}({', '.join(parameters)})"


def _header(functions: Sequence[CFunction]) -> Iterator[str]:
    yield f'#ifndef {STEM.upper()}_H\n#define {STEM.upper()}_H\n#ifdef __cplusplus\nextern "C" {{\n#endif\n'
    for summary, names in ENUMERATIONS.items():
        yield f"/* {summary} */\nenum {{ {', '.join(map(constant, names))} }};\n"
    for each in functions:
        yield f"/* {each.summary} */\n{_prototype(each)};\n"
    yield "#ifdef __cplusplus\n}\n#endif\n#endif"


def _source(functions: Sequence[CFunction]) -> Iterator[str]:
    yield f'#include "{STEM}.h"\n'
    yield Path(__file__).with_name("arithmetic.c").read_text()
    for each in functions:
        yield f"{_prototype(each)}\n{{\n    return {each.result};\n}}\n"


def _package(functions: Sequence[CFunction]) -> Iterator[str]:
    yield f"package {STEM}_pkg;"
    for summary, names in ENUMERATIONS.items():
        numbered = ", ".join(f"{constant(name)} = {number}" for number, name in enumerate(names))
        yield f"    // {summary}\n    localparam int {numbered};\n"
    for each in functions:
        parameters = ", ".join(
            f"input {'longint' if is_wide else 'int'} {name}{f'[{length}]' * bool(length)}"
            for name, is_wide, length in each.parameters
        )
        yield f'    // {each.summary}\n    import "DPI-C" pure function longint {each.name}({parameters});\n'
    yield "endpackage"
