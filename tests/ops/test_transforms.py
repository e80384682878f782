"""Every op under MLX's transforms, against plain calls or against PyTorch's gradients."""

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_modops
from mlx_modops._ops._shared.records import normal
from tests import oracle
from tests.oracle import assert_close, normal_like
from tests.registry import FIRST_CASES, OPS, Case

CASES = FIRST_CASES + [
    Case(op, name, op.samples[name]) for op in OPS.values() for name in op.transform_samples
]
pytestmark = [pytest.mark.parametrize("case", CASES, ids=str), pytest.mark.usefixtures("path")]


def make_weights(output):
    return np.asarray(1 + np.abs(normal(*output.shape)), np.float32)


class Subject:
    """A sample as a function of its differentiable arrays, and a nonlinear loss on top of it."""

    def __init__(self, case):
        self.op = case.op
        self.arguments = oracle.to_mlx(case.arguments)
        self.names = oracle.get_gradient_names(case.op, self.arguments)
        self.arrays = [self.arguments[name] for name in self.names]
        self.positions = tuple(range(len(self.names)))
        self.function = oracle.bind_others(case.op.function, self.arguments, self.names)
        self.tangents = [normal_like(array, seed) for seed, array in enumerate(self.arrays, 2)]

    def compute_loss(self, *arrays):
        """Weighted, as a norm leaves a plain sum of squares constant."""
        output = self.function(*arrays)
        return (mx.square(output) * mx.array(make_weights(output))).sum()

    def make_grad(self, loss):
        return lambda *arrays: oracle.as_tuple(mx.grad(loss, self.positions)(*arrays))

    def run_oracle(self, arrays):
        """In float64, so that differences of them are accurate."""
        tensors = {name: oracle.to_torch(value) for name, value in self.arguments.items()}
        for name in self.op.without_gradient:
            tensors[name] = None if tensors.get(name) is None else tensors[name].double()
        leaves = [torch.tensor(np.asarray(each, np.float64), requires_grad=True) for each in arrays]
        output = oracle.bind_others(self.op.oracle, tensors, self.names)(*leaves)
        loss = (output.square() * torch.tensor(make_weights(output))).sum()
        return output.detach(), torch.autograd.grad(loss, leaves)

    def differentiate_oracle(self):
        """Directional derivatives of the output and the gradients, by central differences."""
        step = 1e-7
        pairs = [np.float64(pair) for pair in zip(self.arrays, self.tangents, strict=True)]
        (before, lower), (after, upper) = (
            self.run_oracle([array + sign * step * tangent for array, tangent in pairs])
            for sign in (-1, 1)
        )
        derivatives = [(a - b) / (2 * step) for a, b in zip(upper, lower, strict=True)]
        return (after - before) / (2 * step), derivatives

    def iterate_batches(self):
        """For each array alone, then for all: the mapped arguments, their axes, each call."""
        for mapped in [*((i,) for i in self.positions), self.positions]:
            second = [(self.tangents if i in mapped else self.arrays)[i] for i in self.positions]
            axes = tuple(1 if i in mapped else None for i in self.positions)
            arrays = [
                a if axis is None else mx.stack([a, b], axis)
                for a, b, axis in zip(self.arrays, second, axes, strict=True)
            ]
            yield arrays, axes, [self.arrays, second]


@pytest.fixture
def subject(case):
    return Subject(case)


def assert_all_close(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_compile(subject, path):
    if path == "metal_on_host":
        pytest.skip("the host runs a kernel at once, so a compiled graph cannot hold one")
    step = mx.compile(subject.make_grad(subject.compute_loss))
    function = mx.compile(subject.function)
    for arrays in (subject.arrays, subject.tangents):
        output, gradients = subject.run_oracle(arrays)
        assert_close(function(*arrays), output)
        assert_all_close(step(*arrays), gradients)


def test_export(subject, path, tmp_path):
    if path == "metal_on_host":
        pytest.skip("the host runs a kernel at once, so an exported graph cannot hold one")
    file = str(tmp_path / "op.mlxfn")
    mx.export_function(file, mlx_modops.exportable(subject.function), *subject.arrays)
    (output,) = mx.import_function(file)(*subject.tangents)
    assert_close(output, subject.run_oracle(subject.tangents)[0])


def test_checkpoint(subject):
    gradients = subject.make_grad(mx.checkpoint(subject.compute_loss))(*subject.arrays)
    assert_all_close(gradients, subject.run_oracle(subject.arrays)[1])


def test_vmap(subject):
    def compute_results(*arrays):
        arguments = {**subject.arguments, **dict(zip(subject.names, arrays, strict=True))}
        return oracle.as_tuple(subject.op.function(**arguments))

    for arrays, axes, calls in subject.iterate_batches():
        expected = map(mx.stack, zip(*(compute_results(*call) for call in calls), strict=True))
        assert_all_close(mx.vmap(compute_results, axes)(*arrays), expected)


def test_vmap_of_grad(subject):
    for arrays, axes, calls in subject.iterate_batches():
        gradients = zip(*(subject.run_oracle(call)[1] for call in calls), strict=True)
        actual = mx.vmap(subject.make_grad(subject.compute_loss), axes)(*arrays)
        assert_all_close(actual, map(torch.stack, gradients))


def test_grad_of_vmap(subject):
    for arrays, axes, calls in subject.iterate_batches():
        gradients = zip(*(subject.run_oracle(call)[1] for call in calls), strict=True)
        expected = [
            sum(pair) if axis is None else torch.stack(pair, axis)
            for pair, axis in zip(gradients, axes, strict=True)
        ]
        losses = mx.vmap(subject.compute_loss, axes)
        actual = subject.make_grad(lambda *arrays, f=losses: f(*arrays).sum())(*arrays)
        assert_all_close(actual, expected)


def test_jvp(subject):
    (tangent,) = mx.jvp(subject.function, subject.arrays, subject.tangents)[1]
    assert_close(tangent, subject.differentiate_oracle()[0])


def test_jvp_of_each_argument_sums_to_the_total(subject):
    total = 0
    for index, name in enumerate(subject.names):
        function = oracle.bind_others(subject.op.function, subject.arguments, [name])
        total = total + mx.jvp(function, [subject.arrays[index]], [subject.tangents[index]])[1][0]
    assert_close(total, subject.differentiate_oracle()[0])


def test_grad_of_grad(subject):
    def compute_derivative(*arrays):
        gradients = subject.make_grad(subject.compute_loss)(*arrays)
        return sum((g * d).sum() for g, d in zip(gradients, subject.tangents, strict=True))

    actual = subject.make_grad(compute_derivative)(*subject.arrays)
    assert_all_close(actual, subject.differentiate_oracle()[1])


def test_jvp_of_grad(subject):
    actual = mx.jvp(subject.make_grad(subject.compute_loss), subject.arrays, subject.tangents)[1]
    assert_all_close(actual, subject.differentiate_oracle()[1])
