"""Runs a folder of `npu-sim vectors` through npu_unit.v under Icarus Verilog, and leaves the dumps in it.

It uses the manifest alone, and nothing of npu-sim, so it can be copied as the start of your own flow.
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

SOURCES = [Path(__file__).resolve().with_name(name) for name in ("npu_unit.v", "testbench.v")]

Fields = dict[str, Any]

_CONVOLUTIONS = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D")
_OUTPUT_STAGE = re.compile(r"(RESCALE )?((?<=RESCALE )CLAMP )?(TABLE )?")
_WIDEST_SUM = 48
_CASES_AT_ONCE = 32
_ROUNDINGS = ("single", "double", "double-up", "truncate", "half-away", "half-even")
"""In the order of the unit's codes."""
_OTHER_RULES = ("headroom", "on_magnitude", "wraps", "input_unsigned", "output_unsigned")


def simulate(
    folder: Path,
    planted_bug: bool = False,
    accumulator_bits: int | None = None,
    sources: Sequence[Path] = SOURCES,
) -> tuple[int, int]:
    """Returns how many cases ran, and how many need something that the unit does not have."""
    cases = read_cases(folder, accumulator_bits)
    runnable = [found for found in cases if found]
    for first in range(0, len(runnable), _CASES_AT_ONCE):
        run(folder, runnable[first : first + _CASES_AT_ONCE], sources, planted_bug)
    return len(runnable), len(cases) - len(runnable)


def read_cases(folder: Path, accumulator_bits: int | None = None) -> list[Fields | None]:
    """The test bench's parameters for each case, or None if the unit cannot run it."""
    manifest = json.loads((folder / "manifest.json").read_text())
    datapath = manifest["recipe"]["target"]["datapath"]
    cases = [parameters(group) for group in manifest["groups"] if group["operation"]]
    for found in filter(None, cases):
        widest = min(found.get("SUM_BITS", _WIDEST_SUM), _WIDEST_SUM)
        found["ACCUMULATOR_BITS"] = min(accumulator_bits or datapath["accumulator_bits"], widest)
        found["SATURATES"] = int(datapath["overflow"] == "saturate")
        found["MULTIPLIER_BITS"] = datapath["multiplier_bits"]
    return cases


def run(folder: Path, cases: Sequence[Fields], sources: Sequence[Path], planted_bug: bool = False) -> None:
    """One simulation, with an instance of the test bench for each case."""
    settings = (", ".join(f".{key}({json.dumps(value)})" for key, value in each.items()) for each in cases)
    benches = "".join(f"testbench #({each}) case{at} ();\n" for at, each in enumerate(settings))
    with tempfile.TemporaryDirectory() as scratch:
        top, program = Path(scratch, "top.v"), Path(scratch, "top.vvp")
        top.write_text(f"module top;\n{benches}endmodule\n")
        options = ["-DPLANT_ROUNDING_BUG"] * planted_bug
        subprocess.run(["iverilog", "-g2005", "-o", program, *options, top, *sources], check=True)
        subprocess.run(["vvp", "-n", program], cwd=folder, check=True)


def parameters(case: Fields) -> Fields | None:
    operation, tensors = case["operation"], case["tensors"]
    if "output" not in tensors or "carried" in tensors or tensors["output"]["dtype"].startswith("fp"):
        return None
    steps = {name: step for name, step in operation["steps"].items() if name.startswith("step")}
    has_weights = operation["operator"]["name"] in _CONVOLUTIONS and len(steps) == len(operation["steps"])
    source = "input0" if has_weights else "accumulator"
    stage = _output_stage(steps, tensors)
    if stage is None or source not in tensors or not (has_weights or steps):
        return None
    if tensors[source]["bits"] > _WIDEST_SUM:  # Such as an Ethos-U's product of two int32 values.
        return None
    shape = tensors["output"]["shape"]
    found = stage | {
        "FOLDER": f"{case['folder']}/",
        "SOURCE": f"{source}.hex",
        "INPUTS": math.prod(tensors[source]["shape"]),
        "INPUT_BITS": tensors[source]["bits"],
        "INPUT_SIGNED": int(tensors[source]["dtype"].startswith("int")),
        "OUTPUTS": math.prod(shape),
        "OUTPUT_BITS": tensors["output"]["bits"],
        "OC": shape[-1] if shape else 1,
    }
    return found | _convolution(operation["operator"], tensors) if has_weights else found


