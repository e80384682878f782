"""Combines the kernels of sample_taps.h and a reference implementation into one op."""

from collections.abc import Callable

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable, Function
from mlx_modops._ops.sampling.kernels import SamplerLaunches

# Maps the op's inputs to its launches and their coordinates, weights and table.
type LaunchPlanner = Callable[..., tuple[SamplerLaunches, Arrays]]


def create_sampler_op(
    reference: Function, prepare_launch: LaunchPlanner, coordinate_array_count: int
) -> Differentiable:
    """An op on images and coordinate arrays. MLX evaluates only the gradients that are used."""

    def forward(*arrays: mx.array) -> Arrays:
        launches, tap_inputs = prepare_launch(*arrays)
        return launches.forward(arrays[0], *tap_inputs)

    def compute_image_gradient(cotangent: mx.array, saved: Arrays, *arrays: mx.array) -> Arrays:
        launches, tap_inputs = prepare_launch(*arrays)
        return launches.scatter_add(cotangent, *tap_inputs)

    def compute_coordinate_gradients(
        cotangent: mx.array, saved: Arrays, *arrays: mx.array
    ) -> Arrays:
        launches, tap_inputs = prepare_launch(*arrays)
        gradients = launches.coordinate_gradients(arrays[0], cotangent, *tap_inputs)
        return gradients[:coordinate_array_count]

    coordinate_indices = tuple(range(1, 1 + coordinate_array_count))
    rules = {(0,): compute_image_gradient, coordinate_indices: compute_coordinate_gradients}
    return Differentiable(reference, forward, rules)
