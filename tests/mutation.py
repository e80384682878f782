"""Mutates sample calls, and runs them on PyTorch in a worker process that may crash."""

import math
import multiprocessing
import os
import resource
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch

from mlx_modops._ops._shared.records import normal
from tests import oracle
from tests.registry import backports
from tests.registry.oracles import get_oracle

LENGTHS = [0, 1, 1, 2, 3, 4, 5, 8, 9, 17]
DTYPES = [*oracle.DTYPES] * 3
DTYPES += ["bool_", "uint8", "int8", "int32", "int64", "uint64", "float64", "complex64"]
NUMBERS = [0, 1, 2, 3, 5, 64, -1, -3, 2**31 - 1, 2**31, 2**63, 10**400, True, False]
NUMBERS += [0.0, 1.0, 2.0, 0.4, -0.5, 1e-50, 1e39, math.nan, math.inf, -math.inf]
NUMBERS += [np.int64(2), np.uint8(200), np.int8(-128), np.float16(0.5), np.float32(2), np.True_]
OTHERS = [None, None, "", "same", "2", (), [], {}, [[1]], 1j, np.array(2), np.array([1, 2])]
# The most elements in a result that is computed.
MAX_SIZE = 200_000


@dataclass(frozen=True, eq=False)
class Array:
    """Converted to an MLX array or a torch tensor. A bare NumPy array is an invalid argument."""

    values: np.ndarray
    dtype: str

    def __repr__(self):
        return f"{self.dtype}{list(self.values.shape)}"

    def resize(self, shape):
        values = self.values if self.values.size else normal(31).astype(self.values.dtype)
        return replace(self, values=np.resize(values, shape))

    def to_mlx(self):
        # PyTorch gets int64, which cannot hold a negative number that has wrapped around.
        values = np.abs(self.values) if self.dtype == "uint64" else self.values
        return mx.array(np.asarray(values)).astype(getattr(mx, self.dtype), stream=mx.cpu)


