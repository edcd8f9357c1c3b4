"""Writes docs/operators.md from the tables that the readers and the compiler use.

With --check it writes nothing, and exits 1 if the page is out of date.
"""

import argparse
import importlib
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

from npu_sim.compiler.placement import has_operator
from npu_sim.formats.tosa import legacy_schema, reader, schema
from npu_sim.ir import DType, Operator, Primitive, WorkClass, ops
from npu_sim.target.loader import builtin_names, load_target
from npu_sim.target.schema import Target

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

`python tools/operator_table.py` writes this page from the code that enforces it.

## By target

Every format is lowered to the operators of the second table. A target's NPU runs a use of one if the first
table lists its input type and does not list the operator. Any other use runs on the host CPU, as do the
operators that take any type. So does a use beyond a target's limit, which `npu-sim estimate` then names.
RESHAPE and SLICE are views of their input, and need no operator of the NPU.
"""
OTHER_FORMATS = {
    "TFLite": "tflite.reader",
    "ONNX": "onnx.reader",
    "Core ML (MIL)": "mil.translation",
    "ExecuTorch": "executorch.context",
}


def target_groups() -> dict[str, Target]:
    """Targets that run the same operators and types share a row."""
    groups = defaultdict(list)
    for name in builtin_names():
        target = load_target(name)
        groups[target.support.operators, target.support.types, target.datapath.has_stages].append(
            (name, target)
        )
    return {", ".join(f"`{name}`" for name, _ in members): members[0][1] for members in groups.values()}


def listed(types: Iterable[DType]) -> str:
    return " ".join(map(str, types))


def table(heading: list[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def on_host(target: Target, primitives: Iterable[type[Primitive]]) -> str:
    if target.datapath.has_stages:
        return "What its [stages cannot compute](own-npu.md#run-it)"
    computed = (kind.name for kind in primitives if kind.work is not WorkClass.VIEW)
    return " ".join(name for name in computed if not has_operator(target.support, name)) or "none"


def operator_classes() -> list[type[Operator]]:
    classes = [kind for name in ops.__all__ if "name" in vars(kind := getattr(ops, name))]
    return [kind for kind in classes if not issubclass(kind, ops.Staged)]  # No model's file holds these.


def by_target() -> str:
    classes = operator_classes()
    primitives = sorted((kind for kind in classes if issubclass(kind, Primitive)), key=lambda kind: kind.name)
    targets = [
        (
            names,
            listed(dtype for dtype in DType if str(dtype) in target.support.types),
            on_host(target, primitives),
        )
        for names, target in target_groups().items()
    ]
    by_types = defaultdict(list)
    for kind in primitives:
        extra = [each for each in kind.extra_types if each not in kind.tosa_types]
        by_types[f"{listed(kind.tosa_types)} ({listed(extra)})".removesuffix(" ()").strip()].append(kind.name)
    by_types["any"] = sorted(kind.name for kind in classes if not issubclass(kind, Primitive))
    return "\n".join(
        [
            table(["Targets", "Types on the NPU", "Operators on the host"], targets),
            "Types in brackets extend TOSA 1.0 for other formats' sake.\n",
            table(
                ["Input types", "Operators"], ((types, " ".join(names)) for types, names in by_types.items())
            ),
        ]
    )


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def relative(names: Set[str], base: Set[str], base_title: str) -> str:
    return f"Those of {base_title}, without {quoted(base - names)}; and also {quoted(names - base)}."


def by_format() -> str:
    current = schema.ATTRIBUTES.keys() - reader.REFUSED.keys()
    old = set(legacy_schema.OP.names) - {"UNKNOWN", "RESERVED"} - reader.REFUSED.keys()
    in_table = {kind.name for kind in operator_classes()}
    sections = [
        ("TOSA 1.0", current, relative(current, in_table, "the table above")),
        ("TOSA 0.30 to 0.80", old, relative(old, current, "1.0")),
    ]
    for title, module in OTHER_FORMATS.items():
        names = importlib.import_module(f"npu_sim.formats.{module}").LOWERINGS.supported()
        sections.append((title, names, quoted(names)))
    text = "## By format\n\nAny other operator is refused by name.\n"
    for title, names, body in sections:
        text += f"\n### {title} ({len(names)})\n\n{textwrap.fill(body, 120, break_on_hyphens=False)}\n"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    text = f"{INTRODUCTION}\n{by_target()}\n{by_format()}"
    if not parser.parse_args().check:
        PAGE.write_text(text)
    elif PAGE.read_text() != text:
        sys.exit("docs/operators.md is out of date; run python tools/operator_table.py")
    return 0


if __name__ == "__main__":
    sys.exit(main())
