"""The record of an op, and the input generators that records share.

Each family's samples.py defines `RECORDS`, its records by row of the `check` table, and `LAYERS`,
a sample of each of its layers. `check` and the generic test suites discover both.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import mlx.core as mx
import mlx.nn
import numpy as np

type Arguments = dict[str, Any]
type Values = Sequence[float]
# By class name: the constructor's arguments, and the inputs of one call.
type LayerSamples = dict[str, tuple[Arguments, list[Any]]]

# Of kernel samples, by rank. They span several threadgroups, the last of them partial.
SPATIAL_SIZES = {2: (19, 23), 3: (5, 9, 11)}


class InvalidCall:
    """Changes to an op's first sample that raise `error` with a message that matches `pattern`."""

    def __init__(self, pattern: str, error: type[Exception] = ValueError, /, **changes: Any):
        self.pattern, self.error, self.changes = pattern, error, changes


class GoldenCase:
    """A small call with known results. A list in `arguments` is a float array."""

    def __init__(self, **arguments: Any):
        self.arguments = arguments

    def expect(
        self,
        result: Values,
        cotangent: Values | None = None,
        dtype: mx.Dtype = mx.float32,
        **others: Values,
    ) -> Self:
        """Sets the expected values, all flattened. `cotangent` defaults to ones.

        `others` are gradients by input name, and any `indices` or running statistics.
        """
        self.expected, self.cotangent, self.dtype = {"result": result, **others}, cotangent, dtype
        return self


class BenchSizes(NamedTuple):
    batch: int
    side: int
    sequences: int
    length: int

    def draw_images(self, downscale: int = 1) -> mx.array:
        return draw_normal(self.batch, self.side // downscale, self.side // downscale, 64)


class Workload(NamedTuple):
    """A typical call, channels last. `stock` is MLX's own op on the differentiable arguments."""

    arguments: Arguments
    detail: str = ""
    stock: Callable[..., mx.array] | None = None


@dataclass(frozen=True, eq=False)
class OpRecord:
    """The calls that `check` and the generic test suites make on one op.

    Attributes:
        name: The op's name in `mlx_modops.functional`.
        samples: Calls with NumPy arrays, which the tests compare with PyTorch.
        golden_cases: Calls that `check` compares with their expected values.
        kernel_samples: For a spatial rank, random calls that together launch every kernel. `check`
            compares them with the reference implementation.
        workloads: The calls that `check --bench` times.
        transform_samples: The samples, besides the first, that are tested under MLX's transforms.
        without_gradient: Float arguments that PyTorch does not differentiate.
        coordinates: Arguments that `check` keeps in float32 beside half-precision inputs.
        list_argument: A parameter that takes a list of arrays. It gets all of a golden case's
            arrays, and of the generic suites only the fuzzer runs the op.
        uses_gemm: Which implementations multiply matrices, where a GPU may round to TF32.
        has_kernels: Whether a sample launches a kernel for its result. A test checks it.
        has_channel_axis: False if the op treats all axes alike.
    """

    name: str
    samples: Mapping[str, Arguments]
    invalid_calls: Sequence[InvalidCall]
    golden_cases: Sequence[GoldenCase] = ()
    kernel_samples: Callable[[int], Iterable[Arguments]] | None = None
    workloads: Callable[[BenchSizes], Iterable[Workload]] | None = None
    transform_samples: Sequence[str] = ()
    without_gradient: Sequence[str] = ()
    coordinates: Sequence[str] = ()
    list_argument: str = ""
    uses_gemm: Literal["always", "reference", "never"] = "never"
    has_kernels: bool = True
    has_channel_axis: bool = True


def normal(*shape: int, scale: float = 1.0, seed: int = 0) -> np.ndarray:
    """Normally distributed values that depend only on these arguments."""
    rng = np.random.default_rng(zlib.crc32(repr((shape, scale, seed)).encode()))
    return np.asarray(rng.standard_normal(shape) * scale, np.float32)


def make_ties(*shape: int) -> np.ndarray:
    """Few distinct values, so that most windows hold a tie."""
    return normal(*shape).round()


def add_nonfinite(array: np.ndarray) -> np.ndarray:
    """A copy with NaN, inf and -inf at random indices."""
    choice = np.random.default_rng(0).integers(0, 8, array.shape)
    masks = [choice == 0, choice == 1, (choice > 1) & (choice < 6)]
    return np.select(masks, [np.nan, np.inf, -np.inf], array).astype(np.float32)


def draw_normal(*shape: int) -> mx.array:
    """For kernel samples and workloads: it is lazy, and on CUDA arrays from NumPy are slow."""
    return mx.random.normal(shape)


def draw_images(rank: int) -> mx.array:
    return draw_normal(3, 24, *SPATIAL_SIZES[rank])


def draw_weight(*shape: int) -> mx.array:
    """Scaled by fan-in, so that outputs are about as large as inputs."""
    return draw_normal(*shape) / math.sqrt(math.prod(shape[1:]))


def draw_coordinates(low: int, high: int | mx.array, *shape: int) -> mx.array:
    """At least 0.1 from any integer, where rounding would decide a bilinear gradient."""
    return mx.floor(mx.random.uniform(low, high, shape)) + mx.random.uniform(0.1, 0.9, shape)


def make_functional(layer: mlx.nn.Module, *names: str) -> Callable[..., mx.array]:
    """`layer` as a function of its input, the named parameters, and any further inputs."""

    def call_layer(input: mx.array, *arrays: mx.array) -> mx.array:
        dict.update(layer, zip(names, arrays, strict=False))  # `Module.update` would be timed too
        output: mx.array = layer(input, *arrays[len(names) :])
        return output

    return call_layer


# An input of each spatial rank, for layer samples.
LAYER_INPUTS = {1: normal(2, 4, 8), 2: normal(2, 4, 7, 8), 3: normal(1, 4, 4, 5, 3)}
