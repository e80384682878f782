"""Activation checkpointing that replays the random state and updates buffers once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import copy_context
from copy import copy
from functools import partial, update_wrapper
from typing import Any, NamedTuple, NoReturn, cast

import mlx.core as mx
import mlx.nn
from mlx.utils import tree_map

from mlx_modops._core.autodiff import Axes, stack_mapped
from mlx_modops._core.export import is_exporting
from mlx_modops._core.rng import get_random_key
from mlx_modops._core.state.guards import ACTIVE_CALL, IS_REPLAYING
from mlx_modops._core.state.transforms import is_tracing

type Arrays = list[mx.array]
# A module, or a list or dict in one.
type Holder = Any


def checkpoint[**Arguments, Result](
    module_or_function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """A function with the same results and gradients that stores no intermediate arrays.

    The backward pass runs `module_or_function` again, with the same dropout masks, and without a
    second update of any buffer. Gradients pass through its results, and through arrays that it
    assigns to attributes of its modules.

    Every parameter that it uses gets its gradient. Memory is saved if that parameter is an
    argument, or belongs to `module_or_function`, to a module among the arguments, or to a module
    of this library that it calls.
    """
    if not callable(module_or_function):
        kind = type(module_or_function).__name__
        raise TypeError(f"checkpoint: module_or_function must be callable, got {kind}")

    # Unlike a closure, a partial is copied and pickled with its module.
    wrapper = partial(_call_with_checkpoint, module_or_function)
    return update_wrapper(wrapper, module_or_function, updated=())


def get_checkpointed(value: object) -> object:
    """The argument of `checkpoint`, if `value` is its result, and otherwise None."""
    is_wrapper = isinstance(value, partial) and value.func is _call_with_checkpoint
    return cast(partial[Any], value).args[0] if is_wrapper else None


def _call_with_checkpoint(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if is_exporting() or not is_tracing():
        return function(*arguments, **keywords)
    return CheckpointCall(function, (arguments, keywords)).run()


class _InputIndex(int):
    """Stands for one of a call's inputs among its arguments."""


class _Parameter(NamedTuple):
    """A parameter in the saved state, and its index among the call's inputs."""

    array: mx.array
    input_index: int


