"""Launch geometry for the thread subgroups of subgroup.h."""

from typing import NamedTuple

from mlx_modops._gpu.launcher import SIMD_WIDTH, ceil_div


class Subgroups(NamedTuple):
    """A thread group of `count_per_group` subgroups, each of `size` threads."""

    size: int
    count_per_group: int

    @classmethod
    def from_min_size(cls, min_size: int, group_size: int) -> "Subgroups":
        size = ceil_div(min_size, SIMD_WIDTH) * SIMD_WIDTH
        size = min(size, 1 << (min_size - 1).bit_length())
        return cls(size, max(1, group_size // size))

    @property
    def group_size(self) -> int:
        return self.size * self.count_per_group

    def count_groups(self, row_count: int, max_groups: int) -> int:
        """The fewest groups whose grid-stride loop has as few iterations as with `max_groups`."""
        required_groups = ceil_div(row_count, self.count_per_group)
        return ceil_div(required_groups, ceil_div(required_groups, max_groups))
