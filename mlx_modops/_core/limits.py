"""Limits that hold throughout the library."""

# The largest index, count or size that the kernels' 32-bit arithmetic holds.
INDEX_LIMIT = 2**31 - 1
# The maximum size of any cache of windows, launches or built kernels.
CACHE_SIZE = 512
# The maximum size of the plan cache, which all ops share.
MAX_PLAN_COUNT = 4 * CACHE_SIZE
# The maximum axis length of a resampling matrix, whose tables take tens of bytes per position.
AXIS_LIMIT = 2**26