class CheckpointCall:
    """One call of a checkpointed function.

    Its inputs are the random key, the array arguments and the trainable parameters. The first run
    gets them through `stop_gradient`, so MLX differentiates that run only for arrays that the
    function reaches in another way. `mx.checkpoint` gives the gradients of the inputs.
    """

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self._function, self._outer = function, ACTIVE_CALL.get()
        self._context, self._stream = copy_context(), mx.default_stream(mx.default_device())
        self._inputs: Arrays = [copy(get_random_key())]
        self._detached: Arrays = [self._inputs[0]]
        self._modules: dict[int, tuple[mlx.nn.Module, bool]] = {}
        self._saved: list[tuple[Holder, dict[Any, Any]]] = []
        self._constants: Arrays = []
        self._assigned: list[tuple[Holder, Any]] = []
        self._arguments = _map_leaves(
            lambda leaf: self._add_input(leaf) if isinstance(leaf, mx.array) else leaf, arguments
        )

    def add_module(self, module: mlx.nn.Module) -> None:
        """Save the state of a module and of its descendants, and detach their parameters."""
        if id(module) in self._modules:
            return
        if self._outer is not None:
            self._outer.add_module(module)
        self._modules[id(module)] = module, module.training
        for holder, prefix in _iterate_holders(module):
            saved = _get_items(holder)
            for key, value in saved.items():
                path = f"{prefix}{key}" if prefix else key
                if isinstance(value, mlx.nn.Module):
                    self.add_module(value)
                elif _is_float(value) and module.trainable_parameter_filter(module, path, value):
                    saved[key] = _Parameter(copy(value), self._add_input(value))
                elif isinstance(value, mx.array):
                    self._constants.append(value)
                    saved[key] = copy(value)  # the function may update it in place
            self._saved.append((holder, saved))
            parameters = {key: each for key, each in saved.items() if type(each) is _Parameter}
            detached = {key: self._detached[each.input_index] for key, each in parameters.items()}
            _set_items(holder, _get_items(holder) | detached)

    def forward_update(self, array: object) -> None:
        """Repeat an in-place update of a detached input on the caller's array."""
        for original, detached in zip(self._inputs, self._detached, strict=True):
            if detached is array:
                original[...] = _join_derivatives([detached], [original], [])[0]
                if self._outer is not None:
                    self._outer.forward_update(original)

    def run(self) -> Any:
        result, first_outputs = self._run_first()
        inputs, self._inputs, self._detached, self._constants = self._inputs, [], [], []
        if not first_outputs:
            return result
        pending = [first_outputs]

        def compute(inputs: Arrays) -> Arrays:
            return pending.pop() if pending else self._context.copy().run(self._replay, inputs)

        outputs = iter(_join_derivatives(first_outputs, mx.checkpoint(compute)(inputs), inputs))
        result = _map_leaves(lambda leaf: next(outputs) if _is_float(leaf) else leaf, result)
        for (holder, key), output in zip(self._assigned, outputs, strict=True):
            holder[key] = output
        return result

    def _add_input(self, array: mx.array) -> _InputIndex:
        self._inputs.append(array)
        self._detached.append(cast(mx.array, _make_distinct(mx.stop_gradient(array))))
        return _InputIndex(len(self._inputs) - 1)

    def _run_first(self) -> tuple[Any, Arrays]:
        token = ACTIVE_CALL.set(self)
        try:
            result = self._call_function(self, self._detached)
        finally:
            ACTIVE_CALL.reset(token)
            originals = dict(zip(map(id, self._detached), self._inputs, strict=True))
            for holder, _ in self._saved:
                items = _get_items(holder).items()
                _set_items(holder, {key: originals.get(id(value), value) for key, value in items})
        known_ids = {*map(id, self._inputs), *map(id, self._constants)}
        self._assigned = [
            (holder, key)
            for module, _ in self._modules.values()
            for holder, prefix in _iterate_holders(module)
            for key, value in _get_items(holder).items()
            if _is_float(value) and id(value) not in known_ids
            if f"{prefix}{key}" not in module._no_grad
        ]
        return result, self._collect_outputs(result)

    def _replay(self, inputs: Arrays) -> Arrays:
        """Run the function from the saved state, and leave the present state as it is."""
        IS_REPLAYING.set(True)
        inputs = [each if _is_float(each) else mx.stop_gradient(each) for each in inputs]
        replay = CheckpointReplay(inputs)
        ACTIVE_CALL.set(replay)
        with ExitStack() as restore, mx.stream(self._stream):
            restore.callback(_set_random_key, copy(get_random_key()))
            _set_random_key(inputs[0])
            for holder, key in self._assigned:  # this write also reaches tied names
                if isinstance(holder, mlx.nn.Module) and key in holder:
                    restore.callback(holder.__setitem__, key, holder[key])
            for holder, saved in self._saved:
                restore.callback(_set_items, holder, _get_items(holder))
                _set_items(holder, {key: replay.restore_value(each) for key, each in saved.items()})
            for module, is_training in self._modules.values():
                restore.callback(module._set_training_mode, module.training)
                module._set_training_mode(is_training)
            outputs = self._collect_outputs(self._call_function(replay, inputs))
        # `mx.vjp` pairs cotangents with the wrong outputs after one from `stop_gradient`.
        return [output[None].squeeze(0) for output in outputs]

    def _call_function(self, run: "CheckpointCall | CheckpointReplay", inputs: Arrays) -> Any:
        tree = arguments, keywords = _map_leaves(
            lambda leaf: inputs[leaf] if isinstance(leaf, _InputIndex) else leaf, self._arguments
        )
        leaves = _list_leaves(tree)
        for leaf in (getattr(self._function, "__self__", self._function), *leaves):
            if isinstance(leaf, mlx.nn.Module):
                run.add_module(leaf)
        result = self._function(*arguments, **keywords)
        if [*map(id, _list_leaves(tree))] != [*map(id, leaves)]:
            raise ValueError(
                "checkpoint: the function changed a list or dict among its arguments, which are "
                "copies; return the new values instead"
            )
        return result

    def _collect_outputs(self, result: Any) -> Arrays:
        """The float arrays that the function has returned or assigned."""
        leaves = _list_leaves(result)
        for leaf in leaves:
            if not isinstance(leaf, (mx.array, int, float, str, type(None))):
                raise TypeError(
                    "checkpoint: the result must be a tree of arrays, numbers, strings and None, "
                    f"got {type(leaf).__name__}"
                )
        return [*filter(_is_float, leaves), *(holder[key] for holder, key in self._assigned)]


