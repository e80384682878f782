"""The records of max, average and adaptive pooling, and of unpooling."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np

from mlx_modops._core.window import Shape
from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import GoldenCase, InvalidCall, OpRecord, make_ties, normal

type Samples = dict[str, records.Arguments]

SIZES = {1: (11,), 2: (7, 10), 3: (5, 6, 7)}
WINDOW: records.Arguments = dict(kernel_size=3, stride=2, padding=1)
LONG_WINDOWS: records.Arguments = dict(input=make_ties(1, 2, 1100), output_size=3)
LARGE_WINDOWS: records.Arguments = dict(input=make_ties(2, 4, 45, 53), output_size=2)


def _make_pool(input: np.ndarray, *window: Any, **options: Any) -> records.Arguments:
    names = "kernel_size", "stride", "padding", "dilation"
    return dict(zip(names, window, strict=False), input=input, **options)


def _make_nonfinite(*shape: int) -> np.ndarray:
    return records.add_nonfinite(make_ties(*shape))


# By op, beyond the samples that all ranks share.
EXTRA_SAMPLES: dict[str, Samples] = {
    "max_pool1d": {
        "global": _make_pool(make_ties(3, 12, 300), 300, 1),
        "long windows": _make_pool(make_ties(1, 2, 600), 260, 1, 9),
        "blocks": _make_pool(_make_nonfinite(2, 3, 290), 140, return_indices=True),
        "deep overlap": _make_pool(_make_nonfinite(2, 3, 70), 11, 2, 4, 3, return_indices=True),
        "mostly padding": _make_pool(_make_nonfinite(2, 3, 6), 41, 1, 20, return_indices=True),
        "global nan": _make_pool(_make_nonfinite(2, 3, 12), 6, return_indices=True),
        "partial first window": _make_pool(normal(1, 2, 2), 3, 2, ceil_mode=True),
    },
    "max_pool2d": {
        "stride 1": _make_pool(make_ties(2, 16, 9, 8), 5, 1, 2),
        "256 taps": _make_pool(normal(1, 2, 20, 33), 16, 5),
        "large window": _make_pool(_make_nonfinite(1, 3, 25, 21), 17, 3, 8, return_indices=True),
        "tiled": _make_pool(normal(2, 4, 5, 6), 2),
        "padded indices": dict(WINDOW, input=normal(2, 8, 7, 10), return_indices=True),
    },
    "avg_pool1d": {
        "long windows": _make_pool(normal(1, 2, 700), 300, 1, 9),
        "gaps": _make_pool(normal(2, 8, 23), 2, 5),
    },
    "avg_pool2d": {
        "wide window": _make_pool(normal(2, 3, 13, 25), 11, 1, 5),
        "inf": _make_pool(np.where(normal(2, 8, 9, 9) > 2, np.inf, normal(2, 8, 9, 9)), 3, 2),
    },
    **{f"adaptive_{kind}_pool1d": {"long windows": LONG_WINDOWS} for kind in ("avg", "max")},
    **{f"adaptive_{kind}_pool2d": {"large windows": LARGE_WINDOWS} for kind in ("avg", "max")},
}
TRANSFORM_SAMPLES = dict(max_pool2d=["tiled", "padded indices"], adaptive_avg_pool2d=["global"])
GOLDEN_CASES = {
    "max_pool1d": GoldenCase(
        input=[[1, 1, 0, 0, 1, math.nan, 2, 3]], kernel_size=2, return_indices=True
    ).expect([1, 0, math.nan, 3], indices=[0, 2, 5, 7], input=[1, 0, 1, 0, 0, 1, 0, 1]),
    "adaptive_max_pool1d": GoldenCase(input=[[3, 4, 1, 1, 5]], output_size=3).expect(
        [4, 4, 5], input=[0, 2, 0, 0, 1]
    ),
    "max_unpool1d": GoldenCase(input=[[5, 7]], indices=np.array([[1, 2]]), kernel_size=2).expect(
        [0, 5, 7, 0], cotangent=[1, 2, 3, 4], input=[2, 3]
    ),
    "avg_pool1d": GoldenCase(input=[[1, 2, 3, 4, 5]], kernel_size=2, ceil_mode=True).expect(
        [1.5, 3.5, 5], input=[0.5, 0.5, 0.5, 0.5, 1]
    ),
    "adaptive_avg_pool1d": GoldenCase(input=[[0, 1, 2, 3, 4]], output_size=3).expect(
        [0.5, 2, 3.5], input=[1 / 2, 5 / 6, 1 / 3, 5 / 6, 1 / 2]
    ),
    # The sum would overflow float16.
    "avg_pool2d": GoldenCase(input=[[[1] * 300] * 300] * 8, kernel_size=300).expect(
        [1] * 8, dtype=mx.float16
    ),
}


def _make_record(name: str, samples: Samples, invalid: list[InvalidCall], *draws: Any) -> OpRecord:
    """Adds the invalid calls of all pooling ops, and the op's entries in the tables above."""
    input = next(iter(samples.values()))["input"]
    invalid_calls = [
        InvalidCall(r"input must have shape \(N, C, .*got \(4,\)", input=normal(4)),
        InvalidCall("float32.*got.*int32", TypeError, input=input.astype("i4")),
        InvalidCall("only the batch axis", input=input[:, :0]),
    ]
    samples = samples | EXTRA_SAMPLES.get(name, {})
    golden_cases = [GOLDEN_CASES[name]] if name in GOLDEN_CASES else []
    record = OpRecord(name, samples, invalid_calls + invalid, golden_cases, *draws)
    return replace(record, transform_samples=TRANSFORM_SAMPLES.get(name, ()))


