"""The host CPU: its clock, its driver, and what each kernel of its library costs."""

from typing import Literal, Self

from pydantic import model_validator

from npu_sim.target.fields import Duration, Rate, Section, Size
from npu_sim.target.measured import Validation

FORMULA_FIELDS = ("call_cycles", "cycles_per_element", "cycles_per_mac")
"""The one formula that prices every operator on a host without `kernels`."""


class Kernel(Section):
    """A kernel's rates, in CPU cycles."""

    per_element: Duration = 0
    """For each result of a product, each value that a pool reads, or each of the largest tensor's."""
    per_mac: Duration = 0
    per_tap: Duration = 0
    """For each pixel that a convolution copies into a patch (im2col). A 1x1 kernel copies none."""
    measured: bool = False


class Kernels(Section):
    """A kernel library on one kind of CPU."""

    call_cycles: Rate
    int16_factor: Rate
    """How much longer a product takes with 16-bit activations."""
    cache_bytes: Size
    cached_factor: Rate
    """The share of its time that a convolution takes if its input and result fit `cache_bytes` together."""
    convolution: Kernel
    depthwise: Kernel
    fully_connected: Kernel
    transpose_convolution: Kernel
    matmul: Kernel
    float_product: Kernel
    average_pool: Kernel
    max_pool: Kernel
    mean: Kernel
    reduce: Kernel
    add: Kernel
    subtract: Kernel
    multiply: Kernel
    compare: Kernel
    relu: Kernel
    leaky_relu: Kernel
    hard_swish: Kernel
    tanh: Kernel
    logistic: Kernel
    softmax: Kernel
    transcendental: Kernel
    elementwise: Kernel
    resize: Kernel
    copying: Kernel
    pad: Kernel | None = None
    """Left out, padding costs what copying does."""
    transpose: Kernel
    quantize: Kernel
    vector_quantize: Kernel
    """ExecuTorch's Cortex-M backend converts floats in either direction with vector instructions."""
    dequantize: Kernel
    validation: Validation | None = None

    def kernel(self, name: str) -> Kernel:
        return getattr(self, name) or self.copying


class Host(Section):
    clock_mhz: Rate
    kernels: Kernels | None = None
    cycles_per_mac: Rate | None = None
    cycles_per_element: Rate | None = None
    call_cycles: Rate | None = None
    driver_overhead_us: Duration = 0
    runtime: Literal["tflite-micro", "litert"] = "tflite-micro"
    """What runs a TFLite model on the host of an Ethos-U."""

    @model_validator(mode="after")
    def _prices_operators(self) -> Self:
        missing = [name for name in FORMULA_FIELDS if getattr(self, name) is None]
        if missing and not self.kernels:
            raise ValueError(f"name a library in kernels, or else give {', '.join(missing)}")
        return self
