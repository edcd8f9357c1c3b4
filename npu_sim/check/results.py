"""What a comparison with an oracle found."""

from dataclasses import dataclass, field
from typing import Any

from npu_sim.check.oracles.base import OracleInfo
from npu_sim.check.statistics import Difference
from npu_sim.errors import InputError
from npu_sim.ethosu.departures.departure import Departure
from npu_sim.ir import DType, Layer

FORMAT_VERSION = 1

# Runtimes add floats in orders of their own. These leave room for that, and little more.
_FLOAT_SHARES = {DType.FP32: 1e-4, DType.FP16: 1e-2}


@dataclass(frozen=True)
class Tolerance:
    """What passes. It applies to the outputs, and to the error that each layer makes itself."""

    lsb: int = 0
    """For integers, and for floats that are dequantised integers."""
    float_share: float | None = None
    """For other floats, as a share of the tensor's largest value. Default: 1e-4 for fp32, 1e-2 for fp16."""
    layers_only: bool = False
    """Let the outputs differ by whatever they inherit from layers that pass."""

    def __post_init__(self) -> None:
        if not (self.lsb >= 0 and (self.float_share or 0) >= 0):
            raise InputError(f"a tolerance cannot be negative: {self}")

    def share_for(self, narrowest: DType) -> float:
        return _FLOAT_SHARES[narrowest] if self.float_share is None else self.float_share


@dataclass
class TensorCheck:
    """One tensor of the file, over all samples."""

    layer: Layer | None
    tensor: str
    dtype: DType
    total: Difference = field(default_factory=Difference)
    """From running the whole model, so with the error inherited from earlier layers."""
    allowed_error: float = 0

    def to_dict(self) -> dict[str, Any]:
        place = vars(self.layer) if self.layer else {}
        return {**place, "tensor": self.tensor, "dtype": str(self.dtype), "allowed_error": self.allowed_error}


@dataclass(frozen=True)
class Explanation:
    """A way of computing that gives the oracle's bits for a layer."""

    name: str
    """An arithmetic, or a setting of the datapath."""
    rule: str
    explains_all: bool
    """Whether it does so for every other layer too."""


@dataclass
class LayerCheck(TensorCheck):
    own: Difference = field(default_factory=Difference)
    """From running the layer on the oracle's own inputs to it."""
    rule: str | None = None
    """The rule that we used, where an arithmetic chose it."""
    explanations: list[Explanation] = field(default_factory=list)
    departure: Departure | None = None
    """Set if the error is Vela's. `own` is then the stream against the source, on the stream's inputs."""

    @property
    def passed(self) -> bool:
        return self.own.largest_error <= self.allowed_error

    @property
    def explained_by(self) -> str:
        if self.departure is None:
            return ", ".join(each.name for each in self.explanations)
        if self.departure.cause is None:
            return "Vela, cause unknown"
        return "Vela's miscompilation" if self.departure.is_miscompiled else "Vela's rounding"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "passed": self.passed,
            "total": self.total.to_dict(),
            "own": self.own.to_dict(),
            "rule": self.rule,
            "explanations": [vars(each) for each in self.explanations],
            "departure": self.departure and self.departure.to_dict(),
        }


@dataclass
class OutputCheck(TensorCheck):
    """An output, as `Emulator.run` gives it."""

    rankings: int = 0
    agreeing_rankings: int = 0

    @property
    def passed(self) -> bool:
        return self.total.largest_error <= self.allowed_error

    @property
    def top1_agreement(self) -> float:
        return self.agreeing_rankings / self.rankings if self.rankings else 1.0

    def to_dict(self) -> dict[str, Any]:
        figures = {
            "passed": self.passed,
            "total": self.total.to_dict(),
            "top1_agreement": self.top1_agreement,
        }
        return super().to_dict() | figures


@dataclass(frozen=True)
class CheckResult:
    model: str
    target: str
    arithmetic: str | None
    oracle: OracleInfo
    samples: int
    tolerance: Tolerance
    layers: list[LayerCheck]
    outputs: list[OutputCheck]
    notes: list[str]
    accuracy: dict[str, float] = field(default_factory=dict)
    """With labels: ours as "model", the oracle's, and each arithmetic's."""
    compiler: str = "npu-sim"
    vela_version: str | None = None
    departures: list[Departure] = field(default_factory=list)
    """The layers in which Vela's program differs from the source model, whatever the oracle gives."""

    @property
    def first_miscompiled(self) -> Departure | None:
        """The first layer in which Vela's program is off by more than 1 LSB."""
        return next((each for each in self.departures if each.is_miscompiled), None)

    @property
    def passed(self) -> bool:
        if not (self.layers or self.outputs):
            return False
        outputs_excused = self.tolerance.layers_only and bool(self.layers)
        return all(row.passed for row in self.layers) and (
            outputs_excused or all(o.passed for o in self.outputs)
        )

    @property
    def is_exact(self) -> bool:
        return not any(row.total.differing for row in [*self.layers, *self.outputs])

    @property
    def first_difference(self) -> LayerCheck | None:
        """The first layer that fails or, if none does, the first whose integers differ at all."""
        differing = [row for row in self.layers if row.own.differing and not row.dtype.is_float]
        return next(iter([row for row in self.layers if not row.passed] or differing), None)

    def to_dict(self) -> dict[str, Any]:
        first, miscompiled = self.first_difference, self.first_miscompiled
        return {
            "version": FORMAT_VERSION,
            "status": "match" if self.passed else "mismatch",
            "passed": self.passed,
            "is_exact": self.is_exact,
            "model": self.model,
            "target": self.target,
            "compiler": self.compiler,
            "vela_version": self.vela_version,
            "arithmetic": self.arithmetic,
            "oracle": vars(self.oracle) | {"settings": dict(self.oracle.settings)},
            "samples": self.samples,
            "tolerance": vars(self.tolerance),
            "first_difference": first.to_dict() if first else None,
            "first_miscompiled": miscompiled.to_dict() if miscompiled else None,
            "departures": [each.to_dict() for each in self.departures],
            "layers": [row.to_dict() for row in self.layers],
            "outputs": [row.to_dict() for row in self.outputs],
            "accuracy": self.accuracy,
            "notes": self.notes,
        }
