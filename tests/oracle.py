"""Runs a call on this library and on PyTorch, and compares the two."""

import inspect

import mlx.core as mx
import numpy as np
import torch

DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
# Relative to the largest expected magnitude. For the half types, four roundings.
TOLERANCES = {mx.float32: 2e-5, mx.float16: 4 * 2**-11, mx.bfloat16: 4 * 2**-8}


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def to_numpy(array):
    if isinstance(array, torch.Tensor):
        return array.detach().numpy()
    if isinstance(array, mx.array) and array.dtype == mx.bfloat16:
        array = array.astype(mx.float32)
    return np.array(array)


def to_mlx(arguments, dtype=mx.float32):
    """NumPy arrays as MLX arrays, those of floats in `dtype`."""

    def convert(value):
        if isinstance(value, list):
            return list(map(convert, value))
        if not isinstance(value, np.ndarray):
            return value
        return mx.array(value).astype(dtype) if is_float(value) else mx.array(value)

    return {name: convert(value) for name, value in arguments.items()}


def to_torch(array):
    """The same values, as float32, int64 or bool."""
    if isinstance(array, list):
        return list(map(to_torch, array))
    if not isinstance(array, mx.array):
        return array
    tensor = torch.tensor(to_numpy(array))
    if tensor.dtype == torch.bool:
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def to_channels_last_memory(array):
    if not isinstance(array, mx.array) or array.ndim < 3:
        return array
    return mx.moveaxis(mx.contiguous(mx.moveaxis(array, 1, -1)), -1, 1)


def normal_like(array, seed=1):
    values = np.random.default_rng(seed).standard_normal(array.shape, np.float32)
    return mx.array(np.asarray(values)).astype(array.dtype)


def assert_close(actual, expected, tolerance=TOLERANCES[mx.float32], what=""):
    """Integers, NaN and inf must match exactly."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert actual.shape == expected.shape, what
    if expected.dtype.kind in "iu":
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    actual = actual.astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=what)


def get_gradient_names(op, arguments):
    return [
        name
        for name, value in arguments.items()
        if isinstance(value, mx.array)
        and mx.issubdtype(value.dtype, mx.floating)
        and name not in op.without_gradient
    ]


def bind_others(function, arguments, names):
    """`function` with the named arguments positional, and its first result alone."""

    def call(*arrays):
        return as_tuple(function(**{**arguments, **dict(zip(names, arrays, strict=True))}))[0]

    return call


def run_oracle(op, arguments):
    return op.oracle(**{name: to_torch(value) for name, value in arguments.items()})


def check_against_pytorch(
    op, arguments, *, tolerance=None, prepare=lambda array: array, make_cotangent=normal_like
):
    """Results, and gradients for a random cotangent. PyTorch gets the same values in float32.

    `prepare` may change the memory layout of the arrays and the cotangent.
    """
    names = get_gradient_names(op, arguments)
    tensors = {name: to_torch(value) for name, value in arguments.items()}
    leaves = [tensors[name].requires_grad_() for name in names]
    expected = as_tuple(op.oracle(**tensors))

    arguments = {name: prepare(value) for name, value in arguments.items()}
    actual = as_tuple(op.function(**arguments))
    arrays = (arguments.get(name) for name in inspect.signature(op.function).parameters)
    dtype = next(each.dtype for each in arrays if each.dtype in TOLERANCES)
    tolerance = tolerance or TOLERANCES[dtype]
    assert [result.dtype for result in actual] == [dtype, mx.int32][: len(expected)]
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, tolerance, "result")

    cotangent = prepare(make_cotangent(actual[0]))
    primals = [arguments[name] for name in names]
    _, gradients = mx.vjp(bind_others(op.function, arguments, names), primals, [cotangent])
    expected = torch.autograd.grad(expected[0], leaves, to_torch(cotangent))
    for name, primal, gradient, each in zip(names, primals, gradients, expected, strict=True):
        assert gradient.dtype == primal.dtype, name
        assert_close(gradient, each, tolerance, f"gradient of {name}")
