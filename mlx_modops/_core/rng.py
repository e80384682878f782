"""Dropout's counter-based RNG: hash(seed, counter) decides whether an element is dropped."""

import math
from collections.abc import Sequence

import mlx.core as mx

# Seeds and hashes keep their top 24 bits, which float32 holds exactly.
_RANGE = 2**24
_MULTIPLIERS = (0x9E3779B1, 0x85EBCA77, 0x7FEB352D, 0x846CA68B)


def get_random_key() -> mx.array:
    """This thread's key. An assignment to its elements sets the random state."""
    key: mx.array = mx.random.state[0]  # type: ignore[index]
    return key


def generate_seeds(shape: Sequence[int]) -> mx.array:
    """Random uint32, from MLX's global random state."""
    # MLX generates raw bits only from an explicit key, and its other samplers take several more
    # launches. So an unevaluated sampler advances the global state, and that state is the key. The
    # next sampler splits it too, and may get the same bits, but seeds are hashed before use.
    mx.random.permutation(2)
    count = math.prod(shape)
    key = mx.stop_gradient(get_random_key())
    pairs = mx.random.split(key, -(-count // 2))
    return (pairs.flatten()[:count] if count % 2 else pairs).reshape(shape)


def compute_drop_threshold(p: float) -> int:
    """The lowest 24-bit hash for which an element is kept, at drop probability `p`."""
    return round(p * _RANGE)


def compute_keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0


def compute_dropout_factors(p: float, seeds: mx.array, count: int) -> mx.array:
    """`count` float32 factors for each seed, along a new last axis, equal to those of rng.h."""
    first, second, third, fourth = (mx.array(each, mx.uint32) for each in _MULTIPLIERS)
    starts = (mx.stop_gradient(seeds) >> 8)[..., None] * first
    hashes = starts + mx.arange(count, dtype=mx.uint32) * second
    hashes = (hashes ^ hashes >> 16) * third
    hashes = (hashes ^ hashes >> 15) * fourth
    return (hashes >> 8 >= compute_drop_threshold(p)) * mx.array(compute_keep_scale(p), mx.float32)
