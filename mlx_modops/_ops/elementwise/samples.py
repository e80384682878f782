"""The records of activations, dropout, `add`, `mul` and `cat`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.nn
import numpy as np

from mlx_modops._core.window import Shape
from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import GoldenCase, InvalidCall, OpRecord, make_ties, normal

INTEGERS = [InvalidCall("input must be float32", TypeError, input=np.ones(3, "i4"))]
PAIR: records.Arguments = dict(input=normal(2, 3, 4, 5), other=normal(2, 3, 4, 5, seed=1))
NONFINITE: records.Arguments = dict(input=records.add_nonfinite(make_ties(40)))
TAILS = np.array([-300, -20, -4, -1, 1, 4], "f4")
BREAKPOINTS, LOG_3 = dict(input=[-2, 0, 3, 6]), math.log(3)
# The standard normal distribution at 1.
CDF, PDF = (1 + math.erf(0.5**0.5)) / 2, (2 * math.pi * math.e) ** -0.5
_make_record = partial(OpRecord, has_channel_axis=False)


def _make_activation_record(
    name: str, case: GoldenCase, samples: dict[str, records.Arguments], **fields: Any
) -> OpRecord:
    common = {
        "images": dict(input=normal(2, 3, 4, 5, scale=2)),
        "zeros": dict(input=make_ties(4, 5)),
        "scalar": dict(input=normal()),
    }
    fields["invalid_calls"] = INTEGERS + fields.get("invalid_calls", [])
    return _make_record(name, common | samples, golden_cases=[case], **fields)


def _make_binary_record(name: str, case: GoldenCase, **samples: records.Arguments) -> OpRecord:
    common: dict[str, records.Arguments] = {
        "images": PAIR,
        "per_channel": PAIR | dict(other=normal(2, 3, 1, 1)),
        "fewer_axes": dict(input=normal(3, 1, 1), other=normal(2, 3, 4, 5)),
        "tokens": dict(input=normal(2, 1, 5), other=normal(4, 1)),
        "number": PAIR | dict(other=0.3),
        "mask": PAIR | dict(other=normal(4, 5) > 0),
        "scalar": dict(input=normal(), other=normal(seed=1)),
    }
    invalid_calls = [
        InvalidCall("shapes must broadcast", other=normal(4)),
        InvalidCall("other must be a number", TypeError, other="2"),
        InvalidCall("other must be finite", other=10**400),
    ]
    return _make_record(name, common | samples, INTEGERS + invalid_calls, [case], has_kernels=False)


def _make_dropout_record(name: str, shape: Shape, *cases: GoldenCase, **fields: Any) -> OpRecord:
    """The samples are those whose results do not depend on the RNG."""
    samples: dict[str, records.Arguments] = {
        "evaluation": dict(input=normal(*shape), p=0.3, training=False),
        "none": dict(input=normal(*shape), p=0, inplace=False),
        "flags for numbers": dict(input=normal(*shape), p=False, training=True),
        "all": dict(input=normal(*shape), p=1),
    }
    invalid_calls = [InvalidCall("p must be from 0 to 1, got 1.5", p=1.5), *INTEGERS]
    if name != "dropout":
        invalid_calls.append(InvalidCall(r"input must have shape \(N, C, ", input=normal(3)))
    fields = dict(kernel_samples=lambda r: [dict(input=records.draw_images(r), p=0.25)]) | fields
    return OpRecord(name, samples, invalid_calls, cases, **fields)


def _draw_dropout_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    """The RNGs differ, so the results agree only if nothing is dropped. The work is the same."""
    yield records.Workload(dict(input=sizes.draw_images(), p=1e-9), "p=1e-9", mlx.nn.Dropout(1e-9))


ELEMENTWISE = [
    _make_activation_record(
        "relu",
        GoldenCase(**BREAKPOINTS).expect([0, 0, 3, 6], input=[0, 0, 1, 1]),
        {"nonfinite": dict(NONFINITE, inplace=False)},
        has_kernels=False,
    ),
    _make_activation_record(
        "relu6",
        GoldenCase(**BREAKPOINTS).expect([0, 0, 3, 6], input=[0, 0, 1, 0]),
        {"bounds": dict(input=np.array([-np.inf, 0, 3, 6, 7, np.inf], "f4"), inplace=False)},
    ),
    _make_activation_record(
        "leaky_relu",
        GoldenCase(**BREAKPOINTS).expect([-0.02, 0, 3, 6], input=[0.01, 0.01, 1, 1]),
        {
            "nonfinite": dict(NONFINITE, inplace=False),
            "bool_slope": dict(input=normal(9), negative_slope=True, inplace=0),
            "steep": dict(input=normal(9), negative_slope=-3),
        },
        invalid_calls=[InvalidCall("must be a number", TypeError, negative_slope="0.2")],
    ),
    _make_activation_record(
        "gelu",
        GoldenCase(input=[0, 1]).expect([0, CDF], input=[0.5, CDF + PDF]),
        {
            "tails": dict(input=TAILS),
            "tanh": dict(input=np.append(TAILS, normal(20)), approximate="tanh"),
        },
        invalid_calls=[InvalidCall("'tanh'", approximate="fast")],
        kernel_samples=lambda rank: [dict(input=2 * records.draw_normal(3, 5, 19, 47))],
        workloads=lambda s: [records.Workload(dict(input=s.draw_images()), "", mlx.nn.gelu)],
    ),
    _make_activation_record(
        "silu",
        GoldenCase(input=[0, LOG_3]).expect([0, 0.75 * LOG_3], input=[0.5, 0.75 + 3 / 16 * LOG_3]),
        {"tails": dict(input=TAILS, inplace=False)},
    ),
    _make_activation_record(
        "sigmoid",
        GoldenCase(input=[0, LOG_3]).expect([0.5, 0.75], input=[0.25, 3 / 16]),
        {"nonfinite": NONFINITE},
        has_kernels=False,
    ),
    _make_activation_record(
        "tanh",
        GoldenCase(input=[0, LOG_3]).expect([0, 0.8], input=[1, 0.36]),
        {"nonfinite": NONFINITE},
        has_kernels=False,
    ),
    _make_binary_record(
        "add",
        GoldenCase(input=[1], other=[2], alpha=3).expect([7], input=[1], other=[3]),
        scaled=PAIR | dict(alpha=-2.5),
    ),
    _make_binary_record(
        "mul",
        GoldenCase(input=[2], other=[3]).expect([6], input=[3], other=[2]),
        nan=PAIR | dict(other=np.nan),
    ),
    OpRecord(
        "cat",
        {
            "channels": dict(tensors=[normal(2, 3, 4, 5), normal(2, 1, 4, 5)], dim=1),
            "rows": dict(tensors=[normal(2, 3), normal(4, 3), normal(1, 3)]),
        },
        [],
        [GoldenCase(a=[1], b=[2, 3]).expect([1, 2, 3], cotangent=[4, 5, 6], a=[4], b=[5, 6])],
        list_argument="tensors",
        has_kernels=False,
    ),
]
DROPOUT = [
    _make_dropout_record(
        "dropout",
        (2, 3, 4, 5),
        GoldenCase(input=[1, 2], training=False).expect([1, 2], input=[1, 1]),
        kernel_samples=lambda rank: [dict(input=records.draw_normal(3, 5, 19, 47), p=0.25)],
        workloads=_draw_dropout_workloads,
        has_channel_axis=False,
    ),
    _make_dropout_record(
        "dropout1d", (2, 3, 2), GoldenCase(input=[[1, 2]], p=1).expect([0, 0], input=[0, 0])
    ),
    _make_dropout_record("dropout2d", (2, 3, 2, 2)),
    _make_dropout_record("dropout3d", (2, 3, 2, 2, 2)),
]
RECORDS = {"elementwise": ELEMENTWISE, "dropout": DROPOUT}

IMAGES = records.LAYER_INPUTS[2]
LAYERS: records.LayerSamples = {
    **{name: ({}, [IMAGES]) for name in ("ReLU", "ReLU6", "SiLU", "Sigmoid", "Tanh")},
    "LeakyReLU": (dict(negative_slope=0.3), [IMAGES]),
    "GELU": (dict(approximate="tanh"), [IMAGES]),
    "Dropout": (dict(p=1), [IMAGES]),
    **{f"Dropout{rank}d": (dict(p=1), [input]) for rank, input in records.LAYER_INPUTS.items()},
}
