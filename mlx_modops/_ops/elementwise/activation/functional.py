"""Activations."""

import mlx.core as mx

from mlx_modops._core.arguments import get_float_dtype, parse_choice, parse_flag, parse_float
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._ops._shared.epilogue import Activation
from mlx_modops._ops.elementwise.activation.op import plan_activation

APPROXIMATIONS = ("none", "tanh")


def relu(context: OpContext, /, input: mx.array, inplace: bool = False) -> mx.array:
    """`max(input, 0)`, propagating NaN.

    Args:
        input: Any shape.
        inplace: Whether to write the result to `input`. This saves no memory in MLX.
    """
    return run_cached_plan(_plan_call, context, (input,), "relu", inplace)


def relu6(context: OpContext, /, input: mx.array, inplace: bool = False) -> mx.array:
    """`min(max(input, 0), 6)`, propagating NaN. `inplace` is as in `relu`."""
    return run_cached_plan(_plan_call, context, (input,), "relu6", inplace)


def leaky_relu(
    context: OpContext, /, input: mx.array, negative_slope: float = 0.01, inplace: bool = False
) -> mx.array:
    """`input` where it is above 0, and else `negative_slope * input`. `inplace` is as in `relu`."""
    return run_cached_plan(_plan_call, context, (input,), "leaky_relu", inplace, negative_slope)


def gelu(context: OpContext, /, input: mx.array, approximate: str = "none") -> mx.array:
    """`input` times the standard normal CDF of `input`, which `"tanh"` approximates."""
    uses_tanh = parse_choice(context.op, "approximate", approximate, APPROXIMATIONS) == "tanh"
    return run_cached_plan(
        _plan_call, context, (input,), "gelu_tanh" if uses_tanh else "gelu", False
    )


def silu(context: OpContext, /, input: mx.array, inplace: bool = False) -> mx.array:
    """`input * sigmoid(input)`. `inplace` is as in `relu`."""
    return run_cached_plan(_plan_call, context, (input,), "silu", inplace)


def sigmoid(context: OpContext, /, input: mx.array) -> mx.array:
    """`1 / (1 + exp(-input))`."""
    get_float_dtype(context.op, "input", input)
    return context.layout.apply_elementwise(mx.sigmoid, input)


def tanh(context: OpContext, /, input: mx.array) -> mx.array:
    """The hyperbolic tangent."""
    get_float_dtype(context.op, "input", input)
    return context.layout.apply_elementwise(mx.tanh, input)


def _plan_call(
    context: OpContext, input: mx.array, name: str, inplace: bool, negative_slope: float = 0
) -> Executor:
    activation = Activation(name, parse_float(context.op, "negative_slope", negative_slope))
    get_float_dtype(context.op, "input", input)
    return wrap_in_place(
        plan_activation(context.layout, activation, input),
        parse_flag(context.op, "inplace", inplace),
    )


def wrap_in_place(executor: Executor, inplace: bool) -> Executor:
    """With `inplace`, wrap `executor` to write its result to its input and return that array."""

    def execute_in_place(input: mx.array) -> mx.array:
        input[...] = executor(input)
        return input

    return execute_in_place if inplace else executor
