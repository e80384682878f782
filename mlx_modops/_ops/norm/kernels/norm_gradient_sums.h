// The two reductions of a norm's backward pass: sum(cotangent * normalized input), which is the weight gradient, and
// sum(cotangent), which is the bias gradient.
#include "activation_epilogue.h"
#include "norm_tile.h"

// `mean_error` is the rounding error of `mean`. The activation's input is (input - mean) * scale + shift.
struct Statistics {
  Floats mean, mean_error, inverse_std, scale, shift;

  static INLINE Statistics read(Tile tile, GLOBAL const float* saved) {
    int buffer_row = 5 * tile.sample;
    return {tile.read(saved, buffer_row), tile.read(saved, buffer_row + 1), tile.read(saved, buffer_row + 2),
            tile.read(saved, buffer_row + 3), tile.read(saved, buffer_row + 4)};
  }

  // Backpropagates `cotangent` through the activation epilogue.
  INLINE float backpropagate_activation(Tile tile, int c, float centered, float cotangent) {
    return compute_activation_gradient(centered * scale.at[c] + shift.at[c], cotangent, tile.sizes.negative_slope);
  }
};

struct GradientSums {
  Floats weight, bias;

  INLINE GradientSums reduce(Tile tile, bool across_channels) {
    return {tile.reduce_sum(weight, across_channels), tile.reduce_sum(bias, across_channels)};
  }

  // `array` is (*, 2, channels), and `index` is along its first axis.
  template <class E>
  INLINE void write(Tile tile, GLOBAL E* array, int index) {
    store(array + tile.get_offset(2 * index), convert_pack<E>(weight));
    store(array + tile.get_offset(2 * index + 1), convert_pack<E>(bias));
  }
};

// The sums over this thread's rows.
template <class Array>
INLINE GradientSums accumulate_sums(Tile tile, Array input, Array cotangent, Statistics statistics) {
  GradientSums sums = {};
  for (int iteration = 0; iteration < tile.sizes.iterations.value; ++iteration) {
    Rows rows = tile.fetch(input, iteration), cotangents = tile.fetch(cotangent, iteration);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      if (IS_INFERENCE && !tile.has_row(iteration, i)) continue;
      Floats values = convert_pack<float>(rows.at[i].unpack());
      Floats gradients = convert_pack<float>(cotangents.at[i].unpack());
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float centered = values.at[c] - statistics.mean.at[c];
        float norm_cotangent = statistics.backpropagate_activation(tile, c, centered, gradients.at[c]);
        sums.weight.at[c] += norm_cotangent * centered;
        sums.bias.at[c] += norm_cotangent;
      }
    }
  }
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
    sums.weight.at[c] =
        (sums.weight.at[c] - statistics.mean_error.at[c] * sums.bias.at[c]) * statistics.inverse_std.at[c];
  }
  return sums;
}
