"""Reference implementation of deformable convolution in MLX ops, one tap at a time."""

from functools import lru_cache, partial

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.window import Shape, Window
from mlx_modops._ops._shared.bias import add_bias, compute_bias_gradient
from mlx_modops._ops._shared.sampler import compute_linear_taps, gather_weighted_sum


@lru_cache(CACHE_SIZE)
def create_differentiable(window: Window) -> Differentiable:
    """`compute_output`, with a backward pass that holds only one tap's samples in memory."""
    compute = partial(compute_output, window)
    return Differentiable(
        compute,
        compute,
        {(0, 1, 2, 3): partial(_compute_gradients, window), (4,): compute_bias_gradient},
    )


def get_output_shape(input: mx.array, weight: mx.array, window: Window) -> Shape:
    return (input.shape[0], *window.get_output_shape(input.shape[1:-1]), weight.shape[0])


def compute_output(
    window: Window,
    input: mx.array,
    offset: mx.array,
    mask: mx.array | None,
    weight: mx.array,
    bias: mx.array | None,
) -> Arrays:
    arrays = _cast_to_float32(input, offset, weight, mask)
    total = _convolve_tap(window, 0, *arrays)
    for tap in range(1, window.tap_count):
        total = total + _convolve_tap(window, tap, *arrays)
    return [add_bias(total, bias, input.dtype)]


def _compute_gradients(
    window: Window,
    cotangent: mx.array,
    saved: Arrays,
    input: mx.array,
    offset: mx.array,
    mask: mx.array | None,
    weight: mx.array,
    bias: mx.array | None,
) -> Arrays:
    arrays = _cast_to_float32(input, offset, weight, mask)
    totals = [mx.zeros_like(array) for array in arrays]
    for tap in range(window.tap_count):
        # Serialize the taps. MLX would otherwise hold all of them in memory at once.
        serialized = mx.depends(arrays, [cotangent, *totals])
        _, terms = mx.vjp(partial(_convolve_tap, window, tap), [*serialized], [cotangent])
        totals = [total + term for total, term in zip(totals, terms, strict=True)]
    input_gradient, offset_gradient, weight_gradient = totals[:3]
    # Without a mask, the third result is ignored.
    return [input_gradient, offset_gradient, totals[-1], weight_gradient]


def _cast_to_float32(*arrays: mx.array | None) -> list[mx.array]:
    return [array.astype(mx.float32) for array in arrays if array is not None]


def _convolve_tap(
    window: Window,
    tap: int,
    input: mx.array,
    offset: mx.array,
    weight: mx.array,
    mask: mx.array | None = None,
) -> mx.array:
    """The contribution of one tap to the output."""
    shape = get_output_shape(input, weight, window)
    tap_offsets = mx.unflatten(offset, -1, (-1, window.tap_count, 2))[..., tap, :]
    rows, columns = (
        mx.arange(out_length) * axis.stride + (position * axis.dilation - axis.low)
        for axis, out_length, position in zip(
            window.axes, shape[1:3], divmod(tap, window.shape[1]), strict=True
        )
    )
    y, x = rows[:, None, None] + tap_offsets[..., 0], columns[:, None] + tap_offsets[..., 1]
    values = _sample_bilinear(mx.unflatten(input, -1, (y.shape[-1], -1)), y, x)
    if mask is not None:
        values = values * mx.unflatten(mask, -1, (-1, window.tap_count, 1))[..., tap, :]
    group_in = weight.shape[-1]
    groups = input.shape[-1] // group_in
    left = values.reshape(-1, groups, group_in).swapaxes(0, 1)
    right = weight.flatten(1, -2)[:, tap].reshape(groups, -1, group_in).swapaxes(1, 2)
    return (left @ right).swapaxes(0, 1).reshape(shape)


def _sample_bilinear(images: mx.array, y: mx.array, x: mx.array) -> mx.array:
    total = gather_weighted_sum(images, [compute_linear_taps(y), compute_linear_taps(x)])
    # At least one pixel out of bounds, the sample is already zero unless inf made it NaN. Masking
    # only nonzero values preserves torchvision's coordinate gradient at exactly -1.
    is_outside = (y <= -1) | (y >= images.shape[1]) | (x <= -1) | (x >= images.shape[2])
    is_zero = is_outside & ~(mx.isnan(y) | mx.isnan(x))
    return mx.where(is_zero[..., None] & (total != 0), 0, total)
