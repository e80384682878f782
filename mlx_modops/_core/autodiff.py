"""Custom vjp, jvp and vmap rules for kernels and other code that MLX cannot transform.

A `Differentiable` derives every rule but its vjp from a reference implementation in plain MLX ops.
The rules of a `LinearMap` call the map and its adjoint, so they run on the same kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, cast

import mlx.core as mx

from mlx_modops._core.export import block_gradients, is_exporting
from mlx_modops._core.kernel_mode import call_in_mode, get_kernel_mode
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.plans import ContextKey, Executor, get_context_key, run_cached_plan

type Arrays = Sequence[mx.array]
type Inputs = Sequence[mx.array | None]
type Axes = Sequence[int | None]
type Function = Callable[..., Arrays]
type Backward = Mapping[tuple[int, ...], Function | None]


@dataclass(frozen=True, eq=False)
class Differentiable:
    """An op of positional arrays, of which optional ones may be None.

    Attributes:
        reference: `reference(*inputs)` returns the op's results. Only the first has a gradient.
        forward: `forward(*inputs)` returns the same results, then anything else to be saved.
        backward: Maps positions of inputs to `gradients(cotangent, saved, *inputs)`, which returns
            one array for each position. `saved` is all that `forward` returned after its first
            result. MLX runs an entry only if one of its gradients is used. A rule that is None, or
            no mapping at all, differentiates `reference`. An input in no entry is a constant.
        has_transformable_rules: Whether `backward` uses only ops that MLX can transform.
    """

    reference: Function
    forward: Function
    backward: Backward | None = None
    has_transformable_rules: bool = False

    def __call__(self, *inputs: mx.array | None) -> Arrays:
        """The results of `forward`. Those beyond the results of `reference` are internal."""
        return self.plan_results(None, *inputs)(*inputs)

    def plan(self, *inputs: mx.array | None) -> Executor:
        """The executor of the first result. It depends only on which `inputs` are None."""
        function = self._get_function(inputs)
        return lambda *arrays: function([array for array in arrays if array is not None])[0]

    def plan_results(self, count: int | None, *inputs: mx.array | None) -> Function:
        """As `plan`, for the first `count` results, or all of them if it is None."""
        function = self._get_function(inputs)

        def execute(*arrays: mx.array | None) -> Arrays:
            results = function([array for array in arrays if array is not None])
            return [results[0], *map(mx.stop_gradient, results[1:count])]

        return execute

    def _get_function(self, inputs: Inputs) -> Function:
        return _get_custom_function(
            self, tuple([array is not None for array in inputs]), get_context_key()
        )


@lru_cache(CACHE_SIZE)
def _get_custom_function(
    op: Differentiable, is_given: tuple[bool, ...], context: ContextKey
) -> Function:
    return call_in_mode(context[0], _build_custom_function, op, is_given)


def _build_custom_function(op: Differentiable, is_given: tuple[bool, ...]) -> Function:
    """The op as a function of a list of its given inputs: MLX's rules miscount None arguments."""
    given = [position for position, flag in enumerate(is_given) if flag]
    count = len(given)

    # A missing input selects the None that is appended to the given ones.
    select = itemgetter(*(given.index(i) if flag else -1 for i, flag in enumerate(is_given)))

    def expand_inputs(arrays: Arrays) -> Inputs:
        return arrays[:count] if count == len(is_given) else cast(Inputs, select((*arrays, None)))

    def run_reference(*arrays: mx.array) -> Arrays:
        return op.reference(*expand_inputs(arrays))

    # Both functions take the given inputs, the cotangent, and then the saved arrays.
    def compute_reference_gradients(positions: Sequence[int], *arrays: mx.array) -> Arrays:
        _, gradients = mx.vjp(
            lambda *inputs: run_reference(*inputs)[0], [*arrays[:count]], [arrays[count]]
        )
        return [gradients[given.index(i)] for i in positions if is_given[i]]

    def apply_rule(rule: Function, positions: Sequence[int], *arrays: mx.array) -> Arrays:
        gradients = rule(arrays[count], arrays[count + 1 :], *expand_inputs(arrays))
        return [gradient for i, gradient in zip(positions, gradients, strict=True) if is_given[i]]

    def build_gradient_function(positions: Sequence[int], rule: Function | None) -> Function:
        derived = partial(compute_reference_gradients, positions)
        custom = derived if rule is None else partial(apply_rule, rule, positions)
        if rule is None or op.has_transformable_rules:
            return lambda arrays: custom(*arrays)
        return _attach_reference_rules(custom, derived)

    backward = {
        tuple(i for i in positions if is_given[i]): build_gradient_function(positions, rule)
        for positions, rule in (op.backward or {tuple(given): None}).items()
        if any(is_given[i] for i in positions)
    }

    def vjp(inputs: Arrays, cotangents: Arrays, results: Arrays) -> Arrays:
        arrays = [*inputs, cotangents[0].astype(results[0].dtype), *results[1:]]
        gradients: dict[int, mx.array] = {}
        for positions, function in backward.items():
            gradients.update(zip(positions, function(arrays), strict=True))
        # MLX matches gradients to arguments by position, and trusts their dtypes.
        return [
            gradients[i].astype(array.dtype) if i in gradients else mx.zeros_like(array)
            for i, array in zip(given, inputs, strict=True)
        ]

    forward = op.forward if all(is_given) else lambda *arrays: op.forward(*expand_inputs(arrays))
    return _attach_reference_rules(forward, run_reference, vjp)


