// Each partition's moments per channel: (samples, partitions, 2, channels).
#include "norm_moments.h"

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL float* partials) {
  Tile tile = Tile::create(context, sizes);
  Moments thread_moments = accumulate_moments(tile, input, load_pivots(tile, input));
  Moments tile_moments = thread_moments.reduce(tile, count_partition_rows(sizes, tile.partition), false);
  if (!tile.is_writer()) return;
  int buffer_row = 2 * (tile.sample * sizes.partitions.value + tile.partition);
  store(partials + tile.get_offset(buffer_row), tile_moments.mean);
  store(partials + tile.get_offset(buffer_row + 1), tile_moments.m2);
}
