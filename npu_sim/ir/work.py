"""The classes of work that an operator can be, and the kind of engine that each is work for."""

from enum import Enum, StrEnum


class EngineKind(StrEnum):
    MAC_ARRAY = "mac_array"
    POOLING = "pooling"
    VECTOR = "vector"
    TABLE = "table"
    DMA = "dma"


class WorkClass(Enum):
    """Operators of one class run on the same hardware, at the same rate."""

    CONVOLUTION = EngineKind.MAC_ARRAY, "convolution"
    DEPTHWISE = EngineKind.MAC_ARRAY, "depthwise"
    MATMUL = EngineKind.MAC_ARRAY, "matmul"
    POOL = EngineKind.POOLING, "pool"
    MAX_POOL = EngineKind.POOLING, "max_pool"
    """A pool that only compares, so its result needs no scaling."""
    REDUCTION = EngineKind.POOLING, "reduction"
    NEAREST_RESIZE = EngineKind.POOLING, "nearest_resize"
    BILINEAR_RESIZE = EngineKind.POOLING, "bilinear_resize"
    SIMPLE = EngineKind.VECTOR, "simple"
    """Logic, comparisons, shifts, clamps, rescales and casts."""
    ADD = EngineKind.VECTOR, "add"
    MULTIPLY = EngineKind.VECTOR, "multiply"
    DIVIDE = EngineKind.VECTOR, "divide"
    """Quotients and roots, which an iterative divider finds digit by digit."""
    TRANSCENDENTAL = EngineKind.VECTOR, "transcendental"
    POWER = EngineKind.VECTOR, "power"
    """Two transcendental passes: a logarithm and then an exponential."""
    LOOKUP = EngineKind.TABLE, "lookup"
    COPY = EngineKind.DMA, "copy"
    REORDER = EngineKind.DMA, "reorder"
    """A copy that transposes or reverses."""
    VIEW = EngineKind.DMA, "view"
    """Only the addressing changes, so usually no data moves."""

    @property
    def engine(self) -> EngineKind:
        return self.value[0]

    @property
    def has_weights(self) -> bool:
        """Whether the second and third inputs are weights and a bias."""
        return self in (WorkClass.CONVOLUTION, WorkClass.DEPTHWISE)
