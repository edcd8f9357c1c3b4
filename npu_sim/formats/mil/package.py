"""Reads the protobuf program of an `.mlpackage`, with coremltools' message classes."""

import json
import logging
from pathlib import Path
from typing import Any

from npu_sim import files
from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.extras import import_extra
from npu_sim.formats.mil.program import (
    Argument,
    Blob,
    Flexibility,
    Function,
    Literal,
    MilBlock,
    MilOperation,
    MilProgram,
    ValueType,
    Variable,
)
from npu_sim.formats.mil.weights import inside
from npu_sim.ir import Shape

_COLOUR_SPACES = (20, 30)
"""RGB and BGR; the others have one channel."""


def root_model(bundle: Path) -> Path:
    manifest = bundle / "Manifest.json"
    try:
        listing = json.loads(files.read_text(manifest, ModelError))
        return inside(
            bundle, bundle / "Data" / listing["itemInfoEntries"][listing["rootModelIdentifier"]]["path"]
        )
    except (ValueError, LookupError, TypeError, RecursionError) as cause:
        raise ModelError(f"{manifest} does not name the package's model ({cause!r})") from cause


def parse_model(path: Path) -> MilProgram:
    from google.protobuf.message import DecodeError

    try:
        model = _messages().Model.FromString(files.read_bytes(path, ModelError))
    except (DecodeError, UnicodeDecodeError) as cause:
        raise ModelError(f"{path} is damaged: {cause}") from cause
    kind = model.WhichOneof("Type")
    if kind != "mlProgram":
        raise UnsupportedError(f"{path} holds {kind or 'no model'}; only an ML program can be read")
    described = {each.name: each for each in model.description.functions}
    functions = {}
    for name, function in sorted(model.mlProgram.functions.items()):
        if function.opset not in function.block_specializations:
            raise ModelError(f"{path}: function '{name}' has no body for its opset '{function.opset}'")
        body = _block(function.block_specializations[function.opset], function.inputs)
        functions[name] = Function(body, _flexibility(described.get(name, model.description).input))
    return MilProgram(functions, model.description.defaultFunctionName or "main")


def _messages() -> Any:
    """On import, coremltools logs each native library that it lacks. None is needed here."""
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return import_extra("coremltools.proto.Model_pb2", "coreml")
    finally:
        logger.setLevel(level)


def _block(block: Any, inputs: Any) -> MilBlock:
    return MilBlock(_variables(inputs), list(map(_operation, block.operations)), list(block.outputs))


def _operation(operation: Any) -> MilOperation:
    return MilOperation(
        operation.type,
        _variables(operation.outputs),
        {name: _argument(argument) for name, argument in operation.inputs.items()},
        {name: _literal(value) for name, value in operation.attributes.items()},
        [_block(block, block.inputs) for block in operation.blocks],
    )


def _variables(declared: Any) -> list[Variable]:
    return [Variable(each.name, _type(each.type)) for each in declared]


def _argument(argument: Any) -> Argument:
    items = tuple(
        _literal(item.value) if item.HasField("value") else item.name for item in argument.arguments
    )
    return items[0] if len(items) == 1 else items


def _type(message: Any) -> ValueType:
    kind = message.WhichOneof("type") or "unknown"
    if kind == "stateType":
        wrapped = _type(message.stateType.wrappedType)
        return ValueType(wrapped.element, wrapped.shape, is_state=True)
    if kind != "tensorType":
        return ValueType(kind.removesuffix("Type"))
    tensor = message.tensorType
    known = tensor.DESCRIPTOR.fields_by_name["dataType"].enum_type.values_by_number.get(tensor.dataType)
    element = known.name.lower().replace("bfloat", "bf").replace("float", "fp") if known else "unknown"
    return ValueType(
        element, tuple(d.constant.size if d.HasField("constant") else None for d in tensor.dimensions)
    )


def _literal(value: Any) -> Literal:
    if value.HasField("blobFileValue"):
        return Literal(_type(value.type), Blob(value.blobFileValue.fileName, value.blobFileValue.offset))
    tensor = value.immediateValue.tensor
    field = tensor.WhichOneof("value")
    content = getattr(tensor, field).values if field else ()
    return Literal(_type(value.type), content if isinstance(content, bytes) else tuple(content))


def _flexibility(features: Any) -> Flexibility:
    """Where several inputs enumerate their shapes, those at the same position go together."""
    defaults, listed, ranges = {}, {}, {}
    for feature in features:
        is_image = feature.type.HasField("imageType")
        default, listed[feature.name], limits = (
            _image_shapes(feature.type.imageType) if is_image else _array_shapes(feature.type.multiArrayType)
        )
        defaults[feature.name] = default
        if limits:
            ranges[feature.name] = limits
    enumerated = [
        {name: shapes[min(position, len(shapes) - 1)] for name, shapes in listed.items() if shapes}
        for position in range(max(map(len, listed.values()), default=0))
    ]
    return Flexibility(defaults, enumerated, ranges)


_Shapes = tuple[Shape, list[Shape], list[tuple[int, int]]]
"""The default, the enumerated shapes, and each axis's range."""


def _array_shapes(array: Any) -> _Shapes:
    listed = [tuple(each.shape) for each in array.enumeratedShapes.shapes]
    return tuple(array.shape), listed, [(r.lowerBound, r.upperBound) for r in array.shapeRange.sizeRanges]


def _image_shapes(image: Any) -> _Shapes:
    leading = (1, 3 if image.colorSpace in _COLOUR_SPACES else 1)
    listed: list[Shape] = [(*leading, size.height, size.width) for size in image.enumeratedSizes.sizes]
    sides = (image.imageSizeRange.heightRange, image.imageSizeRange.widthRange)
    limits = [*((n, n) for n in leading), *((side.lowerBound, side.upperBound) for side in sides)]
    return (*leading, image.height, image.width), listed, limits if image.HasField("imageSizeRange") else []
