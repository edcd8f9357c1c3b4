"""The tables of ExecuTorch's two FlatBuffers, as far as they bear on a method's results."""

from npu_sim.formats.tosa.fields import (
    BOOL,
    BYTES,
    IGNORED,
    INT32,
    INTS,
    STRING,
    UINT8,
    UINT32,
    UINT64,
    Enum,
    Field,
    FlatTable,
    Scalar,
    Union,
    Vector,
)

PROGRAM_IDENTIFIER = b"ET12"
BUNDLE_IDENTIFIER = b"BP08"

_INT64 = Scalar("q", "Int64")
_FLOAT64 = Scalar("d", "Float64")


def _one_of(**tables: Field) -> FlatTable:
    """A table that holds one union, whose members are given in the order of their numbers."""
    return FlatTable(item_type=Enum(" ".join(tables), "B", "Uint8", "NONE"), item=Union(tables))


_INT, _BOOL, _DOUBLE = (FlatTable(value=kind) for kind in (_INT64, BOOL, _FLOAT64))

VALUE = _one_of(
    Null=FlatTable(),
    Int=_INT,
    Bool=_BOOL,
    Double=_DOUBLE,
    Tensor=FlatTable(
        scalar_type=UINT8,
        storage_offset=INT32,
        sizes=INTS,
        dim_order=BYTES,
        requires_grad=BOOL,
        data_buffer_idx=UINT32,
        allocation_info=FlatTable(memory_id=UINT32, offset_low=UINT32, offset_high=UINT32),
        layout=UINT8,
        shape_dynamism=UINT8,
        extra_tensor_info=FlatTable(mutable_data_segments_idx=UINT64, name=STRING, location=UINT8),
    ),
    String=FlatTable(value=STRING),
    IntList=FlatTable(value=Vector(_INT64)),
    DoubleList=FlatTable(value=Vector(_FLOAT64)),
    BoolList=FlatTable(value=Vector(BOOL)),
    TensorList=FlatTable(value=INTS),
    OptionalTensorList=FlatTable(value=INTS),
)

INSTRUCTION = _one_of(
    KernelCall=FlatTable(index=INT32, args=INTS),
    DelegateCall=FlatTable(index=INT32, args=INTS),
    MoveCall=FlatTable(source=INT32, destination=INT32),
    JumpFalseCall=FlatTable(condition=INT32, destination=INT32),
    FreeCall=FlatTable(value=INT32),
)

METHOD = FlatTable(
    name=STRING,
    container_meta_type=IGNORED,
    values=Vector(VALUE),
    inputs=INTS,
    outputs=INTS,
    chains=Vector(FlatTable(inputs=INTS, outputs=INTS, instructions=Vector(INSTRUCTION))),
    operators=Vector(FlatTable(name=STRING, overload=STRING)),
    delegates=Vector(
        FlatTable(
            id=STRING,
            processed=FlatTable(location=UINT8, index=UINT32),
            compile_specs=Vector(FlatTable(key=STRING, value=BYTES)),
        )
    ),
    non_const_buffer_sizes=Vector(_INT64),
)

_SUBSEGMENTS = FlatTable(segment_index=UINT32, offsets=Vector(UINT64))

PROGRAM = FlatTable(
    version=UINT32,
    execution_plan=Vector(METHOD),
    constant_buffer=Vector(FlatTable(data=BYTES)),
    backend_delegate_data=Vector(FlatTable(data=BYTES)),
    segments=Vector(FlatTable(offset=UINT64, size=UINT64)),
    constant_segment=_SUBSEGMENTS,
    mutable_data_segments=Vector(_SUBSEGMENTS),
    named_data=Vector(FlatTable(key=STRING, segment_index=UINT32)),
)

BUNDLED_VALUE = _one_of(
    Tensor=FlatTable(scalar_type=UINT8, sizes=INTS, data=BYTES, dim_order=BYTES),
    Int=_INT,
    Bool=_BOOL,
    Double=_DOUBLE,
)

BUNDLE = FlatTable(
    version=UINT32,
    method_test_suites=Vector(
        FlatTable(
            method_name=STRING,
            test_cases=Vector(
                FlatTable(inputs=Vector(BUNDLED_VALUE), expected_outputs=Vector(BUNDLED_VALUE))
            ),
        )
    ),
    program=BYTES,
)
