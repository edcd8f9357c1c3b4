"""Normalisations."""

from npu_sim.formats.kit import normalization
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.normalization import per_channel, scaled, standardize
from npu_sim.formats.kit.registry import Trait
from npu_sim.formats.mil.arguments import Ints, lowers
from npu_sim.ir import ops


@lowers("batch_norm", traits=Trait.IN_FP32)
def _batch_norm(
    x: Expr,
    mean: Expr,
    variance: Expr,
    gamma: Expr | None = None,
    beta: Expr | None = None,
    epsilon: float = 1e-5,
) -> Expr:
    gain, bias = gamma or x.constant(1), beta or x.constant(0)
    return scaled(x, *normalization.batch_norm_terms(x, gain, bias, mean, variance, epsilon))


@lowers("instance_norm", traits=Trait.IN_FP32)
def _instance_norm(
    x: Expr, gamma: Expr | None = None, beta: Expr | None = None, epsilon: float = 1e-5
) -> Expr:
    standard = standardize(x, range(2, x.rank), epsilon)
    return scaled(standard, gamma and per_channel(gamma, x), beta and per_channel(beta, x))


@lowers("layer_norm", traits=Trait.IN_FP32)
def _layer_norm(
    x: Expr,
    axes: Ints | None = None,
    gamma: Expr | None = None,
    beta: Expr | None = None,
    epsilon: float = 1e-5,
) -> Expr:
    over = range(x.rank) if axes is None else list(map(x.axis, axes))
    shape = [extent if axis in over else 1 for axis, extent in enumerate(x.shape)]
    return scaled(
        standardize(x, over, epsilon), gamma and gamma.reshape(*shape), beta and beta.reshape(*shape)
    )


@lowers("l2_norm", traits=Trait.IN_FP32)
def _l2_norm(x: Expr, epsilon: float = 1e-6) -> Expr:
    return x * ((x * x).reduce(ops.ReduceSum, [-3, -2, -1]) + epsilon).map(ops.Rsqrt())


lowers("local_response_norm", traits=Trait.IN_FP32)(normalization.local_response_norm)
