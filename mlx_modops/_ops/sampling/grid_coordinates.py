"""Maps normalized grid coordinates to pixel positions. It corresponds to grid_coordinates.h."""

import mlx.core as mx

from mlx_modops._ops._shared.sampler import clamp_values

PADDING_MODES = ("zeros", "border", "reflection")

# Beyond this many pixels from the border, every tap of a filter is out of bounds.
_MARGIN = 4


def unnormalize_coordinate(
    coordinate: mx.array,
    length: int,
    align_corners: bool,
    rounds_once: bool,
    reflects: bool = False,
) -> mx.array:
    """Map [-1, 1] to pixels. PyTorch's rounding determines ties and one-sided derivatives."""
    shifted, scale = coordinate + 1, (length - align_corners) / 2
    if not reflects:
        shifted = clamp_values(shifted, -1e6, 1e6)
    if align_corners:
        position = shifted * scale
    elif rounds_once:
        # Emulates an FMA: below 4096 pixels, the high 12 bits and the low bits multiply exactly.
        high_bits = mx.floor(mx.clip(mx.stop_gradient(shifted), -4, 4) * 2048) / 2048
        position = (high_bits * scale - 0.5) + (shifted - high_bits) * scale
    else:
        position = shifted * scale - 0.5
    return position if reflects else clamp_values(position, -_MARGIN, length + _MARGIN)


def apply_padding(
    position: mx.array, length: int, padding_mode: str, align_corners: bool
) -> mx.array:
    """Map `position` in bounds by `padding_mode`. The gradient on the border is zero."""
    if padding_mode == "zeros":
        return position
    if padding_mode == "reflection":
        lower_bound, period = 0 if align_corners else -0.5, 2 * max(1, length - align_corners)
        distance = mx.abs(position - lower_bound)
        remainder = distance - mx.floor(mx.stop_gradient(distance) / period) * period
        position = (
            mx.where(remainder > period - remainder, period - remainder, remainder) + lower_bound
        )
    return clamp_values(position, 0, length - 1)
