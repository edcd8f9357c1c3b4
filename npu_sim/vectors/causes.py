"""Finds the datapath that explains a wrong dump, by running the operation again on each."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from npu_sim.check.computation import Computation
from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.accumulator import Overflow
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Context
from npu_sim.vectors.encodings import Dump
from npu_sim.vectors.results import Cause

_ACCUMULATOR_WIDTHS = (16, 20, 24, 32, 40)


def suspects(own: Datapath) -> Iterator[Cause]:
    changes: list[dict[str, Any]] = [{"rounding": rule} for rule in Rounding]
    changes += [{"multiplier_bits": bits} for bits in (8, 16, 24)]
    changes += [{"accumulator_bits": b, "overflow": rule} for b in _ACCUMULATOR_WIDTHS for rule in Overflow]
    changes += [{"table_entries": entries} for entries in (33, 65, 129, 257)]
    changes += [{"float_ties": rule} for rule in Ties]
    changes += [{name: value} for name, value in vars(Datapath()).items() if value != getattr(own, name)]
    return map(Cause, changes)


def explains(cause: Cause, own: Datapath, computation: Computation, name: str, dump: Dump) -> bool:
    changed: dict[str, Any] = cause.settings
    try:
        made = computation.results(Context(dataclasses.replace(own, **changed))).get(name)
    except UnpredictableError:
        return False
    return bool(made and not dump.unknown.any() and np.array_equal(made.values.ravel(), dump.values, True))