def map_leaves(function, kind, value):
    """`value`, with `function` applied to everything of a kind in it."""
    if isinstance(value, dict):
        return {name: map_leaves(function, kind, each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map_leaves(function, kind, each) for each in value)
    return function(value) if isinstance(value, kind) else value


def get_leaves(kind, value):
    found = []
    map_leaves(found.append, kind, value)
    return found


def wrap_array(values):
    name = "float32" if oracle.is_float(values) else values.dtype.name.replace("bool", "bool_")
    return Array(values, name)


to_mlx = partial(map_leaves, Array.to_mlx, Array)


def _mutate_arrays(random, arguments):
    """Mutates one array, or every array that shares its dtype or axis length."""
    chosen = random.choice(get_leaves(Array, arguments))
    propagates = random.choice([False, True, True])
    shape, kind = chosen.values.shape, random.choice(["length"] * 4 + ["dtype", "dtype", "rank"])
    if kind == "dtype":
        dtype = random.choice(DTYPES)
        is_like = lambda each: each is chosen or (propagates and each.dtype == chosen.dtype)  # noqa: E731
        return map_leaves(lambda a: replace(a, dtype=dtype) if is_like(a) else a, Array, arguments)
    axis, length = random.randrange(len(shape) or 1), random.choice(LENGTHS)
    if kind == "length" and shape and propagates:
        lengths = partial(map_leaves, lambda n: length if n == shape[axis] else n, int)
        sizes = {name: lengths(arguments[name]) for name in arguments if name.endswith("shape")}
        return map_leaves(lambda a: a.resize(lengths(a.values.shape)), Array, arguments | sizes)
    put, taken = ([length], 1) if kind == "length" else random.choice([([], 1), ([1], 0), ([2], 0)])

    def mutate(each):
        old = each.values.shape
        is_like = each is chosen or (propagates and old[: axis + 1] == shape[: axis + 1])
        return each.resize((*old[:axis], *put, *old[axis + taken :])) if is_like else each

    return map_leaves(mutate, Array, arguments)


def _mutate_value(random, value):
    kind = random.choice(["number", "number", "other", "array", "form", "form"])
    if isinstance(value, tuple | list) and value and random.choice([False, True]):
        index = random.randrange(len(value))
        mutated = _mutate_value(random, value[index])
        return type(value)([*value[:index], mutated, *value[index + 1 :]])
    if kind == "array":
        return wrap_array(normal(*random.choice([(), (1,), (4,), (2, 2)])))
    if kind != "form":
        return random.choice(NUMBERS if kind == "number" else OTHERS)
    if isinstance(value, Array):
        return random.choice([value.values, [value], None])
    if isinstance(value, tuple | list):
        forms = [list(value), value[:1], value[1:], value * 2]
        return random.choice([*forms, np.array(get_leaves(int, value))])
    forms = [(value,), [value] * 2, (value,) * 3]
    if type(value) in (bool, int, float) and abs(value) < 2**62:
        forms += [np.array(value)[()], np.array(value), float(value), int(value), -value]
    return random.choice(forms)


def mutate_sample(random, sample, parameters, changes):
    """The sample with some changes, which may be to parameters that it omits."""
    arguments = map_leaves(wrap_array, np.ndarray, sample)
    for _ in range(changes):
        if get_leaves(Array, arguments) and random.choice([False, True]):
            arguments = _mutate_arrays(random, arguments)
        elif parameters:
            name = random.choice([*parameters])
            default = parameters[name].default
            arguments[name] = _mutate_value(random, arguments.get(name, default))
    return arguments


def to_picklable(value):
    """MLX arrays as values in the types that PyTorch computes with."""

    def convert(array):
        kinds = {mx.floating: mx.float32, mx.integer: mx.int64}
        wide = (to for kind, to in kinds.items() if mx.issubdtype(array.dtype, kind))
        return Array(np.array(array.astype(next(wide, array.dtype), stream=mx.cpu)), "")

    return map_leaves(convert, mx.array, value)


def _to_tensors(value, dtype):
    def convert(array):
        tensor = torch.tensor(array.values)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return map_leaves(convert, Array, value)


def run_function(name, arguments, names, cotangent, dtype):
    """By name: the results, any running statistics, and the gradients that PyTorch can give."""
    tensors = _to_tensors(arguments, dtype)
    primals = [tensors[each].requires_grad_() for each in names]
    outputs = oracle.as_tuple(get_oracle(name)(**tensors))
    results = name_results(outputs, tensors)
    if cotangent is not None and outputs[0].requires_grad:
        try:
            cotangent = _to_tensors(cotangent, dtype)
            gradients = torch.autograd.grad(outputs[0], primals, cotangent, materialize_grads=True)
        except RuntimeError:
            return results
        results |= {f"gradient of {n}": each for n, each in zip(names, gradients, strict=True)}
    return results


def run_layer(layer, options, weights, inputs, training, dtype):
    layer = backports.build_layer(layer, **_to_tensors(options, dtype)).to(dtype).train(training)
    if weights is not None:
        layer.load_state_dict(_to_tensors(weights, dtype))
    return name_results(layer(**_to_tensors(inputs, dtype)), {})


def name_results(outputs, arguments):
    results = {f"result {i}": each for i, each in enumerate(oracle.as_tuple(outputs))}
    running = {name: each for name, each in arguments.items() if name.startswith("running")}
    return {name: each for name, each in (results | running).items() if each is not None}


def _serve(connection):
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torchvision prints a stack for each error
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + 2**28,) * 2)
    while True:
        function, *arguments = connection.recv()
        try:
            results = function(*arguments)
            is_small = all(each.numel() <= MAX_SIZE for each in results.values())
            response = map_leaves(oracle.to_numpy, torch.Tensor, results) if is_small else None
        except Exception as error:
            response = None if "alloc" in str(error) else f"{type(error).__name__}: {error}"
        connection.send(response)


class OracleProcess:
    """A worker process, restarted when an invalid call makes it crash or time out."""

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__])
        self._process = None
        self.response_counts = Counter()  # by type

    def query(self, function, *arguments, dtype=torch.float32):
        """Results by name, or an error's text, or None for no usable response."""
        if self._process is None:
            self._connection, child_end = self._context.Pipe()
            self._process = self._context.Process(target=_serve, args=[child_end], daemon=True)
            self._process.start()
            child_end.close()
        self._connection.send((function, *to_picklable(arguments), dtype))
        try:
            if self._connection.poll(3):
                response = self._connection.recv()
                self.response_counts[type(response)] += 1
                return response
        except (EOFError, ConnectionError):
            pass
        self.close()
        return None

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
