"""The record of `interpolate`."""

from collections.abc import Iterator

import mlx.nn
import numpy as np

from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import Arguments, GoldenCase, InvalidCall, OpRecord, normal

IMAGES, RGB, WITH_INF = normal(2, 8, 7, 10), normal(2, 3, 23, 31), normal(2, 8, 7, 10)
WITH_INF[..., 3, 4] = np.inf
AREA_VOLUME: Arguments = dict(input=IMAGES[None], size=3, mode="inter-area")
RAMP = dict(input=[[[0, 1, 2, 3, 4]]])


def _draw_kernel_samples(rank: int) -> Iterator[Arguments]:
    mode = "bicubic" if rank == 2 else "trilinear"
    yield dict(input=records.draw_images(rank), scale_factor=1.5, mode=mode)
    yield dict(input=records.draw_images(2), size=(7, 10), mode="inter-area")


def _draw_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    arguments = dict(input=sizes.draw_images(2), scale_factor=2, mode="bilinear")
    yield records.Workload(arguments, "bilinear x2", mlx.nn.Upsample(2, "linear"))


SAMPLES: dict[str, Arguments] = {
    "bilinear": dict(input=IMAGES, size=(12, 7), mode="bilinear"),
    "nearest": dict(input=IMAGES, scale_factor=2, antialias=None),
    "nearest, shrinking": dict(input=RGB, size=5),
    "nearest-exact volume": dict(
        input=normal(1, 8, 3, 4, 5), scale_factor=(1.5, 0.8, 2.3), mode="nearest-exact"
    ),
    "linear": dict(input=normal(2, 8, 9), scale_factor=2.6, mode="linear"),
    "one channel": dict(input=normal(2, 1, 50), size=[23], mode="linear", align_corners=True),
    "recomputed": dict(
        input=IMAGES, scale_factor=1.3, mode="bilinear", recompute_scale_factor=True
    ),
    "ints for flags": dict(input=IMAGES, scale_factor=1.3, recompute_scale_factor=1),
    "aligned": dict(input=RGB, size=(45, 1), mode="bilinear", align_corners=True),
    "one pixel": dict(input=normal(2, 8, 1, 1), size=(5, 6), mode="bicubic"),
    "far larger": dict(input=normal(1, 5, 3, 2), size=(50, 41), mode="bilinear"),
    "far longer": dict(input=normal(1, 4, 2), size=700, mode="linear"),
    "trilinear": dict(input=normal(2, 8, 3, 4, 5), scale_factor=2, mode="trilinear"),
    "bicubic": dict(input=IMAGES, scale_factor=(2, 1), mode="bicubic", align_corners=False),
    "bicubic, shrinking": dict(input=RGB, size=(4, 9), mode="bicubic", align_corners=True),
    "antialiased": dict(input=RGB, size=(6, 7), mode="bilinear", antialias=True),
    "antialiased bicubic": dict(
        input=IMAGES, scale_factor=(0.45, 1.7), mode="bicubic", antialias=True
    ),
    "area": dict(input=IMAGES, scale_factor=0.45, mode="area"),
    "inf": dict(input=WITH_INF, scale_factor=2, mode="bilinear"),
    "empty batch": dict(input=IMAGES[:0], size=3, mode="bilinear"),
    "lanczos": dict(input=RGB, size=(9, 40), mode="lanczos", antialias=True),
    "inter-area": dict(input=IMAGES, scale_factor=0.45, mode="inter-area"),
    "inter-area, one axis grows": dict(input=RGB, size=(9, 40), mode="inter-area"),
    "inter-area, integer ratios": dict(input=IMAGES, size=(1, 5), mode="inter-area"),
    "inter-area, recomputed": dict(
        input=IMAGES, scale_factor=(1.1, 0.45), mode="inter-area", recompute_scale_factor=True
    ),
}

INVALID_CALLS = [
    InvalidCall("mode must be one of.*got 'cubic'", mode="cubic"),
    InvalidCall(r"'linear', input must have shape \(N, C, L\), got", mode="linear"),
    InvalidCall("input must have shape", input=normal(3, 4), mode="area"),
    InvalidCall("input must be float32", TypeError, input=IMAGES.astype("u1")),
    InvalidCall("only the batch axis", input=IMAGES[:, :0]),
    InvalidCall("either size or scale_factor", size=None),
    InvalidCall("either size or scale_factor", scale_factor=2),
    InvalidCall("size must be one number, or one for each of the 2", size=(3,)),
    InvalidCall("size must be an int", TypeError, size=(3.0, 4)),
    InvalidCall("size must be at least 1", size=0),
    InvalidCall("finite and above 0", size=None, scale_factor=np.nan),
    InvalidCall(r"leaves \(0, 1\)", size=None, scale_factor=0.1),
    InvalidCall(r"under 2\*\*31", size=None, scale_factor=1e308),
    InvalidCall("must be None in mode", mode="nearest", align_corners=False),
    InvalidCall("needs scale_factor", recompute_scale_factor=True),
    InvalidCall("antialias needs mode", mode="area", antialias=True),
    InvalidCall("'lanczos' needs.*antialias=True", mode="lanczos"),
    InvalidCall(r"'inter-area', input must have shape \(N, C, H, W\), got", **AREA_VOLUME),
    InvalidCall("align_corners must be None", mode="inter-area", align_corners=False),
    InvalidCall("antialias needs mode", mode="inter-area", antialias=True),
]

GOLDEN_CASES = [
    GoldenCase(**RAMP, scale_factor=1.5).expect([0, 0, 1, 2, 2, 3, 4], input=[2, 1, 2, 1, 1]),
    GoldenCase(**RAMP, scale_factor=0.5, mode="linear").expect([0.5, 2.5], input=[0.5] * 4 + [0]),
]
INTERPOLATE = OpRecord(
    "interpolate",
    SAMPLES,
    INVALID_CALLS,
    GOLDEN_CASES,
    _draw_kernel_samples,
    _draw_workloads,
    transform_samples=["inter-area"],
)
RECORDS = {"resizing": [INTERPOLATE]}

INPUTS, BICUBIC = [records.LAYER_INPUTS[2]], dict(mode="bicubic", recompute_scale_factor=True)
LAYERS = {
    "Upsample": (dict(BICUBIC, scale_factor=(1.7, 0.6)), INPUTS),
    "UpsamplingNearest2d": (dict(size=(9, 5)), INPUTS),
    "UpsamplingBilinear2d": (dict(scale_factor=2), INPUTS),
}
