"""Compressed weights against coremltools, and weight files that are missing, damaged or elsewhere."""

import shutil
import struct

import numpy as np
import pytest

import npu_sim
from tests.formats.mil.programs import coremltools, save_package, save_text
from tests.support import MODELS

RNG = np.random.default_rng(3)
MASK = RNG.random((4, 6)) < 0.5


def reals(*shape):
    return RNG.standard_normal(shape).astype(np.float16)


def narrow(type_name, *shape, values=None):
    """An array that coremltools stores in this type, which may be smaller than a byte."""
    coremltools()
    from coremltools.converters.mil.mil import types

    type_ = types.string_to_builtin(type_name)
    low = 0 if type_.is_unsigned() else -(1 << type_.get_bitwidth() - 1)
    drawn = RNG.integers(low, low + (1 << type_.get_bitwidth()), shape) if values is None else values
    return drawn.astype(types.nptype_from_builtin(type_))


def packed(bits, count):
    return RNG.integers(0, 256, (bits * count + 7) // 8).astype(np.uint8)


def sparse(kind, **operands):
    def body(mb):
        mask, values = getattr(mb, kind)(**{name: make() for name, make in operands.items()})
        return mb.constexpr_sparse_to_dense(nonzero_data=values, mask=mask)

    return body


def mask():
    return narrow("uint1", values=MASK)


SHAPE = np.uint32([4, 6])
OLD = {
    "affine by channel": lambda mb: mb.constexpr_affine_dequantize(
        quantized_data=narrow("uint8", 4, 6), zero_point=narrow("uint8", 6), scale=reals(6), axis=1
    ),
    "affine": lambda mb: mb.constexpr_affine_dequantize(
        quantized_data=narrow("int8", 4, 6), zero_point=np.int8(-3), scale=np.float16(0.1), axis=0
    ),
    "sparse": lambda mb: mb.constexpr_sparse_to_dense(
        nonzero_data=reals(MASK.sum()), mask=np.packbits(MASK, bitorder="little"), shape=SHAPE
    ),
    "cast": lambda mb: mb.constexpr_cast(source_val=reals(4, 6), output_dtype="fp32"),
    **{
        f"{bits}-bit palette": lambda mb, bits=bits: mb.constexpr_lut_to_dense(
            indices=packed(bits, 24), lut=reals(1 << bits), shape=SHAPE
        )
        for bits in (1, 2, 4, 6, 8)
    },
}
NEW = {
    **{
        f"{bits}-bit grouped palette": lambda mb, bits=bits: mb.constexpr_lut_to_dense(
            indices=narrow(f"uint{bits}", 4, 5), lut=reals(2, 1, 1 << bits, 1)
        )
        for bits in (1, 2, 3, 4, 6, 8)
    },
    "vector palette": lambda mb: mb.constexpr_lut_to_dense(
        indices=narrow("uint2", 4, 6), lut=reals(1, 3, 4, 2), vector_axis=0
    ),
    "inline palette": lambda mb: mb.constexpr_lut_to_dense(indices=narrow("uint3", 3), lut=reals(1, 8, 1)),
    **{
        f"{name} blocks": lambda mb, name=name: mb.constexpr_blockwise_shift_scale(
            data=narrow(name, 4, 6), scale=reals(2, 3), offset=narrow(name, 2, 3)
        )
        for name in ("int4", "uint4", "int8", "uint8")
    },
    "palette of codes": lambda mb: mb.constexpr_lut_to_dense(
        indices=narrow("uint2", 4, 6),
        lut=mb.constexpr_blockwise_shift_scale(data=narrow("int8", 1, 1, 4, 1), scale=reals(1, 1, 1, 1)),
    ),
    "bit mask": lambda mb: mb.constexpr_sparse_to_dense(nonzero_data=reals(MASK.sum()), mask=mask()),
    "sparse palette": sparse(
        "constexpr_lut_to_sparse",
        indices_mask=mask,
        indices_nonzero_data=lambda: narrow("uint2", MASK.sum()),
        lut=lambda: reals(2, 1, 4, 1),
    ),
    "sparse blocks": sparse(
        "constexpr_sparse_blockwise_shift_scale",
        data_mask=mask,
        nonzero_data=lambda: narrow("int4", MASK.sum()),
        scale=lambda: reals(4, 2),
    ),
}


@pytest.mark.parametrize("name", [*OLD, *NEW])
def test_compressed_weights_expand_as_in_coremltools(name, tmp_path):
    opset, make, wanted = "iOS16" if name in OLD else "iOS18", (OLD | NEW)[name], []

    def body(mb, x):
        weights = make(mb)
        op = weights.op
        if name == "palette of codes":  # coremltools expands only one operation at a time.
            wanted.append(op.decompress(op.indices.val, op.lut.op.materialized_val_inference(), None))
        else:
            wanted.append(op.materialized_val_inference())
        return mb.add(x=mb.cast(x=weights, dtype="fp32"), y=x)

    inputs = {"x": np.zeros(1, np.float32)}
    path = save_package(tmp_path / "m.mlpackage", inputs, body, opset)
    (found,) = npu_sim.evaluate(npu_sim.load(path), inputs).values()
    np.testing.assert_array_equal(found, wanted[0].astype(np.float32))
    shutil.rmtree(path / "Data/com.apple.CoreML/weights")
    assert npu_sim.load(path).outputs[0].shape == found.shape


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(MODELS / "projection.mlmodelc", tmp_path / "copy.mlmodelc")


def test_a_model_without_weights_is_estimated_and_does_not_run(bundle):
    whole = npu_sim.Emulator(npu_sim.load(bundle), "reference-fp16").estimate()
    (bundle / "weights/weight.bin").unlink()
    model = npu_sim.load(bundle)
    emulator, x = npu_sim.Emulator(model, "reference-fp16"), np.zeros(model.inputs[0].shape)
    assert emulator.estimate().npu_cycles == whole.npu_cycles
    for attempt in (
        lambda: emulator.run({"x": x}),
        lambda: npu_sim.evaluate(model, {"x": x}),
        lambda: npu_sim.quantize(model, {"x": x[None]}),
    ):
        with pytest.raises(npu_sim.ModelError, match=r"weight\.bin is missing"):
            attempt()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:10], "less than its header"),
        (lambda data: data[:100], "lies outside the file"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:4] + b"\3" + data[5:], "it states 3"),
        (lambda data: data[:64] + b"\0" + data[65:], "not the marker"),
        (lambda data: data[:68] + b"\2" + data[69:], "type code 2"),
        (lambda data: data[:72] + struct.pack("<Q", 1 << 60) + data[80:], "needs 524,288"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_weight_file_is_named(bundle, damage, message):
    path = bundle / "weights/weight.bin"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(npu_sim.ModelError, match=rf"weight\.bin.*{message}"):
        npu_sim.load(bundle)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_weights_must_lie_inside_the_bundle(bundle, tmp_path, way):
    own, outside = bundle / "weights/weight.bin", tmp_path / "weight.bin"
    own.rename(outside)
    own.symlink_to(outside)
    stated = {"relative": "@model_path/../weight.bin", "absolute": str(outside)}
    text = (bundle / "model.mil").read_text()
    (bundle / "model.mil").write_text(
        text.replace("@model_path/weights/weight.bin", stated.get(way, "weights/weight.bin"))
    )
    with pytest.raises(npu_sim.ModelError, match="outside the bundle"):
        npu_sim.load(bundle)


def test_a_stage_of_a_pipeline_finds_the_shared_weights(bundle):
    (bundle / "model0").mkdir()
    text = (bundle / "model.mil").read_text().replace("@model_path/", "@model_path/../")
    (bundle / "model.mil").unlink()
    (bundle / "model0/model.mil").write_text(text)
    with pytest.raises(npu_sim.UnsupportedError, match=r"pipeline.*model0/model\.mil"):
        npu_sim.load(bundle)
    assert npu_sim.load(bundle / "model0/model.mil").graph.cannot_run is None


def test_a_huge_constant_is_refused_before_it_is_made(tmp_path):
    type_ = "tensor<fp16, [100000, 100000]>"
    blob = 'BLOBFILE(path = string("@model_path/w.bin"), offset = uint64(64))'
    with pytest.raises(npu_sim.LimitError):
        npu_sim.load(save_text(tmp_path, "", f"{type_} y = const()[val = {type_}({blob})];"))
