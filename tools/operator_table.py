"""Writes docs/operators.md from the tables that the readers and the compiler use.

With --check it writes nothing, and exits 1 if the page is out of date.
"""

import argparse
import importlib
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from npu_sim.compiler.placement import has_operator
from npu_sim.formats.tosa import legacy_schema, reader, schema
from npu_sim.ir import DType, Operator, Primitive, ops
from npu_sim.target.loader import builtin_names, load_target
from npu_sim.target.support import Support

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

`python tools/operator_table.py` writes this page from the code that enforces it.

## By target

Every format is lowered to these operators. A target's column lists the input types for which its NPU runs the
operator; with any other type it runs on the host CPU. So does a use that exceeds one of the target's limits,
and `npu-sim estimate` then names the limit. Types in brackets extend TOSA 1.0 for other formats' sake.
"""
OTHER_FORMATS = {
    "TFLite": ("npu_sim.formats.tflite.reader", "LOWERINGS"),
    "ONNX": ("npu_sim.formats.onnx.reader", "RULES"),
    "Core ML (MIL)": ("npu_sim.formats.mil.translation", "KINDS"),
}


def target_groups() -> dict[str, Support]:
    """Targets that run the same operators and types share a column."""
    groups = defaultdict(list)
    for name in builtin_names():
        support = load_target(name).support
        groups[support.operators, support.types].append((name, support))
    return {", ".join(f"`{name}`" for name, _ in members): members[0][1] for members in groups.values()}


def listed(types: Iterable[DType]) -> str:
    return " ".join(map(str, types))


def target_row(operator: type[Operator], supports: Iterable[Support]) -> list[str]:
    if not issubclass(operator, Primitive):
        return [operator.name, "any", *("host" for _ in supports)]
    own = operator.tosa_types
    extra = [each for each in operator.extra_types if each not in operator.tosa_types]
    row = [operator.name, f"{listed(own)} ({listed(extra)})".removesuffix(" ()").strip()]
    for support in supports:
        on_npu = [each for each in (*own, *extra) if str(each) in support.types]
        row.append((has_operator(support, operator.name) and listed(on_npu)) or "host")
    return row


def by_target() -> str:
    groups = target_groups()
    classes = {kind.name: kind for kind in map(vars(ops).get, ops.__all__) if "name" in vars(kind)}
    rows = [["Operator", "Input types", *groups], ["---"] * (2 + len(groups))]
    rows += [target_row(classes[name], groups.values()) for name in sorted(classes)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def by_format() -> str:
    old = set(legacy_schema.OP.names) - {"UNKNOWN", "RESERVED"}
    formats = {
        "TOSA 1.0": schema.ATTRIBUTES.keys() - reader.REFUSED.keys(),
        "TOSA 0.30 to 0.80": old - reader.REFUSED.keys(),
    }
    for title, (module, table) in OTHER_FORMATS.items():
        formats[title] = getattr(importlib.import_module(module), table)
    text = "## By format\n\nAny other operator is refused by name.\n"
    for title, names in formats.items():
        quoted = ", ".join(f"`{name}`" for name in sorted(names))
        text += f"\n### {title} ({len(names)})\n\n{textwrap.fill(quoted, 120, break_on_hyphens=False)}\n"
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
