"""The plan cache: validation and dispatch run once for each combination of shapes and options."""

import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import mlx.core as mx

from mlx_modops._core.export import is_exporting
from mlx_modops._core.kernel_mode import allows_tf32, call_in_mode, get_kernel_mode
from mlx_modops._core.limits import MAX_PLAN_COUNT

# Executes an op on arrays of the shapes and dtypes that it was planned for.
type Executor = Callable[..., mx.array]
# The kernel mode, the name of the stream, and the flags for exporting and for TF32.
type ContextKey = tuple[str, str, bool, bool]

# A generational cache, so that shapes that occur once do not evict those that recur.
_RECENT: dict[Hashable, Callable[..., Any]] = {}
_OLDER: dict[Hashable, Callable[..., Any]] = {}
_last_stream: tuple[mx.Stream | None, str] = None, ""


def run_cached_plan[Result](
    plan: Callable[..., Callable[..., Result]],
    subject: Hashable,
    arrays: Sequence[mx.array | None],
    *options: object,
) -> Result:
    """`plan(subject, *arrays, *options)(*arrays)`, where the result of `plan` is cached.

    `plan` may read the arrays' shapes and dtypes, and must not retain the arrays. Arrays and
    options may be unvalidated user input, but `subject` must be valid and hashable.
    """
    key: Hashable
    context = get_context_key()
    try:
        array_types = [each if each is None else (each.shape, each.dtype) for each in arrays]
        # Unlike a tuple, a pickle distinguishes 1, True and 1.0, matches NaN, and accepts lists.
        key = (plan, subject, pickle.dumps(options), context, *array_types)
        executor = _RECENT.get(key)
    except Exception:  # an argument of the wrong type, which `plan` will report
        key = executor = None
    if executor is None:
        # In the mode of the key: another thread may change the default meanwhile.
        executor = _OLDER.get(key) or call_in_mode(context[0], plan, subject, *arrays, *options)
        if key is not None:
            _store_plan(key, executor)
    result: Result = executor(*arrays)
    return result


def plan_zeros(shape: Sequence[int], dtype: mx.Dtype) -> Executor:
    """The executor of an op whose result is empty or all zeros."""
    return lambda *arrays: mx.zeros(shape, dtype)


def _store_plan(key: Hashable, executor: Callable[..., Any]) -> None:
    global _RECENT, _OLDER
    if len(_RECENT) >= MAX_PLAN_COUNT // 2:
        _RECENT, _OLDER = {}, _RECENT
    _RECENT[key] = executor


def clear_plan_cache() -> None:
    _RECENT.clear()
    _OLDER.clear()


def get_context_key() -> ContextKey:
    """What a plan depends on, besides its arguments."""
    global _last_stream
    stream, (last_stream, name) = mx.default_stream(mx.default_device()), _last_stream
    # Streams do not hash by value, and naming one is slow.
    if not name or stream != last_stream:
        _last_stream = stream, (name := repr(stream))
    return get_kernel_mode(), name, is_exporting(), allows_tf32()