def _attach_reference_rules(
    forward: Function, reference: Function, vjp: Function | None = None
) -> Function:
    """`forward` on a list of arrays, with the rules of `reference` and optionally its own `vjp`."""

    def run_padded_reference(*primals: mx.array) -> Arrays:
        """The results of `reference`, then zeros in the shapes of the arrays `forward` saves."""
        results = reference(*primals)
        saved = forward(*primals)[len(results) :]
        return [*results, *(mx.zeros(array.shape, array.dtype) for array in saved)]

    def reference_vjp(primals: Arrays, cotangents: Arrays, results: Arrays) -> Arrays:
        return mx.vjp(reference, [*primals], [*cotangents])[1]

    def jvp(primals: Arrays, tangents: Inputs) -> Arrays:
        active = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}

        def run_with_primals(*arrays: mx.array) -> Arrays:
            replaced = dict(enumerate(primals)) | dict(zip(active, arrays, strict=True))
            return run_padded_reference(*replaced.values())

        return mx.jvp(run_with_primals, [primals[i] for i in active], [*active.values()])[1]

    def vmap(primals: Arrays, axes: Axes) -> Arrays:
        return mx.vmap(run_padded_reference, in_axes=tuple(axes))(*primals)

    return attach_rules(forward, vjp or reference_vjp, jvp, vmap)


class LinearMap(ABC):
    """A linear or affine map of its first array. Subclasses are frozen dataclasses.

    Further arrays, such as indices, parameterize the map. They have no gradient, and the adjoint
    receives them too. Axis 0 of every array and of the result is the batch axis.
    """

    @abstractmethod
    def plan_computation(self, *arrays: Any, **unused: Any) -> Executor:
        """The executor of the map. MLX never transforms it, so it may launch kernels."""

    @abstractmethod
    def get_adjoint(self) -> "LinearMap":
        """The transpose of the linear part."""

    def apply_batched(self, stacks: Arrays, is_mapped: Sequence[bool]) -> mx.array:
        """The vmap rule. `stacks` have a leading mapped axis, along which some are broadcast."""
        result = self(*(array.flatten(0, 1) for array in stacks))
        return result.reshape(*stacks[0].shape[:2], *result.shape[1:])

    def plan(self, *arrays: mx.array) -> Executor:
        """The executor of `plan_computation`, with vjp, jvp and vmap rules."""
        function = _attach_linear_rules(self, self.plan_computation(*arrays))
        return lambda input, *indices: function([input, *map(mx.stop_gradient, indices)])[0]

    def __call__(self, *arrays: mx.array) -> mx.array:
        return run_cached_plan(LinearMap.plan, self, arrays)


def _attach_linear_rules(op: LinearMap, compute: Executor) -> Function:
    adjoint = op.get_adjoint()

    def vjp(primals: Arrays, cotangents: Arrays, results: Arrays) -> Arrays:
        return [adjoint(cotangents[0], *primals[1:]), *map(mx.zeros_like, primals[1:])]

    def jvp(primals: Arrays, tangents: Arrays) -> Arrays:
        return [adjoint.get_adjoint()(tangents[0], *primals[1:])]

    def vmap(primals: Arrays, axes: Axes) -> Arrays:
        return [op.apply_batched(stack_mapped(primals, axes), [axis is not None for axis in axes])]

    return attach_rules(lambda *arrays: [compute(*arrays)], vjp, jvp, vmap)


def stack_mapped(primals: Arrays, axes: Axes) -> list[mx.array]:
    """The arrays of a vmap rule with the mapped axis first. Unmapped ones are broadcast."""
    pairs = list(zip(primals, axes, strict=True))
    length = next(array.shape[axis] for array, axis in pairs if axis is not None)
    return [
        mx.broadcast_to(a, (length, *a.shape)) if axis is None else mx.moveaxis(a, axis, 0)
        for a, axis in pairs
    ]


def attach_rules(forward: Function, vjp: Function, jvp: Function, vmap: Function) -> Function:
    """`forward(*primals)` as a custom function of a list, valid for one `get_context_key()`.

    Args:
        vjp: `vjp(primals, cotangents, results)` returns a gradient for every primal.
        jvp: `jvp(primals, tangents)` gets None for a primal that has no tangent.
        vmap: `vmap(primals, axes)` returns results whose first axis is the mapped one.
    """
    if is_exporting():
        return lambda primals: [*map(block_gradients, forward(*primals))]
    stream, mode = mx.default_stream(mx.default_device()), get_kernel_mode()

    def call_in_context(rule: Function, *arguments: Any) -> Arrays:
        """A rule runs after the caller has left any `mx.stream` or `use_kernels` block."""
        # `mx.stream` also sets and restores the default device, which all threads share.
        if mx.default_stream(mx.default_device()) == stream:
            return call_in_mode(mode, rule, *arguments)
        with mx.stream(stream):
            return call_in_mode(mode, rule, *arguments)

    def run_vmap(primals: Arrays, axes: Axes) -> tuple[Arrays, list[int]]:
        results = call_in_context(vmap, primals, axes)
        return results, [0] * len(results)

    function = mx.custom_function(lambda primals: forward(*primals))
    function.vjp(partial(call_in_context, vjp))
    function.jvp(partial(call_in_context, jvp))
    function.vmap(run_vmap)
    return cast(Function, function)
