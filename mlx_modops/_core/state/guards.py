"""Keeps state that an op changes right under MLX's transforms, or raises.

The state is MLX's random key, or arrays such as running statistics. `mx.compile` and `mx.vmap` run
a function once, so it must be among their inputs. `mx.checkpoint` runs a function twice.
"""

import operator
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from copy import copy
from functools import partial
from inspect import CO_OPTIMIZED
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import mlx.core as mx
from mlx.utils import tree_reduce

from mlx_modops._core.autodiff import Arrays, Axes, Inputs, stack_mapped
from mlx_modops._core.export import is_exporting
from mlx_modops._core.frames import get_call_path, get_frame_storage, iterate_frames
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.rng import generate_seeds, get_random_key
from mlx_modops._core.state import transforms
from mlx_modops._core.state.trace_exit import call_after_trace, raise_after_trace
from mlx_modops._core.state.transforms import Transformed

if TYPE_CHECKING:
    from mlx_modops._core.state.checkpoint import CheckpointCall, CheckpointReplay

# The innermost running `mlx_modops.checkpoint`. Modules report their calls to it.
ACTIVE_CALL: ContextVar["CheckpointCall | CheckpointReplay | None"] = ContextVar(
    "active_call", default=None
)
# Whether one is running its function again, from the saved state.
IS_REPLAYING = ContextVar("is_replaying", default=False)

_SHARED_MASK = (
    "every call or sample would get the same random mask. Pass mx.random.state in both inputs and "
    "outputs of mx.compile. Under mx.vmap, map a key, set mx.random.state[0][...] = key, and set "
    "an unmapped key afterwards. For inference, call eval()"
)
_OTHER_MASK = (
    "mx.checkpoint and mlx.nn.utils.checkpoint do not restore the random state, so the gradient "
    "would use another mask than the output. Use mlx_modops.checkpoint, or set that state from an "
    "array argument"
)
_LOST_UPDATE = (
    "the update of {} would be lost. Pass the model's state in both inputs and outputs of "
    "mx.compile, and under mx.vmap map it too. {}"
)


class Update(NamedTuple):
    """The assignment `holder[key] = new`, to a layer by name or to an array by `...`."""

    holder: Any
    key: Any
    old: mx.array
    new: mx.array


class _GradientTrace:
    """The forward pass of a gradient transform, once it is known to have no placeholders.

    It spares most ops a search of the graph, which would take quadratic time in all. The graph
    keeps it alive, and the first gradient rule closes it. An exception may end the transform before
    that, so it covers only the ops below the calls that all its searches had in common.
    """

    def __init__(self) -> None:
        self.is_open = True
        self.call_path = get_call_path()
        self.reverts: list[Callable[[], None]] = []

    def covers_call(self) -> bool:
        return get_call_path()[: len(self.call_path)] == self.call_path

    def close(self) -> None:
        self.is_open = False
        self.reverts.clear()


class _Captures(list[Transformed]):
    """The result of a search, which the frame of the compiled function keeps alive."""


class _ThreadState(threading.local):
    """Weak references."""

    trace: Callable[[], _GradientTrace | None] = staticmethod(lambda: None)
    captures: Callable[[], _Captures | None] = staticmethod(lambda: None)


_THREAD_STATE = _ThreadState()
# Facts by call stack. Each value holds the code objects whose ids are in its key.
_VERIFIED_STACKS: dict[Hashable, object] = {}


def generate_checked_seeds(
    op: str, shape: Sequence[int], input: mx.array, *others: mx.array | None
) -> tuple[mx.array, mx.array]:
    """The `input` that `op` must use, and seeds for a mask that no running transform repeats."""
    trace = _get_covering_trace()
    if not (trace or transforms.is_tracing()):
        return input, generate_seeds(shape)
    key, arrays = get_random_key(), [input, *(each for each in others if each is not None)]
    if is_recomputing():
        if not (IS_REPLAYING.get() or _check_once("key", lambda: _is_recomputed(key, arrays))):
            _report(ValueError(f"{op}: {_OTHER_MASK}"), transforms.find_captures())
        return input, generate_seeds(shape)

    def report() -> None:
        _report(ValueError(f"{op}: {_SHARED_MASK}"), transforms.find_captures())

    constants = [*map(mx.stop_gradient, arrays)]
    if trace is not None:  # a guard on the seeds costs no gradient rule
        seeds = generate_seeds(shape)
        return input, _attach(seeds, seeds, constants, trace, report)
    if transforms.depends_on_placeholder(key):
        if _is_missing_from_outputs(mx.random.state):
            report()
    else:
        # A constant, as in stochastic depth, shows no transform. The callers' arrays may.
        is_constant = not transforms.may_be_tracer(input)
        inspected = _collect_local_arrays() if is_constant else arrays
        if transforms.depends_on_placeholder(inspected) or (is_constant and _is_traced_once()):
            report()
        else:
            trace = _cover_call(inspected)
    seeds = generate_seeds(shape)
    return _attach(input, seeds, constants, trace, report), seeds


