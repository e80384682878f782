"""Masks floats through integer views, which on the CPU is many times faster than `mx.where`."""

import mlx.core as mx


def view_as_bits(values: mx.array) -> mx.array:
    return values.view(mx.uint32 if values.itemsize == 4 else mx.uint16)


def apply_bit_mask(values: mx.array, mask: mx.array) -> mx.array:
    """`values` where the bytes of `mask` are 1, and zeros where they are 0, even for NaN."""
    return (view_as_bits(values) * mask).view(values.dtype)
