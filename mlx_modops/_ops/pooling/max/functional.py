"""Max pooling."""

from collections.abc import Callable
from typing import Literal, Protocol, overload

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis, check_addressable, parse_flag
from mlx_modops._core.autodiff import Function
from mlx_modops._core.layout import Layout
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import run_cached_plan
from mlx_modops._core.window import Shape, Window, WindowAxis
from mlx_modops._ops.pooling.max.op import plan_max_pool

Pooled = mx.array | tuple[mx.array, mx.array]


class MaxPoolFunction(Protocol):
    """The signature of `max_pool1d`, `max_pool2d` and `max_pool3d`."""

    @overload
    def __call__(
        self,
        input: mx.array,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: Literal[False] = False,
    ) -> mx.array: ...

    @overload
    def __call__(
        self,
        input: mx.array,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        *,
        return_indices: Literal[True],
    ) -> tuple[mx.array, mx.array]: ...

    @overload
    def __call__(
        self,
        input: mx.array,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Pooled: ...


def parse_pool_window(
    op: str,
    rank: int,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> Window:
    """Validate the window arguments that do not depend on the input."""
    if stride is None or (isinstance(stride, tuple | list) and not stride):
        stride = kernel_size
    ceil_mode = parse_flag(op, "ceil_mode", ceil_mode)
    window = Window.parse_numeric(op, rank, kernel_size, stride, padding, dilation, ceil_mode)
    if any(axis.low > axis.size // 2 for axis in window.axes):
        raise ValueError(
            f"{op}: padding must be at most half of kernel_size {window.shape}, got {padding}"
        )
    return window


def max_pool(
    context: OpContext,
    /,
    input: mx.array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    """The maximum of each window over `(N | C | {spatial})` or `(| C | {spatial})`.

    Ties select the first maximum, which receives the whole gradient. NaN propagates.

    Args:
        input: The array to pool.
        kernel_size: The window size. It, `stride`, `padding` and `dilation` take one int, or one
            for each axis.
        stride: The step between windows; by default, `kernel_size`.
        padding: Padding of -inf on both sides; at most half of `kernel_size`.
        dilation: The step between a window's taps.
        ceil_mode: Whether the output size is rounded up, which includes a partial last window.
        return_indices: Whether to return each maximum's flat spatial index as well, as int32.
    """
    options = kernel_size, stride, padding, dilation, ceil_mode, return_indices
    return run_cached_plan(_plan_call, context, (input,), *options)


def _plan_call(
    context: OpContext,
    input: mx.array,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
    return_indices: bool,
) -> Callable[[mx.array], Pooled]:
    op, layout, rank = context
    is_batched = context.is_batched(input)
    window = parse_pool_window(op, rank, kernel_size, stride, padding, dilation, ceil_mode)
    _check_windows(context, window, input.shape)
    return_indices = parse_flag(op, "return_indices", return_indices)
    pool = plan_max_pool(layout.to_channels_last(input, is_batched), window, return_indices)
    return wrap_max_pool_executor(layout, is_batched, pool, return_indices)


def wrap_max_pool_executor(
    layout: Layout, is_batched: bool, pool: Function, return_indices: bool
) -> Callable[[mx.array], Pooled]:
    def execute(input: mx.array) -> Pooled:
        results = pool(layout.to_channels_last(input, is_batched))
        maxima = layout.from_channels_last(results[0], is_batched)
        return (
            (maxima, layout.from_channels_last(results[1], is_batched))
            if return_indices
            else maxima
        )

    return execute


def _check_windows(context: OpContext, window: Window, shape: Shape) -> None:
    op, (batch_shape, channels, spatial) = context.op, context.split_shape(shape)
    window.check_fits(op, spatial)
    if any(map(WindowAxis.misses_input, window.axes, spatial)):
        dilation = tuple(axis.dilation for axis in window.axes)
        raise ValueError(
            f"{op}: with dilation {dilation}, a window holds only padding of an input of spatial "
            f"size {spatial}; use a smaller dilation or padding"
        )
    output = (*batch_shape, channels, *window.get_output_shape(spatial))
    check_addressable(op, input=shape, output=output, kernel_size=window.shape)
