// One tile of the input gradient, and each sample's term of the weight and bias gradients. With one partition, the
// gradient sums are reduced here. With several, they are merged from `partials`.
#include "norm_gradient_sums.h"

INLINE GradientSums merge_partial_sums(Tile tile, GLOBAL const float* partials) {
  GradientSums sums = {};
  for (int partition = tile.thread_row; partition < tile.sizes.partitions.value;
       partition += tile.sizes.thread_rows.value) {
    int buffer_row = 2 * (tile.sample * tile.sizes.partitions.value + partition);
    Floats weight = tile.read(partials, buffer_row), bias = tile.read(partials, buffer_row + 1);
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      sums.weight.at[c] += weight.at[c];
      sums.bias.at[c] += bias.at[c];
    }
  }
  return sums;
}

// gradient = cotangent * scale - (input - mean) * variance_term - mean_term
struct Correction {
  Floats variance_term, mean_term;
};

// The terms of the input gradient that flow through the mean and variance. Also writes `parameter_gradients`.
INLINE Correction compute_correction(Tile tile, Statistics statistics, GradientSums thread_sums,
                                     GLOBAL const Parameter* weight, GLOBAL ParameterGradient* parameter_gradients) {
  GradientSums sums = thread_sums.reduce(tile, false);
  if (tile.is_writer() && tile.partition == 0) sums.write(tile, parameter_gradients, tile.sample);

  Floats weights = HAS_WEIGHT ? tile.read(weight, 0) : fill_pack<float, WIDTH>(1.0f);
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
    sums.weight.at[c] = (IS_GROUPED ? thread_sums : sums).weight.at[c] * weights.at[c];
    sums.bias.at[c] = (IS_GROUPED ? thread_sums : sums).bias.at[c] * weights.at[c];
  }
  if (IS_GROUPED) sums = sums.reduce(tile, true);

  Correction correction;
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
    float inverse_std = statistics.inverse_std.at[c], mean_factor = inverse_std / tile.count_elements();
    correction.variance_term.at[c] = sums.weight.at[c] * mean_factor * inverse_std;
    correction.mean_term.at[c] =
        sums.bias.at[c] * mean_factor - statistics.mean_error.at[c] * correction.variance_term.at[c];
  }
  return correction;
}

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const T* cotangent,
                GLOBAL const float* saved, GLOBAL const float* partials, GLOBAL const Parameter* weight,
                GLOBAL T* gradient, GLOBAL ParameterGradient* parameter_gradients) {
  Tile tile = Tile::create(context, sizes);
  Statistics statistics = Statistics::read(tile, saved);
  GradientSums thread_sums = sizes.partitions.value > 1 ? merge_partial_sums(tile, partials)
                                                        : accumulate_sums(tile, input, cotangent, statistics);
  Correction correction = compute_correction(tile, statistics, thread_sums, weight, parameter_gradients);

  // Iterate in reverse: the most recently read rows may still be cached.
  for (int iteration = sizes.iterations.value - 1; iteration >= 0; --iteration) {
    Rows rows = tile.fetch(input, iteration), cotangents = tile.fetch(cotangent, iteration);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      Floats values = convert_pack<float>(rows.at[i].unpack());
      Floats gradients = convert_pack<float>(cotangents.at[i].unpack());
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float centered = values.at[c] - statistics.mean.at[c];
        float norm_cotangent = statistics.backpropagate_activation(tile, c, centered, gradients.at[c]);
        gradients.at[c] = norm_cotangent * statistics.scale.at[c] - centered * correction.variance_term.at[c] -
                          correction.mean_term.at[c];
      }
      if (tile.has_row(iteration, i)) {
        store(gradient + tile.get_index(tile.get_row(iteration, i)), convert_pack<T>(gradients));
      }
    }
  }
}