def _draw_window_samples(rank: int) -> Iterator[records.Arguments]:
    yield dict(WINDOW, input=records.draw_images(rank))


def _make_window_record(
    name: str, samples: Samples, invalid_calls: list[InvalidCall], stock: type
) -> OpRecord:
    def draw_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
        arguments = dict(WINDOW, input=sizes.draw_images())
        yield records.Workload(arguments, "3x3, stride 2", stock(**WINDOW))

    invalid_calls += [
        InvalidCall(r"spanning \(30,.*does not fit", kernel_size=30),
        InvalidCall("padding must be at most half.*got 2", padding=2),
    ]
    workloads = draw_workloads if name.endswith("2d") else None
    return _make_record(name, samples, invalid_calls, _draw_window_samples, workloads)


def _make_max_pool_record(rank: int, spatial: Shape) -> OpRecord:
    uneven = {"kernel_size": (2, 3, 2)[:rank], "stride": (3, 1, 2)[:rank]}
    samples: Samples = {
        "overlapping": dict(input=normal(2, 8, *spatial), **WINDOW),
        "default stride": _make_pool(make_ties(2, 6, *spatial), 2),
        "indices": dict(input=make_ties(2, 3, *spatial), **uneven, padding=1, return_indices=True),
        "dilated": _make_pool(make_ties(1, 4, *spatial), 2, 2, 1, 3),
        "ceil mode": _make_pool(make_ties(1, 5, *spatial), 2, 3, ceil_mode=True),
        "nan and inf": _make_pool(_make_nonfinite(2, 4, *spatial), 2, 1, 1, 2, return_indices=True),
        "tiles of nan and inf": _make_pool(_make_nonfinite(2, 6, *spatial), 2),
        "unbatched": dict(input=normal(8, *spatial), **WINDOW),
        "empty batch": _make_pool(normal(0, 2, *spatial), 2, return_indices=True),
        "under 8 elements": _make_pool(normal(1, 1, *(1, 1, 3)[-rank:]), (1, 1, 2)[-rank:]),
    }
    invalid_calls = [
        InvalidCall("input must be an mx.array, got list", TypeError, input=[1.0]),
        InvalidCall("does not fit", dilation=20),
        InvalidCall(
            "holds only padding", input=normal(1, 1, *(2,) * rank), kernel_size=2, dilation=3
        ),
        InvalidCall("padding must be at least 0", padding=-1),
        InvalidCall("padding must be an int", TypeError, padding="same"),
        InvalidCall("stride must be at least 1", stride=0),
        InvalidCall("kernel_size must be an int, got 3.0", TypeError, kernel_size=3.0),
        InvalidCall(f"one int or {rank}", kernel_size=(3,) * 4),
        InvalidCall("ceil_mode must be True or False", TypeError, ceil_mode=2),
        InvalidCall("ceil_mode must be True or False", TypeError, ceil_mode="yes"),
    ]
    return _make_window_record(f"max_pool{rank}d", samples, invalid_calls, mlx.nn.MaxPool2d)