class CheckpointReplay:
    """A later run. It swaps each module's parameters for inputs where the first run detached them.

    An earlier read gets its gradient from the first run, and must not get it again.
    """

    def __init__(self, inputs: Arrays) -> None:
        self._inputs = inputs
        self._replacements: dict[int, tuple[mx.array, mx.array]] = {}
        self._module_ids: set[int] = set()

    def restore_value(self, saved: Any) -> Any:
        if type(saved) is not _Parameter:
            return copy(saved) if isinstance(saved, mx.array) else saved
        array = copy(saved.array)
        self._replacements[id(array)] = array, self._inputs[saved.input_index]
        return array

    def add_module(self, module: mlx.nn.Module) -> None:
        if id(module) in self._module_ids:
            return
        self._module_ids.add(id(module))
        for holder, _ in _iterate_holders(module):
            items = _get_items(holder)
            for key, value in items.items():
                if isinstance(value, mlx.nn.Module):
                    self.add_module(value)
                elif id(value) in self._replacements:
                    items[key] = self._replacements[id(value)][1]
            _set_items(holder, items)

    def forward_update(self, array: object) -> None:
        """The first run has updated the caller's arrays."""


# `mx.compile` fails on a graph that splits both an array and the `stop_gradient` of that array.
_make_distinct = mx.custom_function(lambda array: array)
_make_distinct.vjp(lambda array, cotangent, output: cotangent)


def _join_derivatives(first: Arrays, recomputable: Arrays, inputs: Arrays) -> Arrays:
    """Either of two equal lists, with the derivatives of both."""

    def jvp(primals: list[Arrays], tangents: list[list[mx.array | None]]) -> Arrays:
        return [
            sum((each for each in pair if each is not None), mx.zeros_like(primal))
            for primal, *pair in zip(primals[0], *tangents, strict=True)
        ]

    def vmap(primals: list[Arrays], axes: list[Axes]) -> tuple[Arrays, list[int]]:
        stacks, count = stack_mapped([*primals[0], *primals[1]], [*axes[0], *axes[1]]), len(axes[0])
        return _join_derivatives(stacks[:count], stacks[count:], []), [0] * count

    joined = mx.custom_function(lambda first, recomputable: first)
    joined.vjp(lambda _, cotangents, __: (_limit_to_first_order(cotangents, inputs), cotangents))
    joined.jvp(jvp)
    joined.vmap(vmap)
    return cast(Arrays, joined(first, recomputable))


def _limit_to_first_order(cotangents: Arrays, inputs: Arrays) -> Arrays:
    """A gradient through the first run has no derivative for the inputs, which are detached."""

    def raise_error(*arguments: Any) -> NoReturn:
        raise ValueError(
            "checkpoint: a second derivative needs every differentiated array to be an argument, "
            "or a trainable parameter of a module that is checkpointed or passed as an argument"
        )

    identity = mx.custom_function(lambda cotangents, inputs: cotangents)
    identity.vjp(raise_error)
    identity.jvp(raise_error)
    return cast(Arrays, identity(cotangents, inputs))


def _iterate_holders(holder: Holder, prefix: str = "") -> Iterator[tuple[Holder, str]]:
    """A module and its lists and dicts, with their paths. It does not enter other modules."""
    yield holder, prefix
    for key, value in _get_items(holder).items():
        if isinstance(value, (dict, list)) and not isinstance(value, mlx.nn.Module):
            yield from _iterate_holders(value, f"{prefix}{key}.")


def _get_items(holder: Holder) -> dict[Any, Any]:
    return dict(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _set_items(holder: Holder, items: dict[Any, Any]) -> None:
    """Replace the contents, without a module's hooks."""
    holder.clear()
    if isinstance(holder, mlx.nn.Module):
        dict.update(holder, items)
    elif isinstance(holder, dict):
        holder.update(items)
    else:
        holder.extend(items.values())


def _set_random_key(key: mx.array) -> None:
    get_random_key()[...] = key


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(function, tree, is_leaf=mlx.nn.Module.is_module)


def _list_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _map_leaves(leaves.append, tree)
    return leaves


def _is_float(value: object) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.inexact)
