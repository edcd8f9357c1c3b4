"""States one layer by hand, in the stages of a target's own datapath."""

import copy
import dataclasses
import itertools
import numbers
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from npu_sim.errors import InputError, TargetError
from npu_sim.fixedpoint.accumulator import signed_range
from npu_sim.fixedpoint.datapath import MAIN_ENGINE, Datapath
from npu_sim.fixedpoint.interpolation import LookupTable, Slope
from npu_sim.fixedpoint.stages import PipelineStage, StageKind
from npu_sim.ir import DType, GraphBuilder, Tensor, ops, require
from npu_sim.ir.ops.staged import Conversion, operand_type
from npu_sim.ir.stage_chain import StageChain, engines_by_stage, operator_of
from npu_sim.model import Model
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target

_TYPES = {str(each): each for each in (DType.INT4, DType.INT8, DType.INT16, DType.INT32, DType.INT48)}
_RECORDS: dict[str, type[Conversion | Slope]] = {"conversion": Conversion, "below": Slope, "above": Slope}
_LISTS = ("kernel", "stride", "dilation", "pad", "reciprocals", "entries", *_RECORDS)
_OPTIONAL = ("conversion", "reciprocals", "end", "first_exponent")


class _Call(NamedTuple):
    method: str
    engine: str
    arguments: tuple[Any, ...]
    settings: dict[str, Any]


class LayerBuilder:
    """One pass of the input "x" through a target's engines, with every register given by hand.

    Start with `convolve`, `add_up` or any `stage`, go on with the stages that the value streams through, in
    their order, and end with `model`, whose output is "y". A value that a stage cannot hold raises
    ModelError, and leaves the layer as it was.
    """

    def __init__(
        self,
        target: Target | str | os.PathLike[str],
        shape: Sequence[int],
        dtype: DTypeLike,
        name: str = "layer",
    ) -> None:
        self.target = target if isinstance(target, Target) else load_target(target)
        if not self.target.datapath.has_stages:
            raise TargetError(f"{self.target.name} lists no datapath.stages to state a layer in")
        self._name, self._engines = name, engines_by_stage(self.target.datapath)
        self._input = tuple(map(int, shape)), _dtype(dtype)
        self._calls: list[_Call] = []
        self._model, self._ahead = self._build(self._calls)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the value so far."""
        return self._model.outputs[0].shape

    @property
    def stages(self) -> list[PipelineStage]:
        """Those that can come next."""
        return list(self._ahead)

    def convolve(
        self,
        weights: ArrayLike,
        stride: Sequence[int] = (1, 1),
        dilation: Sequence[int] = (1, 1),
        pad: Sequence[int] = (0, 0, 0, 0),
        pad_value: int = 0,
        weight_dtype: DTypeLike | None = None,
    ) -> Self:
        """Weights are [kernel, row, column, channel], of the input's type unless `weight_dtype` is given.

        `pad` is top, bottom, left and right.
        """
        dtype = self._input[1] if weight_dtype is None else _dtype(weight_dtype)
        window = {"stride": stride, "dilation": dilation, "pad": pad, "pad_value": pad_value}
        return self._then("convolve", MAIN_ENGINE, (np.array(weights), dtype), window)

    def add_up(self) -> Self:
        """Add the values along the last axis in the array's accumulator, one addition for each."""
        return self._then("add_up", MAIN_ENGINE, (), {})

    def stage(self, name: str, **settings: Any) -> Self:
        """Use the stage of this name. docs/targets.md lists the settings of each kind.

        An `operand` is an integer for the layer, or an array with a value for each channel or element. It may
        also be (name, dtype), which adds an input of that name to the model, with a value for each element.
        """
        if name not in self._engines:
            raise InputError(f"{self.target.name} has no stage '{name}', only: {', '.join(self._engines)}")
        return self._then("stage", self._engines[name], (name,), settings)

    def store(self, dtype: DTypeLike) -> Self:
        """Pass the stages that are left before any pool, and saturate the value to a type of memory.

        It is for stages that do not end in a converter.
        """
        return self._then("store", MAIN_ENGINE, (_dtype(dtype),), {})

    def model(self) -> Model:
        if not self._calls:
            raise InputError(f"{self._name} does nothing yet: convolve, or use a stage")
        return self._model

    def _then(self, method: str, engine: str, arguments: tuple[Any, ...], settings: dict[str, Any]) -> Self:
        if self._calls and method not in ("stage", "store"):
            raise InputError(f"{method} must be a layer's first step")
        dtype, types = self._input[1], self.target.support.types
        if method != "add_up" and not self._calls and str(dtype) not in types:
            raise InputError(f"{self.target.name} reads {', '.join(types)}, not {dtype}")
        calls = [*self._calls, _Call(method, engine, arguments, copy.deepcopy(settings))]
        self._model, self._ahead = self._build(calls)
        self._calls = calls
        return self

    def _build(self, calls: Sequence[_Call]) -> tuple[Model, list[PipelineStage]]:
        """Each step builds the graph afresh, so a refused step changes nothing and a model never changes."""
        datapath, builder = self.target.datapath, GraphBuilder(self._name)
        source = builder.input("x", *self._input)
        if not calls:
            stages = [
                each
                for name in dict.fromkeys(self._engines.values())
                for each in datapath.of_engine(name).stages
            ]
            return Model(builder.finish([source])), stages
        first, engine = calls[0][:2]
        chain = StageChain(builder, datapath, engine, source)
        with builder.layer(self._name, {"convolve": "CONV2D", "add_up": "SUM"}.get(first, "STAGES")):
            for method, _, arguments, settings in calls:
                if method == "convolve":
                    weights = _constant(builder, "weights", *arguments)
                    chain.convolve(weights, **_settings(settings))
                elif method == "add_up":
                    chain.add_up()
                elif method == "store":
                    _store(chain, engine, datapath, *arguments)
                else:
                    _use(builder, chain, arguments[0], settings)
        builder.rename(chain.value, "y")
        return Model(builder.finish([chain.value])), [stage for _, stage in chain.ahead]


