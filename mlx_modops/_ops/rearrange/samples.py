"""The records of `unfold`, `fold`, `pad` and the pixel shuffles."""

import math
from collections.abc import Iterator
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import GoldenCase, InvalidCall, OpRecord, add_nonfinite, normal

UNEVEN = dict(kernel_size=(2, 3), dilation=(3, 1), padding=(0, 2), stride=(2, 4))
SHUFFLED = [0, 2, 1, 3, 4, 6, 5, 7]


def _draw_pad_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    arguments = dict(input=sizes.draw_images(), pad=(1, 1, 1, 1), mode="replicate")
    stock = partial(mx.pad, pad_width=[(0, 0), (1, 1), (1, 1), (0, 0)], mode="edge")
    yield records.Workload(arguments, "replicate", stock)


def _make_shuffle_golden_case(shape: tuple[int, ...], **factor: int) -> GoldenCase:
    input = np.arange(8.0).reshape(shape)
    return GoldenCase(**factor, input=input).expect(SHUFFLED, cotangent=SHUFFLED, input=range(8))


WINDOW_3X3 = dict(kernel_size=3, padding=1, stride=2)
UNFOLD = OpRecord(
    "unfold",
    {
        "overlapping": dict(input=normal(2, 8, 6, 7), kernel_size=3, padding=1),
        "uneven": dict(input=add_nonfinite(normal(2, 3, 9, 8)), **UNEVEN),
        "atrous": dict(
            input=normal(1, 2, 9, 10), kernel_size=3, dilation=6, padding=6, stride=(1, 4)
        ),
        "patches": dict(input=normal(1, 3, 17, 16), kernel_size=8, stride=8),
        "unbatched": dict(input=normal(8, 6, 7), kernel_size=3, padding=1),
        "empty batch": dict(input=normal(0, 2, 4, 4), kernel_size=2),
    },
    [
        InvalidCall(r"input must have shape \(N, C, H, W\)", input=normal(6, 7)),
        InvalidCall("does not fit", kernel_size=9),
        InvalidCall("padding must be an int or 2 of them", TypeError, padding="same"),
        InvalidCall(r"output must have under 2\*\*31", padding=9000),
    ],
    golden_cases=[
        GoldenCase(input=[[[1, 2, 3]]], kernel_size=(1, 2)).expect([1, 2, 2, 3], input=[1, 2, 1])
    ],
    # Its gradient launches the kernel of `fold`.
    kernel_samples=lambda rank: [dict(WINDOW_3X3, input=records.draw_images(2))],
)

FOLD = OpRecord(
    "fold",
    {
        "overlapping": dict(input=normal(2, 36, 42), output_size=(6, 7), kernel_size=3, padding=1),
        "uneven": dict(input=normal(2, 18, 9), output_size=(9, 8), **UNEVEN),
        "long overlaps": dict(
            input=normal(1, 64, 9), output_size=(1, 96), kernel_size=(1, 64), stride=4
        ),
        "unbatched": dict(input=normal(8, 4), output_size=4, kernel_size=2, stride=2),
        "empty batch": dict(input=normal(0, 8, 9), output_size=4, kernel_size=2),
    },
    [
        InvalidCall(r"shape \(N, C \* 9, 42\)", input=normal(2, 36, 6, 7)),
        InvalidCall(r"got \(2, 35, 42\)", input=normal(2, 35, 42)),
        InvalidCall(r"\(N, C \* 9, 36\).*6x6 windows", output_size=6),
        InvalidCall("looks channels-last", input=normal(2, 42, 36)),
        InvalidCall("does not fit", kernel_size=9),
    ],
    golden_cases=[
        GoldenCase(input=[[1, 2], [3, 4]], output_size=(1, 3), kernel_size=(1, 2)).expect(
            [1, 5, 4], cotangent=[1, 2, 3], input=[1, 2, 2, 3]
        )
    ],
)

