"""Fit the kernel libraries in targets/hosts/ to published measurements, and report their errors.

    python tools/fit_host.py [--write]

Single operators give the Cortex-M55's rates. Only whole networks are measured on the other CPUs, so their
products are the M55's times one factor for the CPU, and one near 1 for each group of rates. A network's
error comes from a fit that left that network out.
"""

import argparse
import csv
import functools
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit
from scipy.optimize import least_squares

import npu_sim
from npu_sim import files
from npu_sim.machine.timing.host import KernelWork, kernel_cycles, kernel_work
from npu_sim.target.loader import LIBRARY_FOLDER
from npu_sim.target.schema import Target
from npu_sim.target.validation import host_fingerprint

CYCLES = Path(__file__).resolve().parents[2] / "shared/cycles"
BASE = "cmsis-nn-m55"
LIBRARIES = {"renesas-ra8p1": "cmsis-nn-m85", "nxp-imx93": "litert-a55"}

Row = dict[str, str]
Rates = dict[str, float]
"""By kernel and rate, such as "depthwise.per_mac"."""

_GROUPS = (
    ("convolution.per_element", "depthwise.per_element", "fully_connected.per_element"),
    ("convolution.per_mac",),
    ("convolution.per_tap",),
    ("depthwise.per_mac",),
    ("fully_connected.per_mac",),
)
_SINGLE = {
    "AVERAGE_POOL_2D": "average_pool",
    "MAX_POOL_2D": "max_pool",
    "MEAN": "mean",
    "REDUCE_MAX": "reduce",
    "ADD": "add",
    "SUB": "subtract",
    "MUL": "multiply",
    "RELU": "relu",
    "LEAKY_RELU": "leaky_relu",
    "HARD_SWISH": "hard_swish",
    "TANH": "tanh",
    "QUANTIZE": "vector_quantize",
    **dict.fromkeys(("EQUAL", "GREATER", "LESS"), "compare"),
}
# The expected spread, in natural logarithms, of a row of each grade and of a group's own factor.
_ROW_SPREAD = {"A": 0.1, "B": 0.1, "C": 0.2}
_GROUP_SPREAD = 0.5
_SHAPE = re.compile(r"(\d+)x\d+ .*?(\d+)x(\d+)x(\d+);")


def read_rows(name: str) -> list[Row]:
    with (CYCLES / name).open(newline="") as file:
        return list(csv.DictReader(file))


def network_rows() -> list[Row]:
    return [row for row in read_rows("host.csv") if not row["operator"]]


def network_of(row: Row) -> str:
    return row["id"].split("/")[1]


