"""Export mode, which omits custom functions, as `mx.export_function` cannot serialize them."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps

import mlx.core as mx

from mlx_modops._core.bits import view_as_bits

# MLX does not report whether a trace is for an export, so `exportable` sets this flag.
_IS_EXPORTING = ContextVar("is_exporting", default=False)
is_exporting = _IS_EXPORTING.get


def exportable[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """A function or model for inference, in a form that `mx.export_function` takes.

    It gives the same results from the same ops and kernels, but without their rules for transforms.
    Where an op had those, MLX raises `ValueError` at a gradient, and at a new shape if `shapeless`.
    """
    if not callable(function):
        raise TypeError(f"exportable: function must be callable, got {type(function).__name__}")

    @wraps(function, updated=())
    def call_without_rules(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        token = _IS_EXPORTING.set(True)
        try:
            return function(*arguments, **keywords)
        finally:
            _IS_EXPORTING.reset(token)

    return call_without_rules


def block_gradients(array: mx.array) -> mx.array:
    """The same array, through views that MLX refuses to differentiate. They copy nothing."""
    is_float = mx.issubdtype(array.dtype, mx.floating)
    return view_as_bits(array).view(array.dtype) if is_float else array