PAD = OpRecord(
    "pad",
    {
        "reflect": dict(input=normal(2, 8, 4, 5), pad=(2, 4, 3, 1), mode="reflect"),
        "constant": dict(input=normal(2, 8, 4, 5), pad=(1, -2, 0, 3), value=1.5),
        "replicate": dict(input=normal(2, 3, 2, 3, 4), pad=(5, 0, -1, 2, 1, 1), mode="replicate"),
        "circular": dict(input=add_nonfinite(normal(8, 4, 5)), pad=(5, 2, -1, 3), mode="circular"),
        "NumPy value": dict(input=normal(2, 3), pad=(1, 2), value=np.float16(0.5)),
        "every axis": dict(input=normal(2, 3, 2, 3, 2), pad=(1, 0) * 5, value=-math.inf),
        "vector": dict(input=normal(3), pad=(2, 1), value=math.nan),
        "crop": dict(input=normal(2, 3, 4, 5), pad=(-1, -2, 0, -1), mode="reflect"),
        "sequence": dict(input=normal(2, 5, 8), pad=(0, 0, 1, 2)),
        "nothing": dict(input=normal(2, 3), pad=()),
        "empty axis": dict(input=normal(2, 0), pad=(1, 2), value=3),
        "empty result": dict(input=normal(2, 3), pad=(-1, -2)),
        "empty batch": dict(input=normal(0, 2, 4), pad=(1, 2), mode="reflect"),
    },
    [
        InvalidCall("pad must be a tuple of ints, got 1", TypeError, pad=1),
        InvalidCall("pad must be an int, got 1.0", TypeError, pad=(1, 1, 1.0, 1)),
        InvalidCall("two widths for each of at most 4 axes", pad=(1, 1, 1)),
        InvalidCall("two widths for each of at most 4 axes", pad=(1,) * 10),
        InvalidCall("pads one to three axes", pad=(1, 1)),
        InvalidCall("mode must be one of.*got 'edge'", mode="edge"),
        InvalidCall("value is only for mode 'constant'", value=1),
        InvalidCall("value must be a number", TypeError, value=normal(1)),
        InvalidCall("value must fit", input=np.ones((2, 2), "u1"), mode="constant", value=256),
        InvalidCall("at most 4 at either end", pad=(5, 0, 0, 0)),
        InvalidCall("at most 5 at either", pad=(6, 0, 0, 0), mode="circular"),
        InvalidCall("crops too much", pad=(-3, -3), mode="constant"),
        InvalidCall(r"under 2\*\*31", pad=(2**30, 0), mode="constant"),
        InvalidCall(r"under 2\*\*31", input=normal(0, 3), pad=(2**31 - 1, 0), mode="constant"),
    ],
    golden_cases=[
        GoldenCase(input=[[1, 2, 3]], pad=(2, -1), mode="reflect").expect(
            [3, 2, 1, 2], input=[1, 2, 1]
        )
    ],
    kernel_samples=lambda rank: [
        dict(input=records.draw_images(rank), pad=(2, 3) * rank, mode="reflect")
    ],
    workloads=_draw_pad_workloads,
    transform_samples=["constant"],
)

PIXEL_SHUFFLE = OpRecord(
    "pixel_shuffle",
    {
        "double": dict(input=normal(2, 8, 3, 5), upscale_factor=2),
        "frames": dict(input=add_nonfinite(normal(2, 2, 18, 2, 3)), upscale_factor=3),
        "unbatched": dict(input=normal(4, 3, 2), upscale_factor=2),
    },
    [
        InvalidCall(r"shape \(\.\.\., C, H, W\)", input=normal(4, 4)),
        InvalidCall("multiple of 9 channels", upscale_factor=3),
        InvalidCall("looks channels-last", input=normal(2, 3, 5, 8)),
        InvalidCall("upscale_factor must be at least 1", upscale_factor=0),
    ],
    golden_cases=[_make_shuffle_golden_case((4, 1, 2), upscale_factor=2)],
)

PIXEL_UNSHUFFLE = OpRecord(
    "pixel_unshuffle",
    {
        "halve": dict(input=normal(2, 2, 6, 10), downscale_factor=2),
        "frames": dict(input=normal(2, 2, 2, 6, 9), downscale_factor=3),
    },
    [InvalidCall("must divide input's height and width", downscale_factor=3)],
    golden_cases=[_make_shuffle_golden_case((1, 2, 4), downscale_factor=2)],
)

RECORDS = {"unfold, fold and pad": [UNFOLD, FOLD, PAD, PIXEL_SHUFFLE, PIXEL_UNSHUFFLE]}

INPUTS, WINDOW = records.LAYER_INPUTS, dict(kernel_size=(3, 2), stride=2, padding=1, dilation=2)
PADS = dict(Zero={}, Constant=dict(value=2.5), Reflection={}, Replication={}, Circular={})
LAYERS: records.LayerSamples = {
    **{
        f"{kind}Pad{rank}d": (dict(options, padding=padding), [INPUTS[rank]])
        for kind, options in PADS.items()
        for rank, padding in {1: 2, 2: (1, 2, 0, -1), 3: 1}.items()
    },
    "Unfold": (WINDOW, [INPUTS[2]]),
    "Fold": (dict(WINDOW, output_size=(7, 8)), [normal(2, 12, 12)]),
    "PixelShuffle": (dict(upscale_factor=2), [INPUTS[2]]),
    "PixelUnshuffle": (dict(downscale_factor=2), [normal(2, 3, 4, 6)]),
    "Flatten": ({}, [INPUTS[2]]),
}