def operator_work(row: Row) -> KernelWork:
    """A convolution's window and result are in the row's notes."""
    if row["operator"] in _SINGLE:
        return KernelWork(_SINGLE[row["operator"]], int(row["elements"]))
    shape = _SHAPE.match(row["notes"])
    assert shape, row["id"]
    side, height, width, channels = map(int, shape.groups())
    pixels, macs = height * width, int(row["macs"])
    if row["operator"] == "DEPTHWISE_CONV_2D":
        return _depthwise(height, channels)
    return _convolution(height, macs // (pixels * channels * side**2), channels, side)


def _convolution(side: int, depth: int, channels: int, window: int = 1, stride: int = 1) -> KernelWork:
    pixels, weights = side**2, depth * channels * window**2
    taps = pixels * window**2 if window > 1 else 0
    kernel, maps = ("convolution", depth * stride**2 + channels) if pixels > 1 else ("fully_connected", 0)
    return KernelWork(kernel, pixels * channels, pixels * weights, taps, weights, pixels * maps)


def _depthwise(side: int, channels: int, stride: int = 1) -> KernelWork:
    results = side**2 * channels
    return KernelWork("depthwise", results, 9 * results, 0, 9 * channels, results * (1 + stride**2))


def _mobilenet_v1(width: int) -> Iterator[KernelWork]:
    """For 224 x 224 pixels and 1,000 classes. `width` is the first layer's channels."""
    side, depth = 112, width
    yield _convolution(side, 3, depth, 3, 2)
    for factor, stride in ((2, 1), (4, 2), (4, 1), (8, 2), (8, 1), (16, 2), *[(16, 1)] * 5, (32, 2), (32, 1)):
        side //= stride
        yield from (_depthwise(side, depth, stride), _convolution(side, depth, factor * width))
        depth = factor * width
    yield from (KernelWork("average_pool", side**2 * depth), _convolution(1, depth, 1000))


def _resnet8(width: int) -> Iterator[KernelWork]:
    """MLPerf Tiny's network, with `width` channels in its first stack."""
    depth = width
    yield _convolution(32, 3, depth, 3)
    for side, channels in ((32, width), (16, 2 * width), (8, 4 * width)):
        stride = channels // depth
        yield from (_convolution(side, depth, channels, 3, stride), _convolution(side, channels, channels, 3))
        yield from [_convolution(side, depth, channels, 1, stride)] * (stride > 1)
        yield KernelWork("add", side**2 * channels)
        depth = channels
    yield from (KernelWork("average_pool", 64 * depth), _convolution(1, depth, 10))


_WITHOUT_FILE = {
    "resnet8": tuple(_resnet8(26)),
    "mobilenetv1": tuple(_mobilenet_v1(8)),
    "mobilenet_v1_1.0_224_quant": tuple(_mobilenet_v1(32)),
}


def network_work(row: Row) -> Sequence[KernelWork]:
    """A network whose file is not public is rebuilt from its architecture, and must have the stated MACs."""
    if row["model"]:
        return _work_of_file(row["model"])
    work = _WITHOUT_FILE[network_of(row)]
    assert math.isclose(sum(each.macs for each in work), int(row["macs"]), rel_tol=0.01), row["id"]
    return work


@functools.cache
def _work_of_file(name: str) -> list[KernelWork]:
    program = npu_sim.Emulator(
        npu_sim.load(CYCLES.parent / "corpus/tflite" / name), "reference", "cpu"
    ).program
    return [work for passes in kernel_work(program.commands).values() for work in passes]


@functools.cache
def _target(name: str, library: str) -> Target:
    return npu_sim.load_target(name, {"host.kernels": library})


def predicted(work: Sequence[KernelWork], target: Target, rates: Mapping[str, float]) -> float:
    """The CPU's cycles, with `rates` in place of the library's."""
    library = target.host.kernels
    assert library
    for name, value in rates.items():
        field, _, rate = name.partition(".")
        changed = getattr(library, field).model_copy(update={rate: value}) if rate else value
        library = library.model_copy(update={field: changed})
    return sum(library.call_cycles + kernel_cycles(each, library, target) for each in work)


def error_of(row: Row, library: str, rates: Mapping[str, float]) -> float:
    work = [operator_work(row)] if row["operator"] else network_work(row)
    return predicted(work, _target(row["target"], library), rates) / int(row["cycles"]) - 1


def fit_operators() -> Rates:
    """The Cortex-M55's rates. A fully connected layer counts as a 1x1 convolution."""
    rows = [row for row in read_rows("host.csv") if row["operator"] and row["elements"]]
    products = [row for row in rows if row["operator"] not in _SINGLE]
    tied = (_GROUPS[0], _GROUPS[1] + _GROUPS[4], *_GROUPS[2:4])

    def rates_of(logarithms: np.ndarray) -> Rates:
        return {name: math.exp(each) for names, each in zip(tied, logarithms, strict=True) for name in names}

    fit = least_squares(lambda x: [math.log1p(error_of(row, BASE, rates_of(x))) for row in products], [0] * 4)
    rates, library = rates_of(fit.x), _target(rows[0]["target"], BASE).host.kernels
    assert library
    for kernel in _SINGLE.values():
        own = [row for row in rows if _SINGLE.get(row["operator"]) == kernel]
        rates[f"{kernel}.per_element"] = statistics.mean(
            (int(row["cycles"]) - library.call_cycles) / int(row["elements"]) for row in own
        )
    return rates


def fit_networks(rows: Sequence[Row], library: str, base: Rates) -> Rates:
    def rates_of(x: np.ndarray) -> Rates:
        groups = zip(_GROUPS, x[2:], strict=True)
        rates = {name: base[name] * math.exp(x[0] + own) for names, own in groups for name in names}
        return rates | {"cached_factor": math.exp(x[1])}

    def residuals(x: np.ndarray) -> list[float]:
        errors = [_misfit(row, error_of(row, library, rates_of(x))) for row in rows]
        return [*errors, *(x[1:] / _GROUP_SPREAD)]

    return rates_of(least_squares(residuals, np.zeros(2 + len(_GROUPS)), loss="soft_l1").x)


def _misfit(row: Row, error: float) -> float:
    """A time in whole milliseconds may have been rounded or cut off, so anything that would give it fits."""
    ratio, latency = 1 + error, float(row["latency_ms"])
    nearest = min(max(ratio, 1 - 0.5 / latency), 1 + 1 / latency) if "whole milli" in row["notes"] else 1
    return math.log(ratio / nearest) / _ROW_SPREAD[row["grade"]]


def rows_of(library: str) -> list[Row]:
    return [row for row in network_rows() if LIBRARIES[row["target"]] == library]


def held_out_errors(library: str, base: Rates) -> dict[str, float]:
    """By row, from a fit without any row of the same network."""
    rows, errors = rows_of(library), {}
    for network in dict.fromkeys(map(network_of, rows)):
        rates = fit_networks([row for row in rows if network_of(row) != network], library, base)
        errors |= {row["id"]: error_of(row, library, rates) for row in rows if network_of(row) == network}
    return errors


def _validation(errors: Mapping[str, float], against: str, stand_in: bool = False) -> dict[str, Any]:
    percent = [100 * each for each in errors.values()]
    return {
        "against": against,
        "stand_in": stand_in,
        "networks": len({name.split("/")[1] for name in errors}),
        "median_error_percent": round(statistics.median(map(abs, percent)), 1),
        "worst_error_percent": round(max(map(abs, percent)), 1),
        "error_span_percent": [round(min(percent), 1), round(max(percent), 1)],
    }


def _write(library: str, rates: Rates, validation: Mapping[str, Any]) -> None:
    path = LIBRARY_FOLDER / f"{library}.toml"
    document: Any = tomlkit.parse(path.read_text())
    for name, value in rates.items():
        field, _, rate = name.partition(".")
        (document[field] if rate else document)[rate or field] = float(f"{value:.3g}")
    files.write_file(path, tomlkit.dumps(document))
    kernels = npu_sim.load_target("reference", {"host.kernels": library}).host.kernels
    assert kernels
    document["validation"] = {"fingerprint": host_fingerprint(kernels), **validation}
    files.write_file(path, tomlkit.dumps(document))
    _target.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true", help="store the rates and errors in targets/hosts/")
    write = parser.parse_args().write
    base = fit_operators()
    # No network is measured on an M55, so its rates are tried unchanged on the same library's other CPU.
    errors = {row["id"]: error_of(row, BASE, base) for row in rows_of("cmsis-nn-m85")}
    results = [(BASE, base, _validation(errors, "a Cortex-M85 with the same kernels", stand_in=True))]
    if write:
        _write(*results[0])
    every: dict[str, float] = {}
    for library in LIBRARIES.values():
        rows, errors = rows_of(library), held_out_errors(library, base)
        against = f"a {rows[0]['cpu'].split(',')[0]}"
        results.append((library, fit_networks(rows, library, base), _validation(errors, against)))
        every |= errors
        if write:
            _write(*results[-1])
    for library, rates, validation in results:
        print(f"{library}: {validation}")
        print("".join(f"  {name} = {value:.3g}\n" for name, value in rates.items()))
    print("".join(f"{name:48} {error:+7.1%}\n" for name, error in every.items()))
    sizes = [abs(error) for error in every.values()]
    median = statistics.median(sizes)
    print(f"Whole networks, each left out of the fit: median {median:.1%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    main()
