"""The linear op on a 2D input, and its gradients."""

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable
from mlx_modops._ops._shared.bias import add_bias, compute_bias_gradient


def _compute_reference(input: mx.array, weight: mx.array, bias: mx.array) -> Arrays:
    return [add_bias(input.astype(mx.float32) @ weight.T, bias, input.dtype)]


# `input @ weight.T + bias`, rounded once.
# MLX's own `addmm` fails under vmap, and may sum the bias gradient in half precision.
LINEAR = Differentiable(
    _compute_reference,
    lambda input, weight, bias: [mx.addmm(bias, input, weight.T)],
    {
        (0,): lambda cotangent, _, input, weight, bias: [cotangent @ weight],
        (1,): lambda cotangent, _, input, weight, bias: [cotangent.T @ input],
        (2,): compute_bias_gradient,
    },
    has_transformable_rules=True,
)
