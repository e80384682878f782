"""Builds the table of row ranges that row_ranges.h reads."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_modops._core.resampling.matrix import RowRanges


def build_range_table(ranges: RowRanges, weight_offsets: np.ndarray | int = 0) -> np.ndarray:
    rows = np.empty((ranges.output_size, 4), np.int32)
    rows[:, 0], rows[:, 1], rows[:, 2] = ranges.starts, ranges.lengths, weight_offsets
    rows[:, 3] = 1 if ranges.divisors is None else ranges.divisors
    return rows


def concatenate_tables(axis_tables: Sequence[np.ndarray]) -> tuple[mx.array, list[int]]:
    """The tables of all axes as one, with the offset of each and then the total row count."""
    # An extra row reaches MIN_INPUT_SIZE, so that no launch has to pad the table.
    table = np.concatenate([*axis_tables, np.zeros((1, 4), np.int32)])
    return mx.array(table), np.cumsum([0, *map(len, axis_tables)]).tolist()
