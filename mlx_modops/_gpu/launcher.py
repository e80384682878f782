"""Launches a kernel: compile-time constants, run-time sizes, launch shape and the kernel cache.

Outside a self-test, only a signature that a passing self-test has launched can launch.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_modops._core.limits import CACHE_SIZE, INDEX_LIMIT
from mlx_modops._core.window import UNIT_AXIS, Shape, Window
from mlx_modops._gpu import dialects

type Constants = Mapping[str, int | mx.Dtype]
type KernelKey = tuple[dialects.Dialect, dialects.Signature]

SIMD_WIDTH = 32

_VECTOR_BYTES = 16
# A row of the grid must have under 2**31 threads.
_GROUPS_PER_ROW = 2**20
# The launcher pads no input of at least this many elements, in either dialect.
MIN_INPUT_SIZE = dialects.METAL.min_input_size
_TYPE_NAMES = {
    mx.float32: "float",
    mx.float16: "Half",
    mx.bfloat16: "BFloat",
    mx.int32: "int",
    mx.int64: "int64_t",
    mx.uint8: "unsigned char",
    mx.bool_: "bool",
}

# Never evicted, as a plan can outlive any cache. MLX keeps each of these kernels compiled anyway.
_TESTED_KERNELS: set[KernelKey] = set()
_RECORDED_KERNELS: ContextVar[set[KernelKey] | None] = ContextVar("recorded_kernels", default=None)


class UntestedKernelError(RuntimeError):
    """A bug in this library: an op launched a kernel variant that no passing self-test covers."""


class Launch(NamedTuple):
    """One kernel, planned for one set of shapes. Call it with the input arrays."""

    signature: dialects.Signature
    sizes: mx.array
    options: Mapping[str, object]

    @classmethod
    def plan(
        cls,
        name: str,
        *,
        inputs: Sequence[str],
        outputs: Mapping[str, tuple[Shape, mx.Dtype]],
        constants: Constants,
        sizes: Mapping[str, int],
        thread_count: int,
        scalars: Mapping[str, float] = {},
        group_size: int = 256,
        resident_groups: int = 4,
        zero_outputs: bool = False,
        strided_ranks: Mapping[str, int] = {},
    ) -> "Launch":
        """Plan a launch of `name`.h.

        Args:
            inputs: Names of the input arrays, in the order of `run`'s parameters.
            outputs: Shape and dtype of each output, in the same order.
            constants: Compile-time ints and types. Each combination is a kernel variant.
            sizes: Run-time ints, the members of `Sizes`. Changing one compiles nothing.
            thread_count: Threads in the grid. With barriers, a multiple of `group_size`.
            scalars: Run-time floats, which are also members of `Sizes`.
            group_size: Threads per thread group: the constant THREADS.
            resident_groups: Target occupancy in groups per core, for CUDA's launch bounds.
            zero_outputs: Whether to zero the outputs, for atomic adds. If not, they are undefined.
            strided_ranks: As `Signature.strided_ranks`.
        """
        for shape, _ in outputs.values():
            _check_size(name, math.prod(shape))
        group_count = ceil_div(thread_count, group_size)
        if group_count > INDEX_LIMIT:
            raise ValueError(
                f"{name}: needs {group_count} thread groups, over 2**31; split the batch"
            )
        grid_width = min(group_count, _GROUPS_PER_ROW) * group_size
        grid = (grid_width, ceil_div(group_count, _GROUPS_PER_ROW), 1)
        constants = {**constants, "THREADS": group_size, "RESIDENT_GROUPS": resident_groups}
        words = [group_count - 1, thread_count - (group_count - 1) * group_size]
        words += [word for size in sizes.values() for word in _compute_fast_divisor(size)]
        words += np.array([*scalars.values()], np.float32).view(np.uint32).tolist()
        declarations = _format_declarations(constants, list(sizes), list(scalars))
        return cls(
            dialects.Signature(
                name, declarations, tuple(inputs), tuple(outputs), (*strided_ranks.items(),)
            ),
            mx.array(words + [0] * (MIN_INPUT_SIZE - len(words)), mx.uint32),
            {
                "output_shapes": [shape for shape, _ in outputs.values()],
                "output_dtypes": [dtype for _, dtype in outputs.values()],
                "grid": grid,
                "threadgroup": (group_size, 1, 1),
                "init_value": 0 if zero_outputs else None,
            },
        )

    def __call__(self, *inputs: mx.array) -> list[mx.array]:
        dialect, buffers = dialects.get_dialect(), [self.sizes]
        for array in inputs:
            if not dialect.min_input_size <= array.size <= INDEX_LIMIT:
                _check_size(self.signature.name, array.size)
                array = _pad_small_input(array)
            buffers.append(array)
        if (recorded := _RECORDED_KERNELS.get()) is None:
            return _get_tested_kernel(dialect, self.signature)(inputs=buffers, **self.options)
        recorded.add((dialect, self.signature))
        return _build_kernel(dialect, self.signature)(inputs=buffers, **self.options)


@contextmanager
def record_launches() -> Iterator[set[KernelKey]]:
    """For a self-test: lets the current context launch any kernel, and yields those it launches."""
    recorded: set[KernelKey] = set()
    token = _RECORDED_KERNELS.set(recorded)
    try:
        yield recorded
    finally:
        _RECORDED_KERNELS.reset(token)


def mark_tested(kernels: set[KernelKey]) -> None:
    """Lets every thread launch the kernels of a self-test that passed."""
    _TESTED_KERNELS.update(kernels)


def get_vector_width(dtype: mx.Dtype, *lengths: int) -> int:
    """The widest vector load, in elements, that divides every one of `lengths`."""
    return math.gcd(_VECTOR_BYTES // dtype.size, *lengths)


def get_window_constants(window: Window) -> Constants:
    """The constants of window.h. A window of lower rank gets leading axes of size 1."""
    axes = (UNIT_AXIS,) * (3 - len(window.axes)) + window.axes
    return {
        f"{field}_{name}": value
        for name, axis in zip("ZYX", axes, strict=True)
        for field, value in zip(("SIZE", "STRIDE", "DILATION", "PADDING"), axis[:4], strict=True)
    }


def get_window_sizes(window: Window, spatial: Sequence[int]) -> dict[str, int]:
    """The run-time sizes of the input's spatial axes, and the window count along each."""
    return {
        **label_axes("depth height width", spatial),
        **label_axes("out_depth out_height out_width", window.get_output_shape(spatial)),
    }


