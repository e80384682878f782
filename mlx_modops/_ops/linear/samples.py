"""The record of `linear`."""

from collections.abc import Iterator

import mlx.core as mx

from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import Arguments, GoldenCase, InvalidCall, OpRecord, normal


def _draw_arguments(row_count: int, in_features: int, out_features: int) -> Arguments:
    input = records.draw_normal(row_count, in_features)
    weight = records.draw_weight(out_features, in_features)
    return dict(input=input, weight=weight, bias=records.draw_normal(out_features))


def _draw_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    arguments = _draw_arguments(sizes.sequences * sizes.length, *[sizes.length // 2] * 2)
    yield records.Workload(arguments, "", lambda x, weight, bias: mx.addmm(bias, x, weight.T))


LINEAR = OpRecord(
    "linear",
    samples={
        "matrix": dict(input=normal(3, 5), weight=normal(4, 5), bias=normal(4)),
        "sequence": dict(input=normal(2, 3, 5), weight=normal(4, 5)),
        "vector": dict(input=normal(5), weight=normal(4, 5), bias=normal(4)),
        "vector weight": dict(input=normal(3, 5), weight=normal(5)),
        "one bias": dict(input=normal(3, 5), weight=normal(4, 5), bias=normal(1)),
        "row bias": dict(input=normal(2, 3, 5), weight=normal(4, 5), bias=normal(1, 4)),
        "empty batch": dict(input=normal(0, 5), weight=normal(4, 5), bias=normal(4)),
    },
    invalid_calls=[
        InvalidCall(r"input must have shape \(3, 5\)", input=normal(3, 6)),
        InvalidCall("input must have shape", input=normal()),
        InvalidCall("weight must have shape", weight=normal(1, 4, 5)),
        InvalidCall(r"bias must have shape \(4,\)", bias=normal(5)),
    ],
    golden_cases=[
        GoldenCase(input=[[1, 2], [3, 4]], weight=[[1, 10]], bias=[5]).expect(
            [26, 48], input=[1, 10, 1, 10], weight=[4, 6], bias=[2]
        )
    ],
    kernel_samples=lambda rank: [_draw_arguments(1031, 40, 24)],
    workloads=_draw_workloads,
    uses_gemm="always",
    has_kernels=False,
)

RECORDS = {"linear": [LINEAR]}
LAYERS = {"Linear": (dict(in_features=8, out_features=3), [records.LAYER_INPUTS[2]])}
