"""Every op against PyTorch: values, gradients, dtypes, memory layouts and invalid calls."""

import inspect
from functools import partial

import mlx.core as mx
import pytest
import torch

from mlx_modops import functional
from mlx_modops._cli.discovery import RECORDS
from tests import oracle
from tests.registry import CASES, FIRST_CASES, OPS
from tests.stub_kernels import has_kernels

PAGE_BYTES = 2**14


@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_pytorch(case, dtype, path):
    oracle.check_against_pytorch(case.op, oracle.to_mlx(case.arguments, oracle.DTYPES[dtype]))


def move_to_page_end(array, margin):
    """Channels-last memory that stops `margin` elements short of a page's end.

    compute-sanitizer sees an access only if it leaves the buffer, which MLX rounds up to pages.
    """
    if not isinstance(array, mx.array):
        return array
    moved = mx.moveaxis(array, 1, -1) if array.ndim > 2 else array
    start = -(array.size + margin) % PAGE_BYTES
    values = mx.pad(moved.reshape(-1), (start, margin))[start : start + array.size]
    values = values.reshape(moved.shape)
    return mx.moveaxis(values, -1, 1) if array.ndim > 2 else values


def make_broadcast_cotangent(output):
    row = output[(0,) * (output.ndim - 1)] if output.ndim else output
    return mx.broadcast_to(oracle.normal_like(row), output.shape)


def make_strided(array):
    if not isinstance(array, mx.array) or array.ndim == 0:
        return array
    return mx.repeat(array, 2, axis=-1)[..., ::2]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("case", FIRST_CASES, ids=str)
def test_memory_layout_does_not_affect_results(case, dtype, path):
    arguments = oracle.to_mlx(case.arguments, oracle.DTYPES[dtype])
    last, misaligned = (partial(move_to_page_end, margin=margin) for margin in (0, 1))
    for prepare in (last, misaligned, make_strided):
        oracle.check_against_pytorch(case.op, arguments, prepare=prepare)
    oracle.check_against_pytorch(case.op, arguments, make_cotangent=make_broadcast_cotangent)


@pytest.mark.parametrize("case", FIRST_CASES, ids=str)
def test_float64_is_rejected(case):
    with mx.stream(mx.cpu):
        arguments = oracle.to_mlx(case.arguments, mx.float64)
        with pytest.raises(TypeError, match=r"float32, float16 or bfloat16, got .*float64"):
            case.op.function(**arguments)


INVALID_CALLS = [
    pytest.param(case, call, id=f"{case.op.name}-{index}-{'-'.join(call.changes)}")
    for case in FIRST_CASES
    for index, call in enumerate(case.op.invalid_calls)
]


@pytest.mark.parametrize(("case", "call"), INVALID_CALLS)
def test_invalid_argument_raises_at_the_call(case, call):
    with pytest.raises(call.error, match=f"^{case.op.name}: .*{call.pattern}"):
        case.op.function(**oracle.to_mlx(case.arguments | call.changes))


@pytest.mark.parametrize("name", ["conv2d", "deform_conv2d"])
def test_a_torch_tensor_is_rejected(name):
    arguments = oracle.to_mlx(OPS[name].samples["grouped"] | dict(weight=torch.ones(1)))
    with pytest.raises(TypeError, match=f"^{name}: .*weight must be an mx.array, got torch"):
        OPS[name].function(**arguments)


def test_records_state_which_ops_have_kernels():
    """The generic suites run those ops on kernels too."""
    assert [name for name, op in OPS.items() if op.has_kernels != has_kernels(op)] == []


def test_a_signature_mismatch_names_the_op():
    with pytest.raises(TypeError, match=r"^conv2d: missing a required argument: 'weight'"):
        functional.conv2d(mx.ones((1, 1, 1)))


@pytest.mark.parametrize("name", functional.__all__)
def test_every_argument_of_every_op_has_a_sample(name):
    record = RECORDS[name]
    sampled = {argument for sample in record.samples.values() for argument in sample}
    assert sampled == set(inspect.signature(getattr(functional, name)).parameters)
    assert record.invalid_calls or record.list_argument