def commit_updates(
    op: str, name: str, advice: str, output: mx.array, updates: Sequence[Update]
) -> mx.array:
    """Apply the updates, and return an `output` whose evaluation evaluates them too.

    A checkpoint's second run applies nothing. The first update stands for all in the checks.

    Args:
        name: What the updates change, for the error.
        advice: The end of that error.
    """
    trace, values = _get_covering_trace(), [update.new for update in updates]
    if not (trace or transforms.is_tracing()):
        apply_updates(updates)
        return cast(mx.array, mx.depends(output, values))
    if is_recomputing():
        return output
    if trace is None:
        if not can_update(updates[0].old, values[0]):
            report_lost_update(op, name, advice)
            return output
        if not transforms.depends_on_placeholder(values[0]):
            trace = _cover_call(values[:1])

    # An assignment by `...` changes the old object, hence the copies.
    reverts = [] if trace is None else trace.reverts
    reverts += [partial(operator.setitem, u.holder, u.key, copy(u.old)) for u in updates]

    def revert_and_report() -> None:
        while reverts:
            reverts.pop()()
        report_lost_update(op, name, advice)

    output = _attach(output, updates[0].old, values, trace, revert_and_report)
    apply_updates(updates)
    return output


def report_lost_update(op: str, name: str, advice: str) -> None:
    """Raise now or after the trace. The arguments are those of `commit_updates`."""
    captures = transforms.find_captures()
    # A model that is not captured would take placeholders from its optimizer if the trace went on.
    is_model_captured = any(_contains_module(each.inputs) for each in captures)
    error = ValueError(f"{op}: {_LOST_UPDATE.format(name, advice)}")
    _report(error, captures if is_model_captured else [])


def is_recomputing() -> bool:
    """Whether a checkpoint is running its function again."""
    if not (IS_REPLAYING.get() or transforms.is_in_backward_pass()):
        return False
    if trace := _get_open_trace():
        trace.close()
    return True


def can_update(state: mx.array, source: mx.array) -> bool:
    """Whether a new value of `state` that depends on `source` would outlive the running trace."""
    if transforms.depends_on_placeholder(state):
        return not _is_missing_from_outputs(state)
    if transforms.may_be_tracer(source):
        return not transforms.depends_on_placeholder(source)
    return not _is_traced_once()


