// Normalizes a tile and applies the activation epilogue. With one partition, the moments are reduced here. With
// several, they are merged from `partials`.
// `saved` is (samples, 5, channels), with the fields of `Statistics` in norm_gradient_sums.h.
#include "activation_epilogue.h"
#include "norm_moments.h"

INLINE Moments merge_partial_moments(Tile tile, GLOBAL const float* partials) {
  Moments moments = {};
  for (int partition = tile.thread_row; partition < tile.sizes.partitions.value;
       partition += tile.sizes.thread_rows.value) {
    int buffer_row = 2 * (tile.sample * tile.sizes.partitions.value + partition);
    moments.merge(count_partition_rows(tile.sizes, partition), tile.read(partials, buffer_row),
                  tile.read(partials, buffer_row + 1));
  }
  return moments;
}

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const float* partials,
                GLOBAL const Parameter* weight, GLOBAL const Parameter* bias,
                GLOBAL const RunningStatistic* running_mean, GLOBAL const RunningStatistic* running_var,
                GLOBAL T* output, GLOBAL float* saved, GLOBAL RunningStatistic* new_mean,
                GLOBAL RunningStatistic* new_var) {
  Tile tile = Tile::create(context, sizes);
  Floats scale = HAS_WEIGHT ? tile.read(weight, 0) : fill_pack<float, WIDTH>(1.0f);
  Floats shift = HAS_BIAS ? tile.read(bias, 0) : fill_pack<float, WIDTH>(0.0f);
  Floats pivots = load_pivots(tile, input);
  Moments thread_moments =
      sizes.partitions.value > 1 ? merge_partial_moments(tile, partials) : accumulate_moments(tile, input, pivots);
  Moments tile_moments = thread_moments.reduce(tile, tile.count_elements(), true);
  Floats mean, mean_error, variance, inverse_std;
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
    mean.at[c] = pivots.at[c] + tile_moments.mean.at[c];
    mean_error.at[c] = (pivots.at[c] - mean.at[c]) + tile_moments.mean.at[c];
    variance.at[c] = tile_moments.m2.at[c] / tile_moments.count;
    inverse_std.at[c] = rsqrt(variance.at[c] + sizes.eps);
    scale.at[c] *= inverse_std.at[c];
    shift.at[c] -= mean_error.at[c] * scale.at[c];
  }

  if (tile.is_writer() && tile.partition == 0) {
    store(saved + tile.get_offset(5 * tile.sample), mean);
    store(saved + tile.get_offset(5 * tile.sample + 1), mean_error);
    store(saved + tile.get_offset(5 * tile.sample + 2), inverse_std);
    store(saved + tile.get_offset(5 * tile.sample + 3), scale);
    store(saved + tile.get_offset(5 * tile.sample + 4), shift);
    for (int c = 0; UPDATES_RUNNING && c < WIDTH; ++c) {
      float unbiased = variance.at[c] * (tile.count_elements() / (tile.count_elements() - 1.0f));
      float decay = 1.0f - sizes.momentum;
      int source_index = tile.channel + c, target_index = tile.get_offset(tile.sample) + c;
      new_mean[target_index] =
          RunningStatistic(decay * float(running_mean[source_index]) + sizes.momentum * mean.at[c]);
      new_var[target_index] = RunningStatistic(decay * float(running_var[source_index]) + sizes.momentum * unbiased);
    }
  }

  // Iterate in reverse: the most recently read rows may still be cached.
  for (int iteration = sizes.iterations.value - 1; iteration >= 0; --iteration) {
    Rows rows = tile.fetch(input, iteration);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      Floats values = convert_pack<float>(rows.at[i].unpack());
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float normalized = (values.at[c] - mean.at[c]) * scale.at[c] + shift.at[c];
        values.at[c] = apply_activation(normalized, sizes.negative_slope);
      }
      if (tile.has_row(iteration, i)) {
        store(output + tile.get_index(tile.get_row(iteration, i)), convert_pack<T>(values));
      }
    }
  }
}
