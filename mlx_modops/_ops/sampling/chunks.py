"""Runs a reference sampler on one chunk of points at a time, which bounds its peak memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable

# The lower bound on a chunk's budget of gathered elements.
_MIN_CHUNK_SIZE = 2**16
# A tap's indices and weights take about as much memory as this many channels.
_TAP_OVERHEAD_CHANNELS = 4


@dataclass(frozen=True)
class ChunkedSampler:
    """An op on images and on coordinate arrays, whose axis 1 indexes points.

    Attributes:
        sampler: `sampler(images, *coordinates)` on float32 arrays. Axis 1 of its result indexes
            points.
        tap_count: Pixels gathered for each point or box of the first coordinate array.
    """

    sampler: Callable[..., mx.array]
    tap_count: int

    def run_reference(self, *arrays: mx.array) -> Arrays:
        return [self.sampler(*_cast_to_float32(arrays)).astype(arrays[0].dtype)]

    def run_forward(self, images: mx.array, *coordinates: mx.array) -> Arrays:
        float_images, results = images.astype(mx.float32), [images]
        for _, chunk in self._iterate_chunks(images, coordinates):
            # Serializes the chunks, which MLX would otherwise evaluate concurrently.
            arguments = mx.depends([float_images, *chunk], results[-1:])
            results.append(self.sampler(*arguments).astype(images.dtype))
        return [mx.concatenate(results[1:], axis=1)]

    def compute_image_gradient(
        self, cotangent: mx.array, saved: Arrays, *arrays: mx.array
    ) -> Arrays:
        total = mx.zeros(arrays[0].shape)
        for point_slice, chunk in self._iterate_chunks(arrays[0], arrays[1:]):
            chunk_cotangent, *chunk = mx.depends(
                [cotangent[:, point_slice].astype(mx.float32), *chunk], [total]
            )
            # The op is linear in the images, so the VJP does not depend on their values.
            _, gradients = mx.vjp(
                lambda images, c=chunk: self.sampler(images, *c), [total], [chunk_cotangent]
            )
            total += gradients[0]
        return [total]

    def compute_coordinate_gradients(
        self, cotangent: mx.array, saved: Arrays, *arrays: mx.array
    ) -> Arrays:
        float_images, gradients = arrays[0].astype(mx.float32), [[cotangent]]
        for point_slice, chunk in self._iterate_chunks(float_images, arrays[1:]):
            images, *chunk = mx.depends([float_images, *chunk], gradients[-1])
            chunk_cotangent = cotangent[:, point_slice].astype(mx.float32)
            gradients.append(
                mx.vjp(lambda *c, i=images: self.sampler(i, *c), chunk, [chunk_cotangent])[1]
            )
        return [mx.concatenate([*chunks], axis=1) for chunks in zip(*gradients[1:], strict=True)]

    def create_op(self, coordinate_array_count: int) -> Differentiable:
        rules = {
            (0,): self.compute_image_gradient,
            tuple(range(1, 1 + coordinate_array_count)): self.compute_coordinate_gradients,
        }
        return Differentiable(self.run_reference, self.run_forward, rules)

    def _iterate_chunks(
        self, images: mx.array, coordinates: Arrays
    ) -> Iterator[tuple[slice, list[mx.array]]]:
        """Each chunk traverses all of `images`, so it gathers about `images.size` elements."""
        point_count = coordinates[0].shape[1]
        total_taps = coordinates[0].size // coordinates[0].shape[-1] * self.tap_count
        gathered_size = total_taps * (images.shape[-1] + _TAP_OVERHEAD_CHANNELS)
        chunk_size = max(images.size, gathered_size // 64, _MIN_CHUNK_SIZE)
        chunk_length = max(1, point_count * chunk_size // gathered_size)
        for start in range(0, point_count, chunk_length):
            point_slice = slice(start, start + chunk_length)
            yield point_slice, _cast_to_float32([array[:, point_slice] for array in coordinates])


def _cast_to_float32(arrays: Sequence[mx.array]) -> list[mx.array]:
    return [array.astype(mx.float32) for array in arrays]
