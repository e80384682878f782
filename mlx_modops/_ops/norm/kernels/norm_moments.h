// Numerically stable mean and variance: Chan's parallel variance update, on values shifted by a pivot (the first value
// of their channel group). `m2` is the sum of squared deviations from `mean`.
#include "norm_tile.h"

struct Moments {
  float count;
  Floats mean, m2;

  INLINE void merge(float other_count, Floats other_mean, Floats other_m2) {
    float fraction = other_count / (count + other_count), weight = count * fraction;
    count += other_count;
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      float delta = other_mean.at[c] - mean.at[c];
      mean.at[c] += delta * fraction;
      m2.at[c] += other_m2.at[c] + delta * weight * delta;
    }
  }

  // Merges the moments of all threads of the tile, whose counts sum to `total_count`.
  INLINE Moments reduce(Tile tile, float total_count, bool across_channels) {
    Floats addends;
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) addends.at[c] = mean.at[c] * (count / total_count);
    Floats total_mean = tile.reduce_sum(addends, across_channels);
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      float delta = mean.at[c] - total_mean.at[c];
      addends.at[c] = m2.at[c] + count * delta * delta;
    }
    return {total_count, total_mean, tile.reduce_sum(addends, across_channels)};
  }
};

INLINE Floats load_pivots(Tile tile, GLOBAL const T* input) {
  GLOBAL const T* first_row = input + (tile.get_index(0) - tile.channel);
  Floats pivots;
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) pivots.at[c] = float(first_row[tile.get_group_start(tile.channel + c)]);
  return pivots;
}

// The moments of this thread's rows.
INLINE Moments accumulate_moments(Tile tile, GLOBAL const T* input, Floats pivots) {
  Moments moments = {};
  for (int iteration = 0; iteration < tile.sizes.iterations.value; ++iteration) {
    Rows rows = tile.fetch(input, iteration);
    // Each iteration shifts its rows by the first one, which avoids Welford's division per element.
    Floats first = convert_pack<float>(rows.at[0].unpack()), sums = {}, m2 = {};
    float count = 1.0f;
#pragma unroll
    for (int i = 1; i < UNROLL; ++i) {
      if (!tile.has_row(iteration, i)) continue;
      Floats values = convert_pack<float>(rows.at[i].unpack());
      count += 1.0f;
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float delta = values.at[c] - first.at[c];
        sums.at[c] += delta;
        m2.at[c] += delta * delta;
      }
    }
    float inverse_count = 1.0f / count;
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      m2.at[c] -= sums.at[c] * inverse_count * sums.at[c];
      first.at[c] = (first.at[c] - pivots.at[c]) + sums.at[c] * inverse_count;
    }
    if (tile.has_row(iteration, 0)) moments.merge(count, first, m2);
  }
  return moments;
}

INLINE float count_partition_rows(Sizes sizes, int partition) {
  int thread_rows = sizes.thread_rows.value, remainder = sizes.rows.value % sizes.stride - partition * thread_rows;
  return float(sizes.rows.value / sizes.stride * thread_rows + min(max(remainder, 0), thread_rows));
}
