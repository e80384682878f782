"""Resampling matrices: banded sparse matrices, in which each output sums one range of inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mlx_modops._core.limits import CACHE_SIZE

# Table size is linear in the axis length, so axes longer than this use a smaller cache.
_LONG_AXIS = 4096
_LONG_AXIS_CACHE_SIZE = 32


class RowRanges(NamedTuple):
    """A banded matrix. `starts` and `stops` are nondecreasing, so the transpose is banded too.

    Attributes:
        starts: The first input of each row.
        lengths: The number of inputs of each row.
        weights: (output_size, max_length), or None for a box filter, which saves that memory.
        divisors: For a box filter, the divisor of each output.
        scales: For a transposed box filter, the multiplier of each input.
    """

    input_size: int
    starts: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray | None = None
    divisors: np.ndarray | None = None
    scales: np.ndarray | None = None

    @property
    def output_size(self) -> int:
        return len(self.starts)

    @property
    def stops(self) -> np.ndarray:
        return np.asarray(self.starts + self.lengths)

    @property
    def max_length(self) -> int:
        return int(self.lengths.max())

    @property
    def is_unweighted(self) -> bool:
        return self.weights is None or bool((self.weights == 1).all())

    def transpose(self) -> "RowRanges":
        positions = np.arange(self.input_size)
        starts = np.searchsorted(self.stops, positions, "right")
        lengths = np.searchsorted(self.starts, positions, "right") - starts
        if self.weights is None:
            scales = None if self.divisors is None else (1 / self.divisors).astype(np.float32)
            return RowRanges(self.output_size, starts, lengths, scales=scales)
        rows = np.minimum(starts[:, None] + np.arange(lengths.max()), self.output_size - 1)
        taps = np.clip(positions[:, None] - self.starts[rows], 0, self.weights.shape[1] - 1)
        return RowRanges(self.output_size, starts, lengths, self.weights[rows, taps])

    def split_rows(self, length: int) -> tuple["RowRanges", "RowRanges"]:
        """Two factors: partial sums over at most `length` inputs, and their sum for each row."""
        offsets = np.arange(0, self.max_length, length)
        weights = self.weights
        if weights is not None:
            weights = weights[:, np.minimum(np.arange(len(offsets) * length), self.max_length - 1)]
        partial_sums = RowRanges(
            self.input_size,
            np.minimum(self.starts[:, None] + offsets, self.stops[:, None]).ravel(),
            np.clip(self.lengths[:, None] - offsets, 0, length).ravel(),
            None if weights is None else weights.reshape(-1, length),
            scales=self.scales,
        )
        counts = np.full(self.output_size, len(offsets))
        return partial_sums, RowRanges(
            partial_sums.output_size, counts.cumsum() - counts, counts, divisors=self.divisors
        )


@dataclass(frozen=True)
class ResamplingMatrix(ABC):
    input_size: int
    output_size: int

    @abstractmethod
    def build_row_ranges(self) -> RowRanges:
        """Not cached. Use `cache_tables` for the tables that are derived from the result."""

    def transpose(self) -> "ResamplingMatrix":
        return TransposedMatrix(self.output_size, self.input_size, self)


@dataclass(frozen=True)
class TransposedMatrix(ResamplingMatrix):
    original: ResamplingMatrix

    def build_row_ranges(self) -> RowRanges:
        return self.original.build_row_ranges().transpose()

    def transpose(self) -> ResamplingMatrix:
        return self.original


type ResamplingMatrices = tuple[ResamplingMatrix, ...]


def cache_tables[Tables](build: Callable[..., Tables]) -> Callable[..., Tables]:
    """Cache `build(matrices, *arguments)`, with a smaller cache for long axes."""
    short_axis_cache = lru_cache(CACHE_SIZE)(build)
    long_axis_cache = lru_cache(_LONG_AXIS_CACHE_SIZE)(build)

    def get_tables(matrices: ResamplingMatrices, *arguments: Hashable) -> Tables:
        for each in matrices:
            if each.input_size > _LONG_AXIS or each.output_size > _LONG_AXIS:
                return long_axis_cache(matrices, *arguments)
        return short_axis_cache(matrices, *arguments)

    return get_tables
