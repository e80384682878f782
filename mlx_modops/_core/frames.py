"""Reads the Python call stack, where MLX offers no hook."""

import sys
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any


def iterate_frames() -> Iterator[FrameType]:
    """The frames of this thread, innermost first."""
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def get_call_path() -> tuple[tuple[int, int], ...]:
    """The code id and instruction of each frame outside the calling module, outermost first."""
    frame: FrameType | None = sys._getframe(1)
    path, module_globals = [], sys._getframe(1).f_globals
    while frame is not None:
        if frame.f_globals is not module_globals:
            path.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(reversed(path))


def find_frame(function: Callable[..., Any]) -> FrameType | None:
    """The innermost running call of `function`."""
    code = function.__code__
    return next((frame for frame in iterate_frames() if frame.f_code is code), None)


def get_frame_storage(frame: FrameType) -> dict[Hashable, Any]:
    """A dict that lives as long as the call of `frame`."""
    storage: dict[Hashable, Any] = frame.f_locals.setdefault("<mlx_modops>", {})
    return storage


def get_caller_name() -> str:
    """The qualified name of the function that called this function's caller, with its module."""
    frame = sys._getframe(2)
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
