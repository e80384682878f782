"""Max unpooling."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_modops._core.arguments import (
    PerAxis,
    check_addressable,
    check_array,
    check_shape,
    parse_int,
)
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.window import Shape, Window
from mlx_modops._ops.pooling.unpool.op import Unpool


def parse_unpool_window(
    op: str, rank: int, kernel_size: PerAxis, stride: PerAxis | None, padding: PerAxis
) -> Window:
    stride = kernel_size if stride is None else stride
    return Window.parse_numeric(op, rank, kernel_size, stride, padding, 1)


def max_unpool(
    context: OpContext,
    /,
    input: mx.array,
    indices: mx.array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> mx.array:
    """Scatter `input` into zeros of shape `(N | C | {spatial})` or `(| C | {spatial})`.

    For duplicate indices, the last value is stored. An out-of-range index sets its channel of that
    sample to NaN.

    Args:
        input: The pooled values.
        indices: Their flat spatial indices, as a max pool returns them, in any integer dtype.
        kernel_size: The max pool's window size. It, `stride` and `padding` take one int, or one for
            each axis.
        stride: The max pool's stride; by default, `kernel_size`.
        padding: The max pool's padding.
        output_size: The max pool's input size or full input shape. By default, the extent of the
            windows.
    """
    return run_cached_plan(
        _plan_max_unpool, context, (input, indices), kernel_size, stride, padding, output_size
    )


def _plan_max_unpool(
    context: OpContext,
    input: mx.array,
    indices: mx.array,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    output_size: Sequence[int] | None,
) -> Executor:
    op, layout, rank = context
    is_batched = context.is_batched(input)
    if not mx.issubdtype(check_array(op, "indices", indices).dtype, mx.integer):
        raise TypeError(f"{op}: indices must be integers, got {indices.dtype}")
    check_shape(op, "indices", indices, input.shape, "input's", layout)
    window = parse_unpool_window(op, rank, kernel_size, stride, padding)
    unpool = _create_unpool_op(
        context, input.shape, window, _parse_output_size(context, output_size)
    )

    def prepare_indices(indices: mx.array) -> mx.array:
        indices = layout.to_channels_last(indices, is_batched)
        if indices.itemsize > 4:
            indices = mx.clip(indices.astype(mx.int64), -1, INDEX_LIMIT)
        # Several kernels read the indices. Any copy into channels-last memory is made once, here.
        return make_row_major(indices.astype(mx.int32))

    scatter = unpool.plan(layout.to_channels_last(input, is_batched), prepare_indices(indices))
    return layout.wrap_executor(
        lambda values, indices: scatter(values, prepare_indices(indices)), is_batched
    )


def _parse_output_size(context: OpContext, output_size: Sequence[int] | None) -> Shape | None:
    op, _, rank = context
    if output_size is None:
        return None
    if not isinstance(output_size, (tuple, list)):
        raise TypeError(f"{op}: output_size must be a tuple of ints, got {output_size!r}")
    if not rank <= len(output_size) <= rank + 2:
        raise ValueError(
            f"{op}: output_size must hold {rank} ints, or a whole shape, got {output_size!r}"
        )
    spatial = (
        output_size if len(output_size) == rank else context.split_shape(tuple(output_size))[2]
    )
    return tuple([parse_int(op, "output_size", n, minimum=1) for n in spatial])


def _create_unpool_op(
    context: OpContext, shape: Shape, window: Window, output_size: Shape | None
) -> Unpool:
    op, (batch_shape, channels, pooled_size) = context.op, context.split_shape(shape)
    span = window.get_span(pooled_size)
    default_size = tuple(n - 2 * axis.low for n, axis in zip(span, window.axes, strict=True))
    spatial = output_size or default_size
    if min(spatial) < 1:
        raise ValueError(
            f"{op}: padding leaves an output of spatial size {spatial} from an input of "
            f"{pooled_size}; use less padding"
        )
    if any(
        abs(n - m) >= axis.stride
        for n, m, axis in zip(spatial, default_size, window.axes, strict=True)
    ):
        raise ValueError(
            f"{op}: output_size must be within less than a stride of {default_size}, got {spatial}"
        )
    check_addressable(op, input=shape, output=(*batch_shape, channels, *spatial), windows=span)
    return Unpool(window, spatial)
