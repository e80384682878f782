"""The user's choices of whether ops run on this library's kernels, and with TF32.

The kernel mode is the last of a stack of settings: that of the current context inside a `with`
block, and that of the process outside one.
"""

import opcode
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import islice
from threading import RLock
from types import FrameType
from typing import Literal, NamedTuple, get_args
from weakref import ref

import mlx.core as mx

Mode = Literal["auto", "off", "require"]


class _Setting(NamedTuple):
    """`owner()` is the result of `use_kernels` that can still revoke `mode`, or None."""

    mode: str
    owner: Callable[[], object] = lambda: None


type _Stack = tuple[_Setting, ...]


def _check_mode(source: str, mode: str) -> str:
    if mode not in get_args(Mode):
        raise ValueError(f"{source} must be 'auto', 'off' or 'require', got {mode!r}")
    return mode


_process_stack: _Stack = (
    _Setting(_check_mode("MLX_MODOPS_KERNELS", os.environ.get("MLX_MODOPS_KERNELS") or "auto")),
)
_PROCESS_STACK_LOCK = RLock()
_CONTEXT_STACK: ContextVar[_Stack] = ContextVar("kernel_mode", default=())


def use_kernels(mode: Mode) -> AbstractContextManager[object]:
    """Choose whether ops run on this library's GPU kernels.

    A `with` block applies to its own thread or asyncio task only. A bare call sets the default of
    the process or, inside a block, the mode for the rest of that block. A function under
    `mx.compile` keeps the mode in which it was traced.

    Args:
        mode: `"auto"` uses kernels on a GPU, and plain MLX ops on the CPU or where a kernel fails
            its self-test. `"off"` always uses plain MLX ops. `"require"` raises
            `RuntimeError` where `"auto"` would fall back. The default is the environment variable
            `MLX_MODOPS_KERNELS`, or `"auto"`.
    """
    scope = _ModeScope(_check_mode("use_kernels: mode", mode))
    # Otherwise other threads would see `mode` between this call and `__enter__`.
    if not _is_entering_with_block(sys._getframe().f_back):
        _push_on_active_stack(scope.setting)
    return scope


def get_kernel_mode() -> str:
    return (_CONTEXT_STACK.get() or _process_stack)[-1].mode


def call_in_mode[Result](mode: str, function: Callable[..., Result], *arguments: object) -> Result:
    """Returns `function(*arguments)`, which runs in `mode` whatever other threads set meanwhile."""
    token = _CONTEXT_STACK.set((_Setting(mode),))
    try:
        return function(*arguments)
    finally:
        _CONTEXT_STACK.reset(token)


def allows_tf32() -> bool:
    """MLX's own switch for float32 products on tensor cores."""
    return bool(mx.config.get("MLX_ENABLE_TF32", 1))


class _ModeScope(AbstractContextManager[object]):
    """Entering it revokes the effect of the call, and applies the mode to the current context."""

    def __init__(self, mode: str) -> None:
        self.setting = _Setting(mode, ref(self))

    def __enter__(self) -> object:
        self._revoke_call()
        # A distinct setting, so that a nested entry does not revoke it.
        _CONTEXT_STACK.set(_push(_CONTEXT_STACK.get(), self.setting._replace()))
        return self

    def __exit__(self, *exception: object) -> None:
        self._revoke_call()
        stack = _CONTEXT_STACK.get()
        if indices := [index for index, each in enumerate(stack) if each.owner() is self]:
            _CONTEXT_STACK.set(stack[: indices[-1]])

    def _revoke_call(self) -> None:
        global _process_stack
        _CONTEXT_STACK.set(_remove(_CONTEXT_STACK.get(), self.setting))
        with _PROCESS_STACK_LOCK:
            _process_stack = _remove(_process_stack, self.setting)


def _push_on_active_stack(setting: _Setting) -> None:
    global _process_stack
    if stack := _CONTEXT_STACK.get():
        _CONTEXT_STACK.set(_push(stack, setting))
    else:
        with _PROCESS_STACK_LOCK:
            _process_stack = _push(_process_stack, setting)


def _push(stack: _Stack, setting: _Setting) -> _Stack:
    """Also drops each irrevocable setting under another one, so that the stack stays bounded."""
    pairs = zip(stack, (*stack[1:], setting), strict=False)
    return (*(lower for lower, upper in pairs if lower.owner() or upper.owner()), setting)


def _remove(stack: _Stack, setting: _Setting) -> _Stack:
    return tuple(each for each in stack if each is not setting)


def _is_entering_with_block(caller: FrameType | None) -> bool:
    """Whether the call that `caller` is executing is the expression of a `with` statement."""
    if caller is None:
        return False
    names = (opcode.opname[code] for code in caller.f_code.co_code[caller.f_lasti + 2 :: 2])
    following = [*islice((name for name in names if name != "CACHE"), 2)]
    # Python 3.12 and 3.13, then 3.14 and later.
    return following[:1] == ["BEFORE_WITH"] or following == ["COPY", "LOAD_SPECIAL"]
