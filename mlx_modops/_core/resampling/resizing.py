"""The resampling matrices of `interpolate`, and the base grid of `affine_grid`.

Positions are rounded to float32 at the same steps as in PyTorch: that decides which pixel is
nearest, and shifts the weights of a long axis. In mode "inter-area" they are float64, as there.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlx_modops._core.resampling.matrix import ResamplingMatrix, RowRanges

# PyTorch ignores an overlap of up to this many pixels, and does not renormalize the weights.
_IGNORED_OVERLAP = 1e-3


def _evaluate_triangle(distance: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(1 - distance, 0))


def _make_cubic_filter(a: float) -> Callable[[np.ndarray], np.ndarray]:
    def compute_weight(distance: np.ndarray) -> np.ndarray:
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (distance - 1) * np.minimum(distance - 2, 0) ** 2
        return np.asarray(np.where(distance < 1, near, far))

    return compute_weight


def _evaluate_lanczos(distance: np.ndarray) -> np.ndarray:
    weight: np.ndarray = np.where(distance < 3, np.sinc(distance) * np.sinc(distance / 3), 0)
    return weight


# Each filter's support radius, and its weight as a function of distance.
_FILTERS = {"linear": (1, _evaluate_triangle), "cubic": (2, _make_cubic_filter(-0.75))}
_ANTIALIAS_FILTERS = {
    "linear": (1, _evaluate_triangle),
    "cubic": (2, _make_cubic_filter(-0.5)),
    "lanczos": (3, _evaluate_lanczos),
}


def _round_to_float32(values: np.ndarray) -> np.ndarray:
    """To float32 and back, so that the next product is exact, as in a fused multiply-add."""
    return values.astype(np.float32).astype(np.float64)


@dataclass(frozen=True)
class NearestMatrix(ResamplingMatrix):
    """Nearest-neighbor resampling.

    Attributes:
        step: Inputs per output, a float32 value.
        from_centers: Whether an output's position is its center (half-pixel), or its start.
        rounds_twice: Whether `center - 0.5` is rounded to float32 before 0.5 is added back.
    """

    step: float
    from_centers: bool = False
    rounds_twice: bool = False

    def build_row_ranges(self) -> RowRanges:
        positions = (np.arange(self.output_size) + self.from_centers / 2) * self.step
        if self.rounds_twice:
            positions = _round_to_float32(positions - 0.5) + 0.5
        starts = np.minimum(_round_to_float32(positions).astype(np.int64), self.input_size - 1)
        return RowRanges(
            self.input_size, starts, np.ones_like(starts), np.ones((self.output_size, 1), "f4")
        )


@dataclass(frozen=True)
class InterpolationMatrix(ResamplingMatrix):
    """Linear or cubic interpolation, with tap indices clamped to the axis."""

    step: float
    filter: str
    align_corners: bool

    def build_row_ranges(self) -> RowRanges:
        radius, weight = _FILTERS[self.filter]
        shift, last = 0 if self.align_corners else 0.5, self.input_size - 1
        positions = _round_to_float32((np.arange(self.output_size) + shift) * self.step - shift)
        if self.filter == "linear":
            positions = np.maximum(positions, 0)
        taps = np.minimum(np.floor(positions), last)[:, None] + np.arange(1 - radius, radius + 1)
        tap_weights = weight(np.abs(np.minimum(positions, self.input_size)[:, None] - taps))
        taps = np.clip(taps, 0, last).astype(np.int64)
        starts, rows = taps[:, 0], np.arange(self.output_size)
        weights = np.zeros(taps.shape, np.float32)
        for tap, column in zip(taps.T, tap_weights.T, strict=True):
            weights[rows, tap - starts] += column
        lengths = taps[:, -1] + 1 - starts
        return RowRanges(self.input_size, starts, lengths, weights[:, : lengths.max()])


@dataclass(frozen=True)
class AntialiasMatrix(ResamplingMatrix):
    """An antialiasing filter with support scaled by `step`, truncated at the ends, normalized."""

    step: float
    filter: str

    def build_row_ranges(self) -> RowRanges:
        radius, weight = _ANTIALIAS_FILTERS[self.filter]
        filter_scale = max(self.step, 1)
        support = float(np.float32(radius * filter_scale))
        centers = _round_to_float32((np.arange(self.output_size) + 0.5) * self.step)
        starts, stops = (
            np.clip(_round_to_float32(centers + side) + 0.5, 0, self.input_size).astype(np.int64)
            for side in (-support, support)
        )
        taps = starts[:, None] + np.arange((stops - starts).max())
        distances = np.abs(taps + 0.5 - centers[:, None]) / filter_scale
        weights = weight(distances) * (taps < stops[:, None])
        totals = weights.sum(axis=1, keepdims=True)
        weights /= np.where(totals == 0, 1, totals)
        return RowRanges(self.input_size, starts, stops - starts, weights.astype(np.float32))


@dataclass(frozen=True)
class AreaMatrix(ResamplingMatrix):
    """Mode "inter-area" if no axis grows: each input is weighted by its overlap with the output.

    Attributes:
        scale: Outputs per input, at most 1.
    """

    scale: float

    def build_row_ranges(self) -> RowRanges:
        step = 1 / self.scale
        start = np.arange(self.output_size) * step
        stop = np.minimum(start + step, self.input_size)
        starts = (np.ceil(start) - (np.ceil(start) - start > _IGNORED_OVERLAP)).astype(np.int64)
        stops = (np.floor(stop) + (stop - np.floor(stop) > _IGNORED_OVERLAP)).astype(np.int64)
        taps = starts[:, None] + np.arange((stops - starts).max())
        overlaps = np.minimum(taps + 1, stop[:, None]) - np.maximum(taps, start[:, None])
        weights = np.where(taps < stops[:, None], overlaps, 0) / (stop - start)[:, None]
        return RowRanges(self.input_size, starts, stops - starts, weights.astype(np.float32))


@dataclass(frozen=True)
class TwoTapAreaMatrix(ResamplingMatrix):
    """Mode "inter-area" if any axis grows: each output reads at most two inputs.

    The first is the input in which the output starts. The second is weighted by the fraction of
    the output that lies beyond the first.

    Attributes:
        scale: Outputs per input.
    """

    scale: float

    def build_row_ranges(self) -> RowRanges:
        indices, last = np.arange(self.output_size), self.input_size - 1
        starts = np.minimum((indices * (1 / self.scale)).astype(np.int64), last)
        excess = _round_to_float32(indices + 1 - (starts + 1) * self.scale)
        fraction = np.where((excess > 0) & (starts < last), excess % 1, 0)
        # Rounding can give an output a second tap that the next output lacks.
        lengths = np.maximum.accumulate(starts + 1 + (fraction > 0)) - starts
        weights = np.stack([1 - fraction, fraction], axis=1).astype(np.float32)
        return RowRanges(self.input_size, starts, lengths, weights[:, : lengths.max()])


@dataclass(frozen=True)
class LinspaceMatrix(ResamplingMatrix):
    """Maps (intercept, slope) to that line's values on evenly spaced positions in [-1, 1]."""

    align_corners: bool

    def build_row_ranges(self) -> RowRanges:
        count, one = self.output_size, np.float32(1)
        index, step = np.arange(count), float(2 * one / max(count - 1, 1))
        exact = np.where(index < count // 2, index * step - 1, 1 - (count - 1 - index) * step)
        positions = exact.astype(np.float32) * (count > 1)
        if not self.align_corners:
            positions = positions * np.float32(count - 1) / np.float32(count)
        weights = np.stack([np.full(count, one), positions], axis=1)
        return RowRanges(2, np.zeros_like(index), np.full(count, 2), weights)
