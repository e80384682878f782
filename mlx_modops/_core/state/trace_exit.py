"""Defers callbacks and errors until the running transforms have returned.

An exception inside `mx.compile` loses every array of its `inputs`: MLX has replaced them by
placeholders, and puts them back only if the function returns.
"""

import dis
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NoReturn

import mlx.core as mx

from mlx_modops._core.frames import iterate_frames
from mlx_modops._core.state.transforms import (
    AbortTraceError,
    find_transformed_functions,
    is_tracing,
)

# One of the two `sys.monitoring` ids that Python reserves for no kind of tool.
_TOOL_ID = 4
_EVENT = sys.monitoring.events.INSTRUCTION


@dataclass
class _Pending:
    """What one thread has deferred.

    Attributes:
        call_offsets: The running instruction of each frame. One has called the outermost transform.
        functions: Those that were tracing at the first error.
    """

    call_offsets: dict[FrameType, int] = field(default_factory=dict)
    callbacks: list[Callable[[], object]] = field(default_factory=list)
    errors: list[tuple[Exception, Callable[[], bool]]] = field(default_factory=list)
    functions: list[Callable[..., object]] = field(default_factory=list)


_PENDING_BY_THREAD: dict[int, _Pending] = {}
_MONITORED_CODE: list[CodeType] = []
_LOCK = threading.RLock()


def call_after_trace(callback: Callable[[], object]) -> None:
    _get_pending().callbacks.append(callback)


def raise_after_trace(error: Exception, condition: Callable[[], bool] = lambda: True) -> None:
    """Raise the first `error` whose `condition` then holds, and make the next call trace again."""
    pending = _get_pending()
    if not pending.errors:
        pending.functions = [each.function for each in find_transformed_functions()]
    pending.errors.append((error, condition))


def _clear_cache(function: Callable[..., object]) -> None:
    """MLX keys its cache by the function, and erases that key when any called wrapper of it dies.

    This must not run during the function's trace, which holds a pointer into that cache.
    """
    with suppress(AbortTraceError):
        mx.compile(function, inputs=_ABORTING_TUPLE)()


class _AbortingTuple(tuple[()]):
    """`mx.compile` rebuilds the tuples of `inputs` just before it would call the function."""

    def __new__(cls, *items: object) -> NoReturn:
        raise AbortTraceError


_ABORTING_TUPLE: object = tuple.__new__(_AbortingTuple)  # type: ignore[arg-type]


def _get_pending() -> _Pending:
    with _LOCK:
        if not _PENDING_BY_THREAD:
            sys.monitoring.use_tool_id(_TOOL_ID, __package__)
            sys.monitoring.register_callback(_TOOL_ID, _EVENT, _handle_instruction)
        pending = _PENDING_BY_THREAD.setdefault(threading.get_ident(), _Pending())
        for frame in [*iterate_frames()][1:]:
            pending.call_offsets[frame] = frame.f_lasti
            _MONITORED_CODE.append(frame.f_code)
            sys.monitoring.set_local_events(_TOOL_ID, frame.f_code, _EVENT)
        return pending


def _handle_instruction(code: CodeType, offset: int) -> None:
    """Test each frame once, as it resumes."""
    pending, frame = _PENDING_BY_THREAD.get(threading.get_ident()), sys._getframe(1)
    if pending is None or frame not in pending.call_offsets:
        return
    call_offset = pending.call_offsets.pop(frame)
    if is_tracing():
        return
    with _LOCK:
        del _PENDING_BY_THREAD[threading.get_ident()]
        if not _PENDING_BY_THREAD:
            while _MONITORED_CODE:
                sys.monitoring.set_local_events(_TOOL_ID, _MONITORED_CODE.pop(), 0)
            sys.monitoring.free_tool_id(_TOOL_ID)
    for callback in pending.callbacks:
        callback()
    error = next((error for error, condition in pending.errors if condition()), None)
    if error is None:
        return
    for function in pending.functions:
        _clear_cache(function)
    # A frame that resumes elsewhere is handling another exception, which takes precedence.
    offsets = (instruction.offset for instruction in dis.get_instructions(code))
    if offset == next(each for each in offsets if each > call_offset):
        raise error
