"""The resampling matrices of average and adaptive pooling."""

from dataclasses import dataclass

import numpy as np

from mlx_modops._core.resampling.matrix import ResamplingMatrix, RowRanges
from mlx_modops._core.window import WindowAxis


@dataclass(frozen=True)
class WindowMean(ResamplingMatrix):
    """The mean of each sliding window or, if `divisor` is given, its sum divided by `divisor`."""

    window: WindowAxis
    count_include_pad: bool
    divisor: int | None

    def build_row_ranges(self) -> RowRanges:
        start = np.arange(self.output_size) * self.window.stride - self.window.low
        # Positions that ceil mode adds beyond the padding never count toward the divisor.
        stop = np.minimum(start + self.window.size, self.input_size + self.window.high)
        starts = np.maximum(start, 0)
        lengths = np.minimum(stop, self.input_size) - starts
        if self.divisor is None:
            divisors = stop - start if self.count_include_pad else lengths
        else:
            divisors = np.full(self.output_size, self.divisor)
        return RowRanges(self.input_size, starts, lengths, divisors=divisors)


@dataclass(frozen=True)
class AdaptiveMean(ResamplingMatrix):
    """Adaptive average pooling: the mean of the inputs that each of equal bins overlaps."""

    def build_row_ranges(self) -> RowRanges:
        bin_edges = np.arange(self.output_size + 1) * self.input_size
        starts = bin_edges[:-1] // self.output_size
        lengths = -(-bin_edges[1:] // self.output_size) - starts
        return RowRanges(self.input_size, starts, lengths, divisors=lengths)