def _store(chain: StageChain, first_engine: str, datapath: Datapath, dtype: DType) -> None:
    def is_step(slot: tuple[str, PipelineStage]) -> bool:
        return slot[1].kind != StageKind.POOL

    stream = list(datapath.stream_from(first_engine))
    require(stream, f"engine '{first_engine}' has no stages")
    engine = (list(itertools.takewhile(is_step, stream)) or stream)[-1][0]
    write = PipelineStage("output", StageKind.CONVERT, max_shift=0, operand_bits=2, offset_bits=0)
    chain.ahead.insert(len(list(itertools.takewhile(is_step, chain.ahead))), (engine, write))
    chain.use(write.name, dtype=dtype)


def _use(builder: GraphBuilder, chain: StageChain, name: str, given: dict[str, Any]) -> None:
    stage, settings = chain.stage_named(name), dict(given)
    kind = operator_of(stage)
    known = {each.name: each for each in dataclasses.fields(kind) if each.name not in ("engine", "stage")}
    for key in settings:
        require(key in known, f"stage '{name}' has no setting '{key}', only: {', '.join(known) or 'none'}")
    operands = []
    if issubclass(kind, ops.OperandStage):
        settings.setdefault("operand", 1 if kind is ops.StageMultiply else 0)
        if isinstance(settings["operand"], tuple | list | np.ndarray):
            operands.append(_operand(builder, stage, settings.pop("operand"), chain.value))
    for key, field in known.items():
        require(key in settings or field.default is not dataclasses.MISSING, f"stage '{name}' needs '{key}'")
    chain.use(name, *operands, **_settings(settings))


def _operand(builder: GraphBuilder, stage: PipelineStage, operand: Any, value: Tensor) -> Tensor:
    if isinstance(operand, tuple) and operand and isinstance(operand[0], str):
        name, dtype = operand
        require(name not in ("x", "y"), f"an operand cannot be named '{name}'")
        return builder.input(name, value.shape, _dtype(dtype))
    values = np.asarray(operand)
    values = values.reshape((1,) * (value.type.rank - values.ndim) + values.shape)
    # Memory holds the operand in its own type, if that is narrower than the stage's.
    bits = min(stage.operand_bits, 8 * values.itemsize + (values.dtype.kind == "u"))
    return _constant(builder, f"{stage.name}_operand", values, operand_type(bits), bits)


def _constant(
    builder: GraphBuilder, name: str, values: np.ndarray, dtype: DType, bits: int | None = None
) -> Tensor:
    require(values.dtype.kind in "iu", f"{name} must be integers, not {values.dtype}")
    require(values.size, f"{name} must not be empty")
    low, high = signed_range(bits or dtype.bits)
    for value in (int(values.min()), int(values.max())):
        require(low <= value <= high, f"{name} must be from {low} to {high}, not {value}")
    return builder.constant(values, dtype, name)


def _setting(name: str, value: Any) -> Any:
    """A setting in the hashable form that an operator holds. A float is refused, not cut."""
    if name == "function" or (value is None and name in _OPTIONAL):
        return value
    if name == "dtype":
        return _dtype(value)
    if name == "tables":
        are_tables = isinstance(value, Sequence) and all(isinstance(each, LookupTable) for each in value)
        require(are_tables, "tables must be a list of LookupTables")
        return tuple(LookupTable(**_settings(vars(table))) for table in value)
    if name not in _LISTS:
        require(isinstance(value, numbers.Integral), f"{name} must be whole, not {value!r}")
        return int(value)
    values = np.asarray(value)
    require(values.ndim == 1 and values.dtype.kind in "iu", f"{name} must be a list of whole numbers")
    if record := _RECORDS.get(name):
        require(len(values) == len(record._fields), f"{name} must be ({', '.join(record._fields)})")
        return record(*values.tolist())
    return tuple(values.tolist())


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    return {name: _setting(name, value) for name, value in given.items()}


def _dtype(dtype: Any) -> DType:
    name = str(dtype) if isinstance(dtype, str | DType) else np.dtype(dtype).name
    if name not in _TYPES:
        raise InputError(f"a type must be one of {', '.join(_TYPES)}, not {name}")
    return _TYPES[name]
