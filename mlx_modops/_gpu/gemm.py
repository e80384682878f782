"""Launch plans for the implicit GEMM of gemm.h: tile selection and split-K."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import SIMD_WIDTH, Constants, Launch, ceil_div

# A thread group's prologue and epilogue cost about as much as this many elements of K.
_OVERHEAD_IN_K = 128


class Tiling(NamedTuple):
    """The tile configuration of one thread group. gemm.h documents the fields."""

    simd_groups_m: int
    simd_groups_n: int
    simd_rows: int
    simd_columns: int
    tile_k_bytes: int
    resident_groups: int

    @property
    def rows(self) -> int:
        return self.simd_groups_m * self.simd_rows

    @property
    def columns(self) -> int:
        return self.simd_groups_n * self.simd_columns


# Gathering a row of the left operand costs about as much as multiplying it by this many columns.
_GATHER_COST = 96
# For vector widths under 4, whose loads use many registers per element.
_NARROW_TILINGS = (
    Tiling(4, 1, 16, 16, 64, resident_groups=4),
    Tiling(4, 1, 16, 32, 64, resident_groups=4),
)


def choose_tiling(
    tilings: Sequence[Tiling], columns: int, load_width: int, max_accumulators: int
) -> Tiling:
    """The cheapest tiling for N = `columns`, where each tile gathers the left operand again."""
    tilings = tilings if load_width >= 4 else _NARROW_TILINGS
    usable = (t for t in tilings if t.simd_rows * t.simd_columns <= max_accumulators * SIMD_WIDTH)
    return min(usable, key=lambda t: ceil_div(columns, t.columns) * (t.columns + _GATHER_COST))


class Gemm(NamedTuple):
    """`batch_size` products with M = `rows`, N = `columns` and K = `reduction_size`.

    The flags tell whether the row index of each operand's loader runs along K.
    """

    batch_size: int
    rows: int
    columns: int
    reduction_size: int
    left_rows_are_k: bool
    right_rows_are_k: bool
    tiling: Tiling

    @property
    def tile_grid(self) -> tuple[int, int]:
        return ceil_div(self.rows, self.tiling.rows), ceil_div(self.columns, self.tiling.columns)

    def choose_split_count(self, core_count: int, max_splits: int = INDEX_LIMIT) -> int:
        """The split-K factor with the lowest estimated time, from the number of waves."""
        tile_count = self.batch_size * math.prod(self.tile_grid)
        groups_per_wave = core_count * self.tiling.resident_groups

        def estimate_time(splits: int) -> int:
            wave_count = ceil_div(tile_count * splits, groups_per_wave)
            return wave_count * (ceil_div(self.reduction_size, splits) + _OVERHEAD_IN_K)

        max_splits = min(
            max_splits,
            4 * groups_per_wave // tile_count,
            self.reduction_size // (2 * _OVERHEAD_IN_K),
        )
        return min(range(1, max_splits + 1), key=estimate_time, default=1)

    def plan(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Mapping[str, tuple[Shape, mx.Dtype]],
        constants: Constants,
        sizes: Mapping[str, int],
        splits: int = 1,
        zero_outputs: bool = False,
    ) -> Launch:
        """A launch with one thread group per output tile and split."""
        tiling, (tiles_m, tiles_n) = self.tiling, self.tile_grid
        group_size = tiling.simd_groups_m * tiling.simd_groups_n * SIMD_WIDTH
        return Launch.plan(
            name,
            inputs=inputs,
            outputs=outputs,
            constants={
                **constants,
                "SIMD_GROUPS_M": tiling.simd_groups_m,
                "SIMD_GROUPS_N": tiling.simd_groups_n,
                "SIMD_ROWS": tiling.simd_rows,
                "SIMD_COLUMNS": tiling.simd_columns,
                "TILE_K_BYTES": tiling.tile_k_bytes,
                "LEFT_ROWS_ARE_K": self.left_rows_are_k,
                "RIGHT_ROWS_ARE_K": self.right_rows_are_k,
            },
            sizes={
                **sizes,
                "batch_size": self.batch_size,
                "tiles_m": tiles_m,
                "tiles_n": tiles_n,
                "splits": splits,
            },
            thread_count=self.batch_size * tiles_m * tiles_n * splits * group_size,
            group_size=group_size,
            resident_groups=tiling.resident_groups,
            zero_outputs=zero_outputs,
        )
