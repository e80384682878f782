"""Argument validation. Each message names the op, the argument, and expected and actual values."""

import math
from collections.abc import Collection, Sequence

import mlx.core as mx
import numpy as np

from mlx_modops._core.layout import Layout
from mlx_modops._core.limits import AXIS_LIMIT, INDEX_LIMIT

PerAxis = int | Sequence[int]

FLOAT_DTYPES = (mx.float32, mx.float16, mx.bfloat16)
_REAL_TYPES = (int, float, np.integer, np.floating, np.bool_)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def parse_int(op: str, name: str, value: object, minimum: int) -> int:
    """`value`, a Python or NumPy integer from `minimum` to INDEX_LIMIT, as an int."""
    if type(value) is int and minimum <= value <= INDEX_LIMIT:
        return value
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{op}: {name} must be an int, got {value!r}")
    integer = int(value)
    if not minimum <= integer <= INDEX_LIMIT:
        raise ValueError(f"{op}: {name} must be at least {minimum} and under 2**31, got {integer}")
    return integer


def parse_per_axis(op: str, name: str, value: PerAxis, rank: int, minimum: int) -> tuple[int, ...]:
    """One int for each spatial axis, from one int or `rank` of them."""
    if not isinstance(value, (tuple, list)):
        return (parse_int(op, name, value, minimum),) * rank
    if len(value) not in (1, rank):
        raise ValueError(f"{op}: {name} must be one int or {rank} of them, got {value!r}")
    if type(value) is tuple and len(value) == rank:  # fast path: layers store such tuples
        for each in value:
            if type(each) is not int or not minimum <= each <= INDEX_LIMIT:
                break
        else:
            return value
    return tuple(parse_int(op, name, each, minimum) for each in value) * (rank // len(value))


def parse_flag(op: str, name: str, value: object) -> bool:
    """`value`, a Python or NumPy bool or the integer 0 or 1, as a bool."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, (int, np.integer, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r}")
    return bool(value)


def parse_optional_flag(op: str, name: str, value: object) -> bool:
    """As `parse_flag`, with None as False."""
    return value is not None and parse_flag(op, name, value)


def check_nonempty(op: str, shape: tuple[int, ...], axis_count: int) -> None:
    """Raise if any of the last `axis_count` axes, the channel and spatial ones, has length 0."""
    if 0 in shape[-axis_count:]:
        raise ValueError(f"{op}: only the batch axis of input may be empty, got {shape}")


def check_array(op: str, name: str, value: object) -> mx.array:
    if not isinstance(value, mx.array):
        type_name = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"{op}: {name} must be an mx.array, got {type_name}")
    return value


def get_float_dtype(op: str, name: str, value: object) -> mx.Dtype:
    """The dtype of an argument that must be a float array."""
    if isinstance(value, mx.array) and (dtype := value.dtype) in FLOAT_DTYPES:
        return dtype
    dtype = check_array(op, name, value).dtype
    raise TypeError(f"{op}: {name} must be float32, float16 or bfloat16, got {dtype}")


def get_copyable_dtype(op: str, name: str, value: object) -> mx.Dtype:
    """The dtype of an argument that is only copied, and so may also be bool or integer."""
    dtype = check_array(op, name, value).dtype
    if mx.issubdtype(dtype, mx.inexact) and dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} must be bool, an integer type, float32, float16 or bfloat16, got {dtype}"
        )
    return dtype


def promote_dtypes(
    op: str, may_be_float32: Sequence[str] = (), **arrays: mx.array | None
) -> mx.Dtype:
    """Promote float operands as MLX does, ignoring those that are None.

    An operand named in `may_be_float32` does not widen the result by being float32.
    """
    dtypes = []
    for name, array in arrays.items():
        if array is not None:
            dtype = get_float_dtype(op, name, array)
            if name not in may_be_float32 or dtype != mx.float32:
                dtypes.append(dtype)
    # Any two different float types promote to float32.
    return dtypes[0] if dtypes.count(dtypes[0]) == len(dtypes) else mx.float32


def check_shape(
    op: str,
    name: str,
    array: mx.array,
    shape: tuple[int, ...],
    description: str,
    layout: Layout | None = None,
) -> None:
    """Raise unless `array` has `shape`. With `layout`, the message detects the opposite layout."""
    if array.shape != shape:
        hint = ""
        if layout is not None:
            ranks = range(max(1, len(shape) - 2), len(shape))
            shapes = [
                layout.opposite.join_shape(*layout.split_shape(shape, rank)) for rank in ranks
            ]
            hint = layout.format_hint(name, array.shape in shapes)
        raise ValueError(
            f"{op}: {name} must have shape {shape} ({description}), got {array.shape}{hint}"
        )


def check_addressable(op: str, **shapes: Sequence[int]) -> None:
    """Raise if one of `shapes` has more elements than a 32-bit index can address."""
    for name, shape in shapes.items():
        # The nonzero axes of an empty array count, as a reshape may merge them into one.
        count = math.prod(shape) or math.prod(filter(None, shape))
        if count > INDEX_LIMIT:
            raise ValueError(
                f"{op}: {name} must have under 2**31 elements, got {count}; split the batch"
            )


def check_length(op: str, name: str, length: int) -> None:
    """Raise if an axis of `length` would overflow MLX's 32-bit shapes."""
    if length > INDEX_LIMIT:
        raise ValueError(f"{op}: {name} must be under 2**31, got {length}")


def check_resizable(
    op: str, leading: Sequence[int], input_size: Sequence[int], output_size: Sequence[int]
) -> None:
    """Raise if the spatial sizes exceed the limits of resampling matrices."""
    check_addressable(op, input=(*leading, *input_size), output=(*leading, *output_size))
    if max(*input_size, *output_size) > AXIS_LIMIT:
        raise ValueError(
            f"{op}: an axis may have at most 2**26 positions, "
            f"got {tuple(input_size)} to {tuple(output_size)}"
        )


def parse_choice(op: str, name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{op}: {name} must be one of {tuple(choices)}, got {value!r}")
    return value


def parse_float(
    op: str, name: str, value: object, minimum: float = -_FLOAT32_MAX, maximum: float = _FLOAT32_MAX
) -> float:
    """`value` as a float from `minimum` to `maximum`, by default the finite range of float32."""
    checked = convert_to_float(op, name, value)
    if not minimum <= checked <= maximum:
        expected = "finite" if minimum == -_FLOAT32_MAX else f"finite and at least {minimum}"
        expected = expected if maximum == _FLOAT32_MAX else f"from {minimum} to {maximum}"
        raise ValueError(f"{op}: {name} must be {expected}, got {value}")
    return checked


def parse_positive_float(op: str, name: str, value: object, maximum: float = _FLOAT32_MAX) -> float:
    """`value` as a float above zero, which by default is finite in float32."""
    checked = convert_to_float(op, name, value)
    if not 0 < checked <= maximum:
        raise ValueError(f"{op}: {name} must be finite and above 0, got {value}")
    return checked


def convert_to_float(op: str, name: str, value: object) -> float:
    """`value` as any float. As in PyTorch a bool counts, for `dropout=False` and the like."""
    if not isinstance(value, _REAL_TYPES):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{op}: {name} must be finite, got an int beyond any float") from None
