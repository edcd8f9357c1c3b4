"""Small transformers with seeded weights, and the outlier channels that training gives real ones."""

import numpy as np

import npu_sim
from npu_sim.formats.kit import activations, floats, movement, normalization, recurrent, weighted
from npu_sim.formats.kit.expression import Expr
from npu_sim.ir import DType, GraphBuilder

TOKENS, WIDTH, HEADS, WORDS = 12, 32, 2, 50
LOUD = [3, 17]
CAUSAL = np.tri(TOKENS, dtype=bool)
LOWEST = float(np.finfo(np.float32).min)


class _Layers:
    def __init__(self, builder, seed, loudness):
        self.builder, self.rng, self.loudness = builder, np.random.default_rng(seed), loudness

    def dense(self, name, x, made, after_norm=False):
        weights = self.rng.standard_normal((made, x.shape[-1])) / np.sqrt(x.shape[-1])
        if after_norm:
            weights[:, LOUD] /= self.loudness
        with self.builder.layer(name, "Linear"):
            return recurrent.linear(x, x.constant(weights), x.constant(self.rng.normal(0, 0.1, made)))

    def norm(self, name, x, is_loud=True):
        gain, bias = self.rng.uniform(0.7, 1.3, WIDTH), self.rng.normal(0, 0.1, WIDTH)
        if is_loud:
            gain[LOUD] *= self.loudness
            bias[LOUD] = self.loudness, -2 * self.loudness
        with self.builder.layer(name, "LayerNorm"):
            return normalization.standardize(x, [-1], 1e-5) * x.constant(gain) + x.constant(bias)

    def attention(self, name, x, mask):
        query, key, value = (
            self.dense(f"{name}/{part}", x, WIDTH, True).reshape(TOKENS, HEADS, -1).transpose(1, 0, 2)
            for part in "qkv"
        )
        with self.builder.layer(name, "Attention"):
            scores = weighted.batch_matmul(query, key.transpose(0, 2, 1)) * (WIDTH // HEADS) ** -0.5
            mixed = weighted.batch_matmul(floats.softmax(mask(scores)), value)
        return self.dense(f"{name}/out", mixed.transpose(1, 0, 2).reshape(TOKENS, WIDTH), WIDTH)

    def feed_forward(self, name, x):
        hidden = self.dense(f"{name}/up", x, 2 * WIDTH, True)
        with self.builder.layer(f"{name}/gelu", "Gelu"):
            hidden = activations.gelu(hidden)
        return self.dense(f"{name}/down", hidden, WIDTH)


def transformer(kind, loudness=40, blocks=2, seed=0):
    """`kind` is "bert" (tokens, padding, norm last), "gpt" (causal too, norm first) or "vit" (no mask)."""
    builder = GraphBuilder()
    layers = _Layers(builder, seed, loudness)
    if kind == "vit":
        x = layers.dense("patches", Expr(builder, builder.input("x", (TOKENS, 24), DType.FP32)), WIDTH)
    else:
        words, kept = (Expr(builder, builder.input(name, (TOKENS,), DType.INT32)) for name in ("ids", "mask"))
        x = movement.gather(words.constant(layers.rng.standard_normal((WORDS, WIDTH)), DType.FP32), words, 0)
        padding = (1 - kept.cast(DType.FP32)) * LOWEST

    def mask(scores):
        if kind == "gpt":
            scores = scores.where(scores.constant(CAUSAL, DType.BOOL), -1e4)
        return scores if kind == "vit" else scores + padding

    x = x + x.constant(layers.rng.normal(0, 0.3, x.shape))
    for at in range(blocks):
        if kind == "bert":
            x = layers.norm(f"{at}/first", x)
            quiet = x * x.constant(np.where(np.isin(np.arange(WIDTH), LOUD), 1 / loudness, 1))
            x = layers.norm(f"{at}/second", quiet + layers.attention(f"{at}/attention", x, mask), False)
            x = x + layers.feed_forward(f"{at}/mlp", x)
        else:
            x = x + layers.attention(f"{at}/attention", layers.norm(f"{at}/first", x), mask)
            x = x + layers.feed_forward(f"{at}/mlp", layers.norm(f"{at}/second", x))
    y = layers.norm("last", x, False)
    builder.rename(y.tensor, "y")
    return npu_sim.Model(builder.finish([y.tensor]))


def padding_masks(count, rng):
    return (np.arange(TOKENS) < rng.integers(2, TOKENS + 1, (count, 1))).astype(np.int32)


def samples_for(model, count, seed):
    rng = np.random.default_rng(seed)
    if len(model.inputs) == 1:
        return {"x": rng.standard_normal((count, *model.inputs[0].shape)).astype(np.float32)}
    return {"ids": rng.integers(0, WORDS, (count, TOKENS), np.int32), "mask": padding_masks(count, rng)}
