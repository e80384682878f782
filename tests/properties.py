"""Helpers for property-based tests with Hypothesis."""

import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from tests import oracle

# Each example builds kernels, so the examples are sharded over tests that can run in parallel.
SHARDS = range(4)


def check_property(check, strategy, shard, examples):
    def test(example):
        check(example)

    seed(shard)(settings(max_examples=examples)(given(strategy)(test)))()


def axis_tuples(rank, minimum, maximum):
    return st.tuples(*[st.integers(minimum, maximum)] * rank)


def check_parity(op, error_pattern, sample):
    """A call that PyTorch rejects must raise here too, and does not count as an example."""
    arguments = oracle.to_mlx(sample)
    try:
        expected = oracle.run_oracle(op, arguments)
    except RuntimeError:
        with pytest.raises(ValueError, match=error_pattern):
            op.function(**arguments)
        assume(False)
    # Whether PyTorch rejects a crop to size 0 depends on the rank and the batch size.
    assume(oracle.as_tuple(expected)[0].numel())
    oracle.check_against_pytorch(op, arguments)