def _make_avg_pool_record(rank: int, spatial: Shape) -> OpRecord:
    partial_window = dict(kernel_size=(4, 3, 2)[:rank], stride=3, padding=1, ceil_mode=True)
    samples: Samples = {
        "overlapping": dict(input=normal(2, 8, *spatial), **WINDOW),
        "unbatched": _make_pool(normal(3, *spatial), 2),
        "ceil mode": dict(input=normal(2, 8, *spatial), **partial_window),
        "without padding": dict(
            input=normal(1, 8, *spatial), **partial_window, count_include_pad=False
        ),
        "divisor": dict(input=normal(1, 8, *spatial), **partial_window, divisor_override=-5),
        "global": _make_pool(normal(2, 8, *spatial), spatial),
        "empty batch": _make_pool(normal(0, 2, *spatial), 2),
    }
    invalid_calls = [
        InvalidCall("divisor_override.*other than 0", divisor_override=0),
        InvalidCall("divisor_override must be an int", TypeError, divisor_override=2.0),
        InvalidCall("count_include_pad must be True or False", TypeError, count_include_pad=None),
    ]
    if rank == 3:
        invalid_calls.append(InvalidCall("before padding", kernel_size=6))
    return _make_window_record(f"avg_pool{rank}d", samples, invalid_calls, mlx.nn.AvgPool2d)


def _make_adaptive_record(kind: str, rank: int, spatial: Shape) -> OpRecord:
    make_input = normal if kind == "avg" else make_ties
    samples: Samples = {
        "uneven": dict(input=normal(2, 8, *spatial), output_size=(4, 3, 2)[:rank]),
        "larger, unbatched": dict(input=make_input(3, *spatial), output_size=13),
        "global": dict(input=make_input(2, 8, *spatial), output_size=1),
        "empty batch": dict(input=normal(0, 2, *spatial), output_size=2),
    }
    if rank > 1:
        samples["none"] = dict(input=make_input(1, 8, *spatial), output_size=(None, 1, 3)[:rank])
    if kind == "max":
        shape = (3, 1, *(1, 1, 4500)[-rank:])
        input = np.concatenate([_make_nonfinite(*shape)[:1], make_ties(*shape)[1:]])
        samples["many pixels"] = dict(input=input, output_size=1, return_indices=True)
        samples["nan and inf"] = dict(
            input=_make_nonfinite(2, 8, *spatial), output_size=3, return_indices=True
        )
    invalid_calls = [
        InvalidCall("output_size must be at least 0", output_size=-1),
        InvalidCall("output_size must be an int", TypeError, output_size=2.0),
        InvalidCall(f"one int or {rank}", output_size=(2,) * 4),
        InvalidCall(r"at most 2\*\*26", output_size=(2**26 + 1, 1, 1)[:rank]),
    ]

    def draw_kernel_samples(rank: int) -> Iterator[records.Arguments]:
        for output_size in (4, 1) if kind == "max" else (1,):
            yield dict(input=records.draw_images(rank), output_size=output_size)

    return _make_record(f"adaptive_{kind}_pool{rank}d", samples, invalid_calls, draw_kernel_samples)


