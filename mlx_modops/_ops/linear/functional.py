"""The linear (fully connected) op."""

import math

import mlx.core as mx

from mlx_modops._core.arguments import check_array, check_length, check_shape, promote_dtypes
from mlx_modops._core.layout import record_memory_order
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._ops.linear.op import LINEAR


def linear(input: mx.array, weight: mx.array, bias: mx.array | None = None) -> mx.array:
    """`input @ weight.T + bias`.

    Args:
        input: `(..., in_features)`.
        weight: `(out_features, in_features)`, or `(in_features,)` for a result without that axis.
        bias: `(out_features,)`, or one element.

    Returns:
        `(..., out_features)`.
    """
    return run_cached_plan(_plan_linear, "linear", (input, weight, bias))


def _plan_linear(op: str, input: mx.array, weight: mx.array, bias: mx.array | None) -> Executor:
    check_array(op, "input", input)
    check_array(op, "weight", weight)
    dtype = promote_dtypes(op, input=input, weight=weight, bias=bias)
    if weight.ndim not in (1, 2):
        raise ValueError(
            f"{op}: weight must have shape (out_features, in_features), got {weight.shape}"
        )
    check_shape(op, "input", input, (*input.shape[:-1], weight.shape[-1]), "..., in_features")
    if input.size > INDEX_LIMIT:
        check_length(op, "the number of input's rows", math.prod(input.shape[:-1]))
    if bias is None:
        return lambda input, weight, _: record_memory_order(
            input.astype(dtype) @ weight.astype(dtype).T, False
        )
    if bias.shape not in ((), (1,), (1, *weight.shape[:-1])):
        check_shape(op, "bias", bias, weight.shape[:-1], "out_features")
    row_count, out_features = math.prod(input.shape[:-1]), math.prod(weight.shape[:-1])
    in_features, output_shape = input.shape[-1], input.shape[:-1] + weight.shape[:-1]
    apply_linear = LINEAR.plan(input, weight, bias)

    def execute(input: mx.array, weight: mx.array, bias: mx.array) -> mx.array:
        output = apply_linear(
            input.astype(dtype).reshape(row_count, in_features),
            weight.astype(dtype).reshape(out_features, in_features),
            mx.broadcast_to(bias.flatten(), (out_features,)).astype(dtype),
        )
        return record_memory_order(output.reshape(output_shape), False)

    return execute
