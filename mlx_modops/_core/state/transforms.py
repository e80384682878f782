"""Detects MLX's function transforms, for which MLX has no API.

Each test observes a side effect of a transform. test_transform_detection.py fails if one of
those changes. A *tracer* is an array that depends on an argument of a running transform. A
*placeholder* is the array without values that `mx.compile` or `mx.vmap` passes as that argument.
"""

import gc
import inspect
import io
import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_modops._core.frames import iterate_frames

_CALL_NUMBERS = itertools.count()
# A compiled function answers from its cache, unless an argument is a tracer.
_get_call_number = mx.compile(lambda array: next(_CALL_NUMBERS), shapeless=True)


class AbortTraceError(Exception):
    """Ends a trace early."""


class _Markers(NamedTuple):
    """Placeholders of ended traces. MLX clears the tracer flag only if a trace ends normally."""

    flagged: mx.array
    cleared: mx.array


@lru_cache(1)
def _get_markers() -> _Markers:
    placeholders = []

    def keep(placeholder: mx.array) -> mx.array:
        placeholders.append(placeholder)
        if len(placeholders) == 1:
            raise AbortTraceError
        return placeholder

    for _ in _Markers._fields:
        with suppress(AbortTraceError):
            mx.vmap(keep)(mx.array([0]))
    return _Markers(*placeholders)


def _reaches_tracer(*trees: Any) -> bool:
    """Whether the first placeholder that `mx.eval` meets is a tracer. It then runs nothing."""
    try:
        mx.eval(*trees, _get_markers().cleared)
    except (ValueError, RuntimeError) as error:
        _require_placeholder_error(error)
        return isinstance(error, ValueError)
    raise RuntimeError("mlx_modops does not support this MLX release: it evaluated a placeholder")


def _require_placeholder_error(error: Exception) -> None:
    if not str(error).startswith("[eval] Attempting to eval an array"):
        raise error


def may_be_tracer(array: mx.array) -> bool:
    """Exact and fast, except that it is always true where `mx.compile` is disabled."""
    is_cached = next(_CALL_NUMBERS) > (number := _get_call_number(array))
    return not is_cached and bool(number != _get_call_number(array))


def _is_tracer(marker: mx.array) -> bool:
    return may_be_tracer(marker) and _reaches_tracer(marker)


def is_tracing() -> bool:
    """Whether any transform is running in this thread."""
    return _is_tracer(_get_markers().flagged)


def is_in_backward_pass() -> bool:
    """Whether a gradient rule is running, as `mx.checkpoint`'s is. Any array is then a tracer."""
    return _is_tracer(_get_markers().cleared)


def depends_on_placeholder(tree: Any) -> bool:
    """For a forward pass. It takes time linear in the unevaluated graph."""
    return _reaches_tracer(tree)


def count_recomputations(*arrays: mx.array) -> int:
    """How many `mx.checkpoint` recomputations the arrays descend from. Linear in the graph."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return graph.getvalue().count('label ="Depends"')


class Transformed(NamedTuple):
    """A transformed function, with the `inputs` and `outputs` of `mx.compile` if it has any."""

    function: Callable[..., Any]
    inputs: Any = None
    outputs: Any = None


def find_transformed_functions() -> list[Transformed]:
    """Those whose code is running, so that they may be tracing now. It scans the heap."""
    code_ids = {id(None), *(id(frame.f_code) for frame in iterate_frames())}
    found, wrapper_type = [], type(_get_call_number)
    for wrapper in gc.get_referrers(wrapper_type):
        if type(wrapper) is wrapper_type:
            _, *options, function = gc.get_referents(wrapper)
            if id(get_code(function)) in code_ids:
                found.append(Transformed(function, *options))
    return found


def find_captures() -> list[Transformed]:
    """The running compiled functions that have placeholders in their `inputs`.

    There are several if they nest, or if one function was compiled twice with the same state.
    """
    return [each for each in find_transformed_functions() if not try_evaluate(each.inputs)]


def has_placeholder_arguments() -> bool:
    """Whether a running transformed function has any placeholder. It scans the heap."""
    found = find_transformed_functions()
    code_ids = {id(get_code(each.function)) for each in found}
    frames = [frame for frame in iterate_frames() if id(frame.f_code) in code_ids]
    values = [value for frame in frames for value in _get_arguments(frame)]
    trees = [value for value in values if type(value) in (mx.array, list, tuple, dict)]
    return depends_on_placeholder([trees, [each.inputs for each in found]])


def _get_arguments(frame: FrameType) -> list[object]:
    names, variadic, keywords, variables = inspect.getargvalues(frame)
    return [variables.get(name) for name in (*names, variadic, keywords) if name is not None]


def get_code(function: Callable[..., Any]) -> CodeType | None:
    """The code that a call of `function` starts with, if it is Python's."""
    if isinstance(function, partial):
        return get_code(function.func)
    if type(function) is type(_get_call_number):  # the result of a transform
        return get_code(gc.get_referents(function)[-1])
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def try_evaluate(tree: Any) -> bool:
    """Evaluate `tree`, unless it depends on a placeholder of any trace. Valid in either pass."""
    try:
        mx.eval(tree)
    except (ValueError, RuntimeError) as error:
        _require_placeholder_error(error)
        return False
    return True
