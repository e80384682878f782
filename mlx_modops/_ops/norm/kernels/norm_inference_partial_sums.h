// Each partition's partial sums of the weight and bias gradients in inference mode: (partitions, 2, channels).
#include "norm_inference.h"

INLINE void run(ThreadContext context, Sizes sizes, StridedArray<T> input, StridedArray<T> cotangent,
                StridedArray<Parameter> weight, StridedArray<Parameter> bias, StridedArray<RunningStatistic> mean,
                StridedArray<RunningStatistic> variance, GLOBAL float* partials) {
  Tile tile = create_coalesced_tile(context, sizes, input.is_channels_first() || cotangent.is_channels_first());
  Statistics statistics = load_running_statistics(tile, weight, bias, mean, variance);
  GradientSums sums = accumulate_sums(tile, input, cotangent, statistics).reduce(tile, false);
  if (tile.is_writer()) sums.write(tile, partials, tile.partition);
}