def make_unpool_sample(*shape: int, ceil_mode: bool = False, **window: int) -> records.Arguments:
    """Random values, with the indices of a max pool over an input of `shape`."""
    size, padding, rank = window["kernel_size"], window.get("padding", 0), len(shape) - 2
    stride, axes = window.get("stride", size), tuple(range(2, len(shape)))
    widths = [(0, 0)] * 2 + [(padding, padding + ceil_mode * (stride - 1))] * rank
    # Complex numbers compare by their real parts first, so each maximum carries its index.
    pairs = normal(*shape) + 1j * np.arange(math.prod(shape[2:])).reshape(shape[2:])
    padded = np.pad(pairs, widths, constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size,) * rank, axes)
    maxima = windows.max(tuple(range(-rank, 0)))[:, :, *[slice(None, None, stride)] * rank]
    return dict(input=normal(*maxima.shape), indices=maxima.imag.astype("i8"), **window)


def _draw_unpool_kernel_samples(rank: int) -> Iterator[records.Arguments]:
    shape = records.draw_images(rank).shape
    yield make_unpool_sample(*shape, kernel_size=2) | dict(output_size=shape[2:])


def _make_unpool_record(rank: int, spatial: Shape) -> OpRecord:
    tiled = make_unpool_sample(2, 8, *(6, 4, 8)[:rank], kernel_size=2)
    input, indices = tiled["input"], tiled["indices"]
    arbitrary = np.random.default_rng(0).integers(0, 6, indices.shape, np.uint8)
    samples: Samples = {
        "tiled": tiled,
        "overlapping": make_unpool_sample(2, 3, *spatial, **WINDOW) | dict(output_size=spatial),
        "whole shape": make_unpool_sample(1, 8, *spatial, kernel_size=2, ceil_mode=True)
        | dict(output_size=(1, 8, *spatial)),
        "arbitrary indices": tiled | dict(indices=arbitrary),
        "unbatched": dict(tiled, input=input[0], indices=indices[0].astype("i4")),
        "empty batch": dict(tiled, input=input[:0], indices=indices[:0]),
    }
    invalid_calls = [
        InvalidCall("indices must be integers", TypeError, indices=input),
        InvalidCall("indices must have shape", indices=arbitrary[:1]),
        InvalidCall("less than a stride of", output_size=(8, 4, 8)[:rank]),
        InvalidCall(f"must hold {rank} ints", output_size=(6,) * 6),
        InvalidCall("padding leaves an output", padding=9),
    ]
    return _make_record(f"max_unpool{rank}d", samples, invalid_calls, _draw_unpool_kernel_samples)


RECORDS: dict[str, list[OpRecord]] = {"max pooling": [], "average pooling": []}
for item in SIZES.items():
    RECORDS["max pooling"] += _make_max_pool_record(*item), _make_adaptive_record("max", *item)
    RECORDS["max pooling"].append(_make_unpool_record(*item))
    RECORDS["average pooling"] += _make_avg_pool_record(*item), _make_adaptive_record("avg", *item)


def _make_layer_samples(rank: int) -> records.LayerSamples:
    max_options = dict(WINDOW, dilation=2, return_indices=True, ceil_mode=True)
    adaptive_options = dict(output_size=[5, None, 2][:rank], return_indices=True)
    input, pooled = records.LAYER_INPUTS[rank], make_unpool_sample(2, 4, *(7,) * rank, **WINDOW)
    return {
        f"MaxPool{rank}d": (max_options, [normal(1, 2, 6, 7, 8) if rank == 3 else input]),
        f"AvgPool{rank}d": (dict(WINDOW, ceil_mode=True, count_include_pad=False), [input]),
        f"AdaptiveMaxPool{rank}d": (adaptive_options, [input]),
        f"AdaptiveAvgPool{rank}d": (dict(output_size=3), [input]),
        f"MaxUnpool{rank}d": (WINDOW, [pooled["input"], pooled["indices"]]),
    }


LAYERS = {name: sample for rank in SIZES for name, sample in _make_layer_samples(rank).items()}
