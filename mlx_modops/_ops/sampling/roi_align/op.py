"""RoI Align and its adjoint: from (N, H, W, C) and float32 boxes (K, 5) to (K, *output_size, C)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import mlx.core as mx
import numpy as np

from mlx_modops._core.autodiff import Arrays, LinearMap
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.plans import Executor, plan_zeros
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import MIN_INPUT_SIZE, get_dummy_array
from mlx_modops._gpu.self_test import SelfTest, create_test_values, is_kernel_usable
from mlx_modops._ops.sampling.kernels import SamplerLaunches, plan_sampler_launches
from mlx_modops._ops.sampling.roi_align import reference
from mlx_modops._ops.sampling.roi_align.reference import BinOptions


@dataclass(frozen=True)
class RoiAlign(LinearMap):
    """A non-finite box, or an out-of-range image index, gives NaN and contributes no gradient."""

    options: BinOptions
    image_shape: Shape
    is_adjoint: bool = False

    def plan_computation(self, input: mx.array, boxes: mx.array) -> Executor:
        if input.size == 0 or boxes.size == 0:
            if self.is_adjoint:
                return plan_zeros(self.image_shape, input.dtype)
            shape = (len(boxes), *self.options.output_size, self.image_shape[-1])
            return lambda images, _: mx.full(shape, np.nan, images.dtype)
        ratio, aligned = self.options.sampling_ratio, self.options.aligned
        variant = (ratio, aligned, input.dtype, self.image_shape[-1])
        uses_kernels = is_kernel_usable("roi_align", _create_self_test, *variant)
        return self.run_kernels if uses_kernels else self.run_reference

    def get_adjoint(self) -> LinearMap:
        return replace(self, is_adjoint=not self.is_adjoint)

    def apply_batched(self, stacks: Arrays, is_mapped: Sequence[bool]) -> mx.array:
        """Merge the mapped axis into the box axis and, if images are mapped, into their batch."""
        (input, boxes), batch = stacks, self.image_shape[0]
        if not (is_mapped[0] or self.is_adjoint):
            return mx.unflatten(self(input[0], boxes.flatten(0, 1)), 0, boxes.shape[:2])
        mapped_size, batch_index = len(boxes), boxes[..., :1]
        offset_index = mx.floor(batch_index) + batch * mx.arange(mapped_size).reshape(-1, 1, 1)
        batch_index = mx.where((batch_index >= 0) & (batch_index < batch), offset_index, -1)
        merged_op = replace(self, image_shape=(mapped_size * batch, *self.image_shape[1:]))
        result = merged_op(
            input.flatten(0, 1), mx.concatenate([batch_index, boxes[..., 1:]], -1).flatten(0, 1)
        )
        return result.reshape(
            mapped_size, batch if self.is_adjoint else boxes.shape[1], *result.shape[1:]
        )

    def run_kernels(self, input: mx.array, boxes: mx.array) -> mx.array:
        launches, spatial_scale = _plan_launches(
            self.options, self.image_shape, len(boxes), input.dtype
        )
        launch = launches.scatter_add if self.is_adjoint else launches.forward
        return launch(input, boxes, spatial_scale, get_dummy_array(mx.int32))[0].astype(input.dtype)

    def run_reference(self, input: mx.array, boxes: mx.array) -> mx.array:
        if self.is_adjoint:
            gradient = reference.compute_adjoint(self.options, self.image_shape, input, boxes)
            return gradient.astype(input.dtype)
        return reference.compute_forward(self.options, input, boxes)


@lru_cache(CACHE_SIZE)
def _plan_launches(
    options: BinOptions, image_shape: Shape, box_count: int, dtype: mx.Dtype
) -> tuple[SamplerLaunches, mx.array]:
    batch, height, width, channels = image_shape
    launches = plan_sampler_launches(
        "roi_align_sample_taps",
        image_shape=image_shape,
        output_shape=(box_count, *options.output_size, channels),
        channels=channels,
        dtype=dtype,
        coordinates=((box_count, 5), mx.float32),
        constants={"SAMPLING_RATIO": options.sampling_ratio, "IS_ALIGNED": options.aligned},
        sizes={
            "batch": batch,
            "height": height,
            "width": width,
            "out_height": options.output_size[0],
            "out_width": options.output_size[1],
        },
    )
    return launches, mx.array([options.spatial_scale] * MIN_INPUT_SIZE, mx.float32)


def _create_self_test(
    sampling_ratio: int, aligned: bool, dtype: mx.Dtype, channels: int
) -> SelfTest:
    pool = RoiAlign(BinOptions((2, 3), 0.5, sampling_ratio, aligned), (2, 5, 6, channels))
    boxes = mx.array([[1, 0.3, 1.1, 9.2, 7.3], [0, -4.3, 2.2, 15.1, 13.4], [1, 3.3, 3.2, 3.9, 5.1]])
    calls = [
        (pool, create_test_values(pool.image_shape, dtype)),
        (replace(pool, is_adjoint=True), create_test_values((3, 2, 3, channels), dtype)),
    ]
    return (
        lambda: [op.run_kernels(input, boxes) for op, input in calls],
        lambda: [op.run_reference(input, boxes) for op, input in calls],
    )
