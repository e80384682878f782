// Normalizes a tile with the running statistics or, with IS_GRADIENT, computes the input gradient.
#include "norm_inference.h"

INLINE void run(ThreadContext context, Sizes sizes, StridedArray<T> input, StridedArray<T> cotangent,
                StridedArray<Parameter> weight, StridedArray<Parameter> bias, StridedArray<RunningStatistic> mean,
                StridedArray<RunningStatistic> variance, GLOBAL T* result) {
  Tile tile = create_coalesced_tile(context, sizes, cotangent.is_channels_first());
  Statistics statistics = load_running_statistics(tile, weight, bias, mean, variance);
  // Iterate in reverse: the most recently written rows may still be cached.
  for (int iteration = sizes.iterations.value - 1; iteration >= 0; --iteration) {
    Rows rows = tile.fetch(input, iteration), cotangents = rows;
    if (IS_GRADIENT) cotangents = tile.fetch(cotangent, iteration);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      Floats values = convert_pack<float>(rows.at[i].unpack());
      Floats gradients = convert_pack<float>(cotangents.at[i].unpack());
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float centered = values.at[c] - statistics.mean.at[c];
        values.at[c] =
            IS_GRADIENT
                ? statistics.backpropagate_activation(tile, c, centered, gradients.at[c]) * statistics.scale.at[c]
                : apply_activation(centered * statistics.scale.at[c] + statistics.shift.at[c], sizes.negative_slope);
      }
      if (tile.has_row(iteration, i)) {
        store(result + tile.get_index(tile.get_row(iteration, i)), convert_pack<T>(values));
      }
    }
  }
}
