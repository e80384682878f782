// Each partition's gradient sums per channel: (samples, partitions, 2, channels).
#include "norm_gradient_sums.h"

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const T* cotangent,
                GLOBAL const float* saved, GLOBAL float* partials) {
  Tile tile = Tile::create(context, sizes);
  GradientSums sums = accumulate_sums(tile, input, cotangent, Statistics::read(tile, saved)).reduce(tile, false);
  if (tile.is_writer()) sums.write(tile, partials, tile.sample * sizes.partitions.value + tile.partition);
}