def guard_stale_array(op: str, name: str, advice: str, array: mx.array) -> mx.array:
    """`array`, whose update was skipped. A trace that uses its values ends in an error."""

    def vjp(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
        return cotangent

    rule = weakref.ref(vjp)  # which only a graph with the result keeps alive
    error = ValueError(f"{op}: {_LOST_UPDATE.format(name, advice)}")
    raise_after_trace(error, lambda: rule() is not None)
    identity = mx.custom_function(lambda array: array)
    identity.vjp(vjp)
    return cast(mx.array, identity(array))


def _is_traced_once() -> bool:
    """Whether `mx.compile` or `mx.vmap` is running, for an op whose own arrays cannot tell."""
    return not _check_once("arguments", lambda: not transforms.has_placeholder_arguments())


def apply_updates(updates: Sequence[Update]) -> None:
    for update in updates:
        update.holder[update.key] = update.new
        if call := ACTIVE_CALL.get():
            call.forward_update(update.holder)


def _get_open_trace() -> _GradientTrace | None:
    trace = _THREAD_STATE.trace()
    return trace if trace is not None and trace.is_open else None


def _get_covering_trace() -> _GradientTrace | None:
    trace = _get_open_trace()
    return trace if trace is not None and trace.covers_call() else None


def _cover_call(inspected: Sequence[mx.array]) -> _GradientTrace | None:
    """For arrays without placeholders. A tracer among them then belongs to a gradient."""
    if not any(map(transforms.may_be_tracer, inspected)):
        return None
    trace = _get_open_trace() or _GradientTrace()
    pairs = zip(trace.call_path, get_call_path(), strict=False)
    trace.call_path = tuple(call for call, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    _THREAD_STATE.trace = weakref.ref(trace)
    return trace


def _attach(
    array: mx.array,
    state: mx.array,
    dependencies: Sequence[mx.array],
    trace: _GradientTrace | None,
    report: Callable[[], None],
) -> mx.array:
    """`array`, which now needs the dependencies. Mapping one without `state` calls `report`."""
    if is_exporting():
        return array

    def vjp(primals: Arrays, cotangent: mx.array, output: mx.array) -> Arrays:
        if trace is not None:
            trace.close()
        return [cotangent, *map(mx.zeros_like, primals[1:])]

    def jvp(primals: Arrays, tangents: Inputs) -> mx.array:
        if trace is not None:
            trace.close()
        return mx.zeros_like(primals[0]) if tangents[0] is None else tangents[0]

    def vmap(primals: Arrays, axes: Axes) -> tuple[mx.array, int]:
        if axes[1] is None and any(axis is not None for axis in axes[2:]):
            report()
        # The result must be mapped: some of MLX's rules assume that one of their inputs is.
        stack = stack_mapped(primals, axes)[0]
        return _attach(stack, primals[1], primals[2:], trace, report), 0

    identity = mx.custom_function(lambda primals: primals[0])
    identity.vjp(vjp)
    identity.jvp(jvp)
    identity.vmap(vmap)
    return cast(mx.array, identity([array, state, *dependencies]))


def _report(error: ValueError, captures: Sequence[Transformed]) -> None:
    """Raise now, or after the trace if that would lose the arrays that `captures` name."""
    if trace := _get_open_trace():
        trace.close()
    if captures:
        call_after_trace(_replace_lost_key)
        raise_after_trace(error)
    else:
        _replace_lost_key()
        raise error


def _replace_lost_key() -> None:
    """A failed `mx.compile` may leave a placeholder as the random key."""
    if not transforms.try_evaluate(get_random_key()):
        mx.random.seed(time.time_ns())


def _is_missing_from_outputs(state: object) -> bool:
    """Whether the running `mx.compile` has `state` in its `inputs` alone."""

    def is_missing(captures: Sequence[Transformed]) -> bool:
        return any(_contains(each.inputs, state) for each in captures) and not any(
            _contains(each.outputs, state) for each in captures
        )

    captures = _THREAD_STATE.captures()
    if captures is not None and not is_missing(captures):
        return False
    found = _Captures()

    def has_no_captures() -> bool:
        found.extend(transforms.find_captures())
        return not found

    if not _check_once("captures", has_no_captures):
        codes = [transforms.get_code(each.function) for each in found]
        for frame in [each for each in iterate_frames() if each.f_code in codes][-1:]:
            get_frame_storage(frame)[_Captures] = found
        _THREAD_STATE.captures = weakref.ref(found)
    return is_missing(found)


def _contains(tree: Any, leaf: object) -> bool:
    return bool(tree_reduce(lambda found, each: found or each is leaf, tree, False))


def _contains_module(tree: Any) -> bool:
    from mlx.nn import Module  # here, as it would slow the import of `functional`

    is_module = Module.is_module
    return bool(tree_reduce(lambda found, each: found or is_module(each), tree, False, is_module))


def _collect_local_arrays() -> list[mx.array]:
    """The arrays in the variables of the running functions."""
    frames = (frame for frame in iterate_frames() if frame.f_code.co_flags & CO_OPTIMIZED)
    return [each for frame in frames for each in frame.f_locals.values() if type(each) is mx.array]


def _is_recomputed(key: mx.array, arrays: Sequence[mx.array]) -> bool:
    """Whether the key comes from an argument of the checkpoint that is being recomputed."""
    count = transforms.count_recomputations(key)
    return count > 0 and count == transforms.count_recomputations(key, *arrays)


def _check_once(name: str, check: Callable[[], bool]) -> bool:
    """`check()`, which is not repeated for a call stack where it has passed."""
    key = name, get_call_path()
    if key not in _VERIFIED_STACKS:
        if not check():
            return False
        if len(_VERIFIED_STACKS) >= CACHE_SIZE:
            _VERIFIED_STACKS.clear()
        _VERIFIED_STACKS[key] = [frame.f_code for frame in iterate_frames()]
    return True
