"""The result that every comparison shares, and its per-layer form for an oracle."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, SerializerFunctionWrapHandler, computed_field, model_serializer

from npu_sim.check.mismatch.reading import Diagnosis
from npu_sim.check.oracles.base import OracleInfo
from npu_sim.errors import InputError
from npu_sim.ethosu.departures.departure import Departure
from npu_sim.fixedpoint.difference import Difference
from npu_sim.ir import DType, Layer
from npu_sim.serialization import Serializable

FORMAT_VERSION = 1

# Runtimes add floats in different orders. These relative tolerances cover the rounding error of that.
_FLOAT_SHARES = {DType.FP32: 1e-4, DType.FP16: 1e-2}


def inline(name: str) -> Any:
    """A serializer that replaces the field `name` by that field's own keys, as version 1 JSON has them."""

    def flatten(self: object, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialize(self)
        return (fields.pop(name) or {}) | fields

    return model_serializer(mode="wrap")(flatten)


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


@dataclass(kw_only=True)
class ComparisonResult(Serializable):
    """What a comparison with any source of tensors gives. A subclass adds the rows of its source."""

    version: int = FORMAT_VERSION
    model: str
    target: str
    compiler: str
    vela_version: str | None
    notes: list[str] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    """The cause and pattern of a mismatch with dumps, saved tensors or a board."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> str:
        raise NotImplementedError

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether values were compared, and all are within the tolerance."""
        return self.status == "match"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass
class TensorCheck(Serializable):
    """One tensor of the file, over all samples."""

    layer: Layer | None
    tensor: str
    dtype: Annotated[DType, PlainSerializer(str, str)]
    total: Difference = field(default_factory=Difference)
    """From running the whole model, so with the error inherited from earlier layers."""
    allowed_error: int | float = 0

    _serializer = inline("layer")


@dataclass(frozen=True)
class Explanation:
    """A way of computing that gives the oracle's bits for a layer."""

    name: str
    """An arithmetic, or a setting of the datapath."""
    rule: str
    explains_all: bool = False
    """Whether it does so for every other layer too."""
    option: Annotated[str | None, Field(exclude=True)] = None
    """The command-line options that select it. A known gap has none."""


@dataclass
class LayerCheck(TensorCheck):
    own: Difference = field(default_factory=Difference)
    """From running the layer on the oracle's own inputs to it."""
    rule: str | None = None
    """The rule that we used, where an arithmetic chose it."""
    explanations: list[Explanation] = field(default_factory=list)
    departure: Departure | None = None
    """Set if the error is Vela's. `own` is then the stream against the source, on the stream's inputs."""
    stage_losses: dict[str, str] = field(default_factory=dict)
    """If the layer differs and runs in a target's stages: what each of them loses, by its name."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.own.largest_error <= self.allowed_error

    @property
    def explained_by(self) -> str:
        if self.departure is None:
            return ", ".join([*self.stage_losses, *(each.name for each in self.explanations)])
        if self.departure.cause is None:
            return "Vela, cause unknown"
        return "Vela's miscompilation" if self.departure.is_miscompiled else "Vela's rounding"


@dataclass
class OutputCheck(TensorCheck):
    """An output, as `Emulator.run` gives it."""

    rankings: Annotated[int, Field(exclude=True)] = 0
    agreeing_rankings: Annotated[int, Field(exclude=True)] = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.total.largest_error <= self.allowed_error

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top1_agreement(self) -> float:
        return self.agreeing_rankings / self.rankings if self.rankings else 1.0


@dataclass
class CheckResult(ComparisonResult):
    """A comparison with an oracle, layer by layer and at the outputs."""

    arithmetic: str | None
    oracle: OracleInfo
    samples: int
    tolerance: Tolerance
    layers: list[LayerCheck]
    outputs: list[OutputCheck]
    accuracy: dict[str, float] = field(default_factory=dict)
    """With labels: ours as "model", the oracle's, and each arithmetic's."""
    departures: list[Departure] = field(default_factory=list)
    """The layers in which Vela's program differs from the source model, whatever the oracle gives."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_miscompiled(self) -> Departure | None:
        """The first layer in which Vela's program is off by more than 1 LSB."""
        return next((each for each in self.departures if each.is_miscompiled), None)

    @property
    def status(self) -> str:
        outputs = [] if self.tolerance.layers_only and self.layers else self.outputs
        passes = [row.passed for row in self.layers] + [row.passed for row in outputs]
        return "match" if passes and all(passes) else "mismatch"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_exact(self) -> bool:
        return not any(row.total.differing for row in [*self.layers, *self.outputs])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_difference(self) -> LayerCheck | None:
        """The first layer that fails or, if none does, the first whose integers differ at all."""
        differing = [row for row in self.layers if row.own.differing and not row.dtype.is_float]
        return next(iter([row for row in self.layers if not row.passed] or differing), None)
