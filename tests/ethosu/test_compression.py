import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_sim.ethosu.compression import decode_fast, decode_standard
from npu_sim.ir import RuleError
from tests.support import package

# Between them these make Arm's encoder use palettes, zero runs, truncated and uncompressed codes.
DISTRIBUTIONS = {
    "nine bits": lambda rng, n: rng.integers(-255, 256, n),
    "bell": lambda rng, n: rng.normal(0, 20, n).round(),
    "narrow": lambda rng, n: rng.integers(-2, 3, n),
    "clustered": lambda rng, n: rng.choice(rng.integers(-127, 128, 16), n),
    "two values": lambda rng, n: rng.choice([-90, 31], n),
    "half pruned": lambda rng, n: rng.integers(-127, 128, n) * (rng.random(n) < 0.5),
    "nearly empty": lambda rng, n: rng.integers(-127, 128, n) * (rng.random(n) < 0.01),
    "zeros": lambda rng, n: np.zeros(n),
    "constant": lambda rng, n: np.full(n, -255),
    "outliers": lambda rng, n: rng.standard_cauchy(n).round(),
}


def encoded(names, count, seed):
    package("ethosu")
    from ethosu import mlw_codec

    rng = np.random.default_rng(seed)
    weights = np.concatenate([DISTRIBUTIONS[name](rng, count) for name in names]).clip(-255, 255)
    stream = mlw_codec.encode(weights.astype(int).tolist())
    assert mlw_codec.decode(stream) == weights.tolist()
    return weights, bytes(stream)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("count", [1, 13, 70_000])
def test_decodes_what_arms_codec_does(name, count):
    weights, stream = encoded([name], count, seed=count)
    np.testing.assert_array_equal(decode_standard(stream, count), weights)


@given(st.lists(st.sampled_from(list(DISTRIBUTIONS)), min_size=1, max_size=5), st.integers(1, 2000))
def test_follows_changes_of_palette_and_mode(names, count):
    weights, stream = encoded(names, count, seed=count)
    np.testing.assert_array_equal(decode_standard(stream, len(weights)), weights)


def test_a_truncated_stream_is_an_error_and_not_an_exit():
    weights, stream = encoded(["bell", "half pruned"], 300, seed=0)
    for length in range(len(stream.rstrip(b"\xff")) - 1):
        with pytest.raises(RuleError, match="weight"):
            decode_standard(stream[:length], len(weights))


@pytest.mark.parametrize("decode", [decode_standard, decode_fast])
def test_noise_gives_an_error_or_as_many_weights_as_asked(decode):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1000):
        try:
            assert decode(rng.bytes(rng.integers(200)), 150).shape == (150,)
        except RuleError:
            refused += 1
    assert refused > 100
