"""The side effects by which transforms are detected. A failure here means that MLX has changed."""

import sys
import threading
from functools import partial

import mlx.core as mx
import pytest

from mlx_modops._core.state import transforms
from mlx_modops._core.state.trace_exit import call_after_trace, raise_after_trace


def apply_jvp(function):
    return lambda x: mx.jvp(function, [x], [x])[1]


# For each run of the function: is_tracing, is_in_backward_pass, depends_on_placeholder.
FORWARD, PLACEHOLDER, BACKWARD = (True, False, False), (True, False, True), (True, True, None)
TRANSFORMS = {
    "none": (lambda function: function, [(False, False, False)]),
    "grad": (mx.grad, [FORWARD]),
    "jvp": (apply_jvp, [FORWARD]),
    "compile": (mx.compile, [PLACEHOLDER]),
    "vmap": (mx.vmap, [PLACEHOLDER]),
    "compile of grad": (lambda function: mx.compile(mx.grad(function)), [PLACEHOLDER]),
    "grad of compile": (lambda function: mx.grad(mx.compile(function)), [FORWARD]),
    "grad of checkpoint": (lambda function: mx.grad(mx.checkpoint(function)), [FORWARD, BACKWARD]),
}


def observe(transform):
    observations = []

    def function(x):
        is_backward = transforms.is_in_backward_pass()
        has_placeholder = None if is_backward else transforms.depends_on_placeholder([x + 1])
        observations.append((transforms.is_tracing(), is_backward, has_placeholder))
        return (x * x).sum()

    mx.eval(transform(function)(mx.ones(3)))
    return observations


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_is_detected(name):
    transform, expected = TRANSFORMS[name]
    assert observe(transform) == expected


@pytest.mark.parametrize("name", ["none", "grad", "vmap", "grad of checkpoint"])
def test_detection_works_where_compilation_is_disabled(name):
    transform, expected = TRANSFORMS[name]
    mx.disable_compile()
    try:
        assert observe(transform) == expected
    finally:
        mx.enable_compile()


def test_a_trace_belongs_to_its_thread():
    observations = []

    def function(x):
        thread = threading.Thread(target=lambda: observations.append(transforms.is_tracing()))
        thread.start()
        thread.join()
        return x.sum()

    mx.grad(function)(mx.ones(1))
    assert observations == [False]


def test_only_an_array_that_depends_on_an_argument_is_a_tracer():
    def function(x):
        constant = mx.ones((2, 1, 3), mx.int16)
        assert [*map(transforms.may_be_tracer, (constant, x + 1))] == [False, True]
        return x.sum()

    mx.grad(function)(mx.ones(1))


def test_the_search_for_placeholders_evaluates_nothing():
    lazy = mx.arange(2**20) + 1
    before = mx.get_active_memory()
    assert not transforms.depends_on_placeholder(lazy)
    assert mx.get_active_memory() - before < 2**20


def test_a_recomputation_shows_in_the_graph():
    counts = []

    def function(x):
        counts.append(transforms.count_recomputations(x))
        return (x * x).sum()

    mx.grad(mx.checkpoint(function))(mx.ones(2))
    assert counts == [0, 1]


@pytest.mark.parametrize("wrap", [lambda function: function, partial, mx.grad])
def test_the_running_compiled_function_is_found(wrap):
    inputs, outputs, found = [mx.ones(1)], [], []

    def function(x):
        found.extend(transforms.find_captures())
        return x.sum()

    idle = mx.compile(lambda x: x, inputs=inputs)
    mx.compile(wrap(function), inputs=inputs, outputs=outputs)(idle(mx.ones(1)))
    assert [(id(each.inputs), id(each.outputs)) for each in found] == [(id(inputs), id(outputs))]


def test_a_deferred_error_keeps_the_inputs_and_recurs():
    state, events = [mx.array(1.0)], []

    @partial(mx.compile, inputs=state, outputs=state)
    def function(x):
        call_after_trace(lambda: events.append(transforms.is_tracing()))
        for name in ("first", "second"):
            raise_after_trace(KeyError(name))
        return x * state[0]

    for _ in range(2):
        with pytest.raises(KeyError, match="first"):
            function(mx.ones(1))
    assert (events, state[0].item()) == ([False, False], 1)


def test_another_exception_takes_precedence_over_a_deferred_one():
    def function(x):
        raise_after_trace(KeyError())
        raise IndexError

    with pytest.raises(IndexError):
        mx.compile(function)(mx.ones(1))
    assert sys.exception() is None
