"""The oracles by name."""

from pathlib import Path

from npu_sim.check.oracles.base import Oracle
from npu_sim.errors import InputError
from npu_sim.model import Model

_LITERT_KERNELS = {
    "litert": "xnnpack",
    "litert-reference": "reference",
    "litert-optimised": "optimised",
    "litert-optimized": "optimised",
    "litert-xnnpack": "xnnpack",
    "xnnpack": "xnnpack",
}
_ONNXRUNTIME_LEVELS = {
    "onnxruntime": None,
    **{f"onnxruntime-{level}": level for level in ("none", "basic", "extended", "all")},
}
NAMES = (
    "tosa-ref",
    "tflm",
    "litert",
    "litert-reference",
    "litert-optimised",
    "tflite-runtime",
    "onnxruntime",
)


def open_oracle(name: str, model: Model, python: Path | None = None) -> Oracle:
    """`python` is the interpreter that has tflite-runtime."""
    if name == "tosa-ref":
        from npu_sim.check.oracles.tosa_ref import TosaReference

        return TosaReference(model)
    if name in _ONNXRUNTIME_LEVELS:
        from npu_sim.check.oracles.onnx_runtime import OnnxRuntime

        return OnnxRuntime(model, _ONNXRUNTIME_LEVELS[name])
    from npu_sim.check.oracles.tflite import LiteRT, TfliteMicro, TfliteRuntime

    if name in ("tflm", "tflite-micro"):
        return TfliteMicro(model)
    if name == "tflite-runtime":
        return TfliteRuntime(model, python)
    if name in _LITERT_KERNELS:
        return LiteRT(model, _LITERT_KERNELS[name])
    raise InputError(f"there is no oracle or folder '{name}'; the oracles are {', '.join(NAMES)}")
