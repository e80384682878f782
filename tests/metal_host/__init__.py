"""Compiles the Metal source that MLX generates with Clang, and runs it on the CPU.

`DIALECT` replaces the library's Metal dialect. Its kernels run eagerly, not lazily.
Every buffer has poisoned redzones on both sides, so an out-of-bounds access fails a test.
"""

import ctypes
import math

import mlx.core as mx
import numpy as np

from mlx_modops._gpu import dialects
from tests.metal_host import compiler

REDZONE_BYTES = 4096
POISON = 0xFF  # NaN in every float type


def generate_metal_source(kernel, inputs, options):
    """The source that MLX would pass to Metal's compiler for this call."""
    records = []
    placeholders = [mx.zeros(array.shape, array.dtype) for array in inputs]
    mx.export_function(
        records.append, lambda *arrays: kernel(inputs=arrays, **options), *placeholders
    )
    return next(
        record["arguments"][1] for record in records if record.get("name") == "CustomKernel"
    )


def allocate_poisoned(size):
    return np.full(size + 2 * REDZONE_BYTES, POISON, np.uint8)


def view_bits(array):
    """A NumPy view of the array's bits, with the same strides."""
    unsigned = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}[array.itemsize]
    return np.asarray(memoryview(array.view(unsigned)))


def copy_with_redzones(values):
    """A buffer with `values` at their strides and poison elsewhere, and element 0's offset."""
    spans = [
        (length - 1) * stride for length, stride in zip(values.shape, values.strides, strict=True)
    ]
    buffer = allocate_poisoned(sum(map(abs, spans)) + values.itemsize)
    offset = REDZONE_BYTES - sum(min(0, span) for span in spans)
    np.ndarray(values.shape, values.dtype, buffer, offset, values.strides)[...] = values
    return buffer, offset


def build(**definition):
    kernel = mx.fast.metal_kernel(**definition)

    def launch(inputs, **options):
        output_types = list(zip(options["output_shapes"], options["output_dtypes"], strict=True))
        entry, max_threads, shared_bytes = compiler.build_pipeline(
            generate_metal_source(kernel, inputs, options)
        )
        try:
            mx.eval(inputs)
        except (ValueError, RuntimeError):
            # Under vmap the inputs have no values, and the op's vmap rule drops these results.
            return [mx.full(shape, POISON, dtype) for shape, dtype in output_types]

        buffers = []  # each with the offset of its first element
        for name, array in zip(definition["input_names"], inputs, strict=True):
            is_copied = definition.get("ensure_row_contiguous", True)
            values = view_bits(mx.contiguous(array) if is_copied else array)
            buffers.append(copy_with_redzones(values))
            if f"{name}_strides" in definition["source"]:
                assert values.ndim == definition["source"].count(f" {name}_strides[")
                buffers.append(copy_with_redzones(np.array(values.strides) // values.itemsize))
        outputs = [
            allocate_poisoned(math.prod(shape) * dtype.size) for shape, dtype in output_types
        ]
        if options["init_value"] is not None:
            assert options["init_value"] == 0
            for buffer in outputs:
                buffer[REDZONE_BYTES:-REDZONE_BYTES] = 0

        addresses = [buffer.ctypes.data + offset for buffer, offset in buffers]
        addresses += [buffer.ctypes.data + REDZONE_BYTES for buffer in outputs]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        (grid_width, row_count, _), group_size = options["grid"], options["threadgroup"][0]
        groups_per_row, remainder = divmod(grid_width, group_size)
        assert group_size <= max_threads, "more threads than the pipeline guarantees"
        assert groups_per_row * row_count > 0, "an empty grid"
        assert not remainder
        dispatch = compiler.load_scheduler().host_dispatch
        error = dispatch(entry, pointers, groups_per_row, row_count, group_size, shared_bytes)
        assert not error, error.decode()
        for buffer in outputs:
            redzones = np.concatenate([buffer[:REDZONE_BYTES], buffer[-REDZONE_BYTES:]])
            assert (redzones == POISON).all(), "wrote out of bounds"
        return [
            mx.array(buffer[REDZONE_BYTES:-REDZONE_BYTES]).view(dtype).reshape(shape)
            for buffer, (shape, dtype) in zip(outputs, output_types, strict=True)
        ]

    return launch


DIALECT = dialects.METAL._replace(build=build)