def label_axes(names: str, values: Sequence[int], default: int = 1) -> dict[str, int]:
    """Map three axis `names` to `values`. Missing leading axes get `default`."""
    return dict(zip(names.split(), (default, default, *values)[-3:], strict=True))


def fill_optional(optional: mx.array | None, placeholder: mx.array) -> mx.array:
    """`optional` or `placeholder`: a kernel needs a buffer even for an unused input."""
    return placeholder if optional is None else optional


@cache
def get_dummy_array(dtype: mx.Dtype) -> mx.array:
    """A placeholder for an unused input, for when no other input has its dtype."""
    return mx.array([0] * MIN_INPUT_SIZE, dtype)


def cast_indices(indices: mx.array) -> mx.array:
    """Cast to int32 or int64, the kernels' index types. Out-of-range indices stay so."""
    return indices if indices.dtype == mx.int32 else indices.astype(mx.int64)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


_build_kernel = lru_cache(CACHE_SIZE)(dialects.Dialect.build_kernel)


@lru_cache(CACHE_SIZE)
def _get_tested_kernel(
    dialect: dialects.Dialect, signature: dialects.Signature
) -> Callable[..., list[mx.array]]:
    """The built kernel, if a self-test covers it. That check runs only on a cache miss."""
    if (dialect, signature) not in _TESTED_KERNELS:
        raise UntestedKernelError(
            f"{signature.name}: no passing self-test has launched this variant of the "
            f"{dialect.name} kernel, which is a bug in mlx_modops; use_kernels('off') avoids it. "
            f"The variant:\n{signature.declarations}"
        )
    return _build_kernel(dialect, signature)


def _format_declarations(constants: Constants, sizes: Sequence[str], scalars: Sequence[str]) -> str:
    lines = [
        f"using {name} = {_TYPE_NAMES[value]};"
        if isinstance(value, mx.Dtype)
        else f"CONSTANT int {name} = {int(value)};"
        for name, value in constants.items()
    ]
    members = [f"Size {name};" for name in sizes] + [f"float {name};" for name in scalars]
    values = [f"read_size(words + {2 + 3 * i})" for i in range(len(sizes))]
    values += [f"bits_to_float(words[{2 + 3 * len(sizes) + i}])" for i in range(len(scalars))]
    lines.append(f"struct Sizes {{ {' '.join(members)} }};")
    lines.append("INLINE Sizes read_sizes(GLOBAL const unsigned* words) {")
    lines.append(f"return {{{', '.join(values)}}}; }}")
    return "\n".join(lines)


def _compute_fast_divisor(size: int) -> tuple[int, int, int]:
    """A `Size` of launch.h: the value, and the multiplier and shift of a fast division by it."""
    if size < 1:
        return size % 2**32, 0, 0
    shift = (size - 1).bit_length()
    return size, (2**32 * (2**shift - size)) // size + 1, shift


def _check_size(name: str, size: int) -> None:
    """Ops validate their own arguments, but `vmap` merges its axis into the batch afterwards."""
    if size > INDEX_LIMIT:
        raise ValueError(
            f"{name}: a kernel's arrays must have under 2**31 elements, any mapped axis included, "
            f"got {size}; split the batch"
        )


def _pad_small_input(array: mx.array) -> mx.array:
    """Pad axis 0 to at least MIN_INPUT_SIZE, so that a strided input keeps its other axes."""
    if array.size == 1:
        return mx.broadcast_to(array, (MIN_INPUT_SIZE, *array.shape[1:]))
    rows = array if array.size else array.flatten()
    return mx.pad(rows, [(0, MIN_INPUT_SIZE), *[(0, 0)] * (rows.ndim - 1)])