def _output_stage(steps: Fields, tensors: Fields) -> Fields | None:
    if not _OUTPUT_STAGE.fullmatch("".join(f"{step['name']} " for step in steps.values())):
        return None
    found: Fields = {}
    for name, step in steps.items():
        if step["name"] == "RESCALE":
            if step["rounding"] not in _ROUNDINGS or any(map(step.get, _OTHER_RULES)):
                return None
            bits = int(step["dtype"].partition("int")[2])
            low = 0 if step["dtype"].startswith("u") else -(1 << bits - 1)
            if bits > 32 or tensors[f"{name}_multiplier"]["bits"] > 32:
                return None
            found |= {"HAS_RESCALE": 1, "SCALES": tensors[f"{name}_shift"]["shape"][0]}
            found |= {"RESCALE_ZP": step["input_zp"], "OUTPUT_ZP": step["output_zp"]}
            found |= {
                "ROUNDING": _ROUNDINGS.index(step["rounding"]),
                "LOW": low,
                "HIGH": low + (1 << bits) - 1,
            }
        elif step["name"] == "CLAMP":
            found |= {"LOW": int(step["low"]), "HIGH": int(step["high"])}
        elif (table := tensors[f"{name}_table"])["dtype"] == "uint8":  # An image of an Ethos-U's table RAM.
            return None
        else:
            found |= {"TABLE": f"{name}_table.hex", "TABLE_ENTRIES": table["shape"][0]}
    return found


def _convolution(operator: Fields, tensors: Fields) -> Fields:
    weights, is_depthwise = tensors["weights"]["shape"], operator["name"] == "DEPTHWISE_CONV2D"
    return {
        "HAS_WEIGHTS": 1,
        "DEPTHWISE": int(is_depthwise),
        "WEIGHTS": math.prod(weights),
        "WEIGHT_BITS": tensors["weights"]["bits"],
        "BIASES": tensors["bias"]["shape"][0],
        "BIAS_BITS": tensors["bias"]["bits"],
        "SUM_BITS": tensors["accumulator"]["bits"],
        "INPUT_ZP": operator["input_zp"],
        "WEIGHT_ZP": operator["weight_zp"],
        "IC": tensors["input0"]["shape"][-1],
        **_by_axis("I", tensors["input0"]["shape"][1:-1]),
        **_by_axis("O", tensors["output"]["shape"][1:-1]),
        **_by_axis("K", weights[:2] if is_depthwise else weights[1:-1]),
        **_by_axis("S", operator["stride"]),
        **_by_axis("D", operator["dilation"]),
        **_by_axis("P", operator["pad"][::2]),
    }


def _by_axis(prefix: str, values: Sequence[int]) -> Fields:
    return {f"{prefix}{axis}": value for axis, value in zip("WHD", reversed(values), strict=False)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plant-bug", action="store_true", help="take negative ties the wrong way")
    parser.add_argument("--accumulator-bits", type=int, help="default: the vectors' datapath's")
    arguments = parser.parse_args()
    if not shutil.which("iverilog"):
        sys.exit("this needs Icarus Verilog (Debian: iverilog)")
    if not any(arguments.folder.glob("sample*/*/*.hex")):
        sys.exit(f"{arguments.folder} holds no vectors in the hex format")
    ran, left = simulate(arguments.folder, arguments.plant_bug, arguments.accumulator_bits)
    print(f"Cases simulated: {ran}. Cases that need something this unit does not have: {left}.")


if __name__ == "__main__":
    main()
