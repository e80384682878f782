"""Launch plan of the padding kernel, for (N, *spatial, C)."""

import math
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.plans import Executor
from mlx_modops._gpu.launcher import MIN_INPUT_SIZE, Launch, ceil_div, get_vector_width, label_axes

MODES = ("constant", "reflect", "replicate", "circular")

_GROUP_SIZE = 256
_PACKS_PER_THREAD = 4


class AxisPadding(NamedTuple):
    """The length of an axis, and the padding widths before and after it."""

    length: int
    low: int
    high: int

    @property
    def padded_length(self) -> int:
        return self.low + self.length + self.high


def plan_pad(
    mode: str, paddings: tuple[AxisPadding, ...], fill: str, is_adjoint: bool, input: mx.array
) -> Executor:
    shape, dtype = input.shape, input.dtype
    spatial = [padding.length if is_adjoint else padding.padded_length for padding in paddings]
    out_shape, width = (shape[0], *spatial, shape[-1]), get_vector_width(dtype, shape[-1])
    pack_count = math.prod(out_shape) // width
    launch = Launch.plan(
        "pad",
        inputs=["input", "fill"],
        outputs={"output": (out_shape, dtype)},
        constants={
            "T": dtype,
            "WIDTH": width,
            "MODE": MODES.index(mode),
            "IS_ADJOINT": is_adjoint,
            "PACKS_PER_THREAD": _PACKS_PER_THREAD,
        },
        sizes={
            **label_axes("depth height width", shape[1:-1]),
            **label_axes("out_depth out_height out_width", spatial),
            **label_axes("low_z low_y low_x", [padding.low for padding in paddings], default=0),
            "packs": shape[-1] // width,
            "pack_count": pack_count,
        },
        thread_count=ceil_div(pack_count, _GROUP_SIZE * _PACKS_PER_THREAD) * _GROUP_SIZE,
        group_size=_GROUP_SIZE,
    )
    fill_array = mx.array([float(fill)] * MIN_INPUT_SIZE, mx.float32)
    return lambda values: launch(values, fill_array)[0]
