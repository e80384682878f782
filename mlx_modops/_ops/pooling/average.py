"""Average pooling."""

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis, check_resizable, parse_flag, parse_int
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.resampling.pooling import WindowMean
from mlx_modops._ops._shared.resample.op import create_resample_op
from mlx_modops._ops.pooling.max.functional import parse_pool_window


def parse_divisor(op: str, divisor_override: int | None) -> int | None:
    if divisor_override is None:
        return None
    divisor = parse_int(op, "divisor_override", divisor_override, minimum=-INDEX_LIMIT)
    if divisor == 0:
        raise ValueError(f"{op}: divisor_override must be None or an int other than 0, got 0")
    return divisor


def avg_pool(
    context: OpContext,
    /,
    input: mx.array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> mx.array:
    """The mean of each window over `(N | C | {spatial})` or `(| C | {spatial})`.

    Args:
        input: The array to pool.
        kernel_size: The window size. It, `stride` and `padding` take one int, or one for each axis.
        stride: The step between windows; by default, `kernel_size`.
        padding: Zero padding on both sides; at most half of `kernel_size`.
        ceil_mode: Whether the output size is rounded up, which includes a partial last window.
        count_include_pad: Whether the divisor includes the padded positions.
        divisor_override: The divisor of each window's sum, instead of its element count.
    """
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return run_cached_plan(_plan_avg_pool, context, (input,), *options)


def _plan_avg_pool(
    context: OpContext,
    input: mx.array,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Executor:
    op, layout, rank = context
    is_batched = context.is_batched(input)
    window = parse_pool_window(op, rank, kernel_size, stride, padding, 1, ceil_mode)
    includes_padding = parse_flag(op, "count_include_pad", count_include_pad)
    divisor = parse_divisor(op, divisor_override)
    batch_shape, channels, spatial = context.split_shape(input.shape)
    window.check_fits(op, spatial)
    if rank == 3 and any(n < size for n, size in zip(spatial, window.shape, strict=True)):
        raise ValueError(
            f"{op}: a window of {window.shape} does not fit an input of spatial size {spatial} "
            "before padding, as PyTorch requires in three dimensions; use a smaller kernel"
        )
    check_resizable(op, (*batch_shape, channels), spatial, window.get_output_shape(spatial))
    divisors = [divisor, *[None if divisor is None else 1] * (rank - 1)]
    matrices = tuple(
        WindowMean(n, axis.count_windows(n), axis, includes_padding, axis_divisor)
        for n, axis, axis_divisor in zip(spatial, window.axes, divisors, strict=True)
    )
    return layout.wrap_executor(
        create_resample_op(matrices).plan(layout.to_channels_last(input, is_batched)), is_batched
    )
