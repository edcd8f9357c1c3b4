"""Activation functions. Those of several steps are computed in fp32."""

from npu_sim.formats.kit import activations, floats
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.normalization import per_channel
from npu_sim.formats.kit.registry import Trait, choice
from npu_sim.formats.mil.arguments import lowers

lowers("relu")(activations.relu)
lowers("relu6")(lambda x: x.clamp(0, 6))
lowers("silu", traits=Trait.IN_FP32)(lambda x: x * activations.sigmoid(x))
lowers("elu", traits=Trait.IN_FP32)(activations.elu)
lowers("sigmoid_hard", traits=Trait.IN_FP32)(activations.hard_sigmoid)
lowers("softplus", traits=Trait.IN_FP32)(activations.softplus)
lowers("softsign", traits=Trait.IN_FP32)(activations.softsign)

_GELUS = {
    "EXACT": activations.gelu,
    "TANH_APPROXIMATION": activations.gelu_by_tanh,
    "SIGMOID_APPROXIMATION": lambda x: x * activations.sigmoid(x * 1.702),
}


@lowers("clip")
def _clip(x: Expr, alpha: float, beta: float) -> Expr:
    return x.clamp(alpha, beta)


@lowers("threshold")
def _threshold(x: Expr, alpha: float) -> Expr:
    return x.clamp(low=alpha)


@lowers("thresholded_relu")
def _thresholded_relu(x: Expr, alpha: Expr) -> Expr:
    return x.constant(0).where(x < alpha, x)


@lowers("leaky_relu")
def _leaky_relu(x: Expr, alpha: Expr | None = None) -> Expr:
    return floats.leaky_relu(x, alpha or 0.01)


@lowers("clamped_relu")
def _clamped_relu(x: Expr, alpha: Expr, beta: float) -> Expr:
    return _leaky_relu(x, alpha).clamp(high=beta)


@lowers("prelu")
def _prelu(x: Expr, alpha: Expr) -> Expr:
    return _leaky_relu(x, per_channel(alpha, x))


@lowers("gelu", traits=Trait.IN_FP32)
def _gelu(x: Expr, mode: str = "EXACT") -> Expr:
    return choice(_GELUS, mode, "mode")(x)


@lowers("linear_activation", traits=Trait.IN_FP32)
def _linear_activation(x: Expr, alpha: float, beta: float = 0.0) -> Expr:
    return x * alpha + beta


@lowers("scaled_tanh", traits=Trait.IN_FP32)
def _scaled_tanh(x: Expr, alpha: float = 1.0, beta: float = 1.0) -> Expr:
    return activations.tanh(x * beta) * alpha


@lowers("softplus_parametric", traits=Trait.IN_FP32)
def _softplus_parametric(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    return activations.softplus(x * per_channel(beta, x)) * per_channel(alpha, x)


@lowers("softmax", traits=Trait.IN_FP32)
def _softmax(x: Expr, axis: int = -1) -> Expr:
    return floats.softmax(x, axis)
