"""Adaptive pooling, whose windows are derived from `output_size`."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, overload

import mlx.core as mx

from mlx_modops._core.arguments import check_resizable, parse_flag, parse_int
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.resampling.matrix import ResamplingMatrices
from mlx_modops._core.resampling.pooling import AdaptiveMean
from mlx_modops._ops._shared.resample.op import create_resample_op
from mlx_modops._ops.pooling.adaptive.op import plan_adaptive_max_pool
from mlx_modops._ops.pooling.max.functional import Pooled, wrap_max_pool_executor

OutputSize = int | Sequence[int | None] | None


class AdaptiveMaxPoolFunction(Protocol):
    """The signature of `adaptive_max_pool1d` to `adaptive_max_pool3d`."""

    @overload
    def __call__(
        self, input: mx.array, output_size: OutputSize, return_indices: Literal[False] = False
    ) -> mx.array: ...

    @overload
    def __call__(
        self, input: mx.array, output_size: OutputSize, return_indices: Literal[True]
    ) -> tuple[mx.array, mx.array]: ...

    @overload
    def __call__(
        self, input: mx.array, output_size: OutputSize, return_indices: bool = False
    ) -> Pooled: ...


def parse_output_size(op: str, rank: int, output_size: OutputSize) -> tuple[int | None, ...]:
    sizes = output_size if isinstance(output_size, (tuple, list)) else [output_size] * rank
    if len(sizes) != rank:
        raise ValueError(
            f"{op}: output_size must be one int or {rank} of them, got {output_size!r}"
        )
    return tuple([n if n is None else parse_int(op, "output_size", n, minimum=0) for n in sizes])


def _build_matrices(
    context: OpContext, input: mx.array, output_size: OutputSize
) -> ResamplingMatrices:
    sizes = parse_output_size(context.op, context.rank, output_size)
    batch_shape, channels, spatial = context.split_shape(input.shape)
    lengths = [n if size is None else size for n, size in zip(spatial, sizes, strict=True)]
    check_resizable(context.op, (*batch_shape, channels), spatial, lengths)
    return tuple(map(AdaptiveMean, spatial, lengths))


def adaptive_avg_pool(context: OpContext, /, input: mx.array, output_size: OutputSize) -> mx.array:
    """Average pooling of `(N | C | {spatial})` or `(| C | {spatial})` to `output_size`.

    From length n to length m, window i is `[floor(i * n / m), ceil((i + 1) * n / m))`,
    so windows may overlap.

    Args:
        input: The array to pool.
        output_size: One int, or one for each axis. It may exceed the input size, and None keeps the
            input size.
    """
    return run_cached_plan(_plan_avg_call, context, (input,), output_size)


def _plan_avg_call(context: OpContext, input: mx.array, output_size: OutputSize) -> Executor:
    layout, is_batched = context.layout, context.is_batched(input)
    pool = create_resample_op(_build_matrices(context, input, output_size))
    return layout.wrap_executor(pool.plan(layout.to_channels_last(input, is_batched)), is_batched)


def adaptive_max_pool(
    context: OpContext, /, input: mx.array, output_size: OutputSize, return_indices: bool = False
) -> Pooled:
    """Max pooling over the windows of `adaptive_avg_pool{rank}d`. Ties select the first maximum.

    Args:
        input: `(N | C | {spatial})` or `(| C | {spatial})`.
        output_size: As in `adaptive_avg_pool{rank}d`.
        return_indices: Whether to return each maximum's flat spatial index as well, as int32.
    """
    return run_cached_plan(_plan_max_call, context, (input,), output_size, return_indices)


def _plan_max_call(
    context: OpContext, input: mx.array, output_size: OutputSize, return_indices: bool
) -> Callable[[mx.array], Pooled]:
    layout, is_batched = context.layout, context.is_batched(input)
    matrices = _build_matrices(context, input, output_size)
    return_indices = parse_flag(context.op, "return_indices", return_indices)
    pool = plan_adaptive_max_pool(
        layout.to_channels_last(input, is_batched), matrices, return_indices
    )
    return wrap_max_pool_executor(layout, is_batched, pool, return_indices)
