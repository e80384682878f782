// Common code of the inference-mode kernels, which use running statistics. Inputs are strided and never copied.
#include "norm_gradient_sums.h"

// Adjacent packs of a row that consecutive threads load from a channels-first array.
CONSTANT int BLOCK_PACKS = WIDTH * sizeof(T) < 8 ? 16 : 8;

// To coalesce channels-first loads, threads are ordered by column blocks of BLOCK_PACKS packs, not by rows.
INLINE Tile create_coalesced_tile(ThreadContext context, Sizes sizes, bool is_channels_first) {
  int tile_width = sizes.tile_width.value, thread_rows = sizes.thread_rows.value;
  if (is_channels_first && context.local_id < tile_width * thread_rows) {
    int block_start = context.local_id / sizes.thread_rows / BLOCK_PACKS * BLOCK_PACKS;
    int block_thread = context.local_id - block_start * thread_rows,
        block_width = min(BLOCK_PACKS, tile_width - block_start);
    context.local_id = block_thread / block_width * tile_width + block_start + block_thread % block_width;
  }
  return Tile::create(context, sizes);
}

template <class E>
INLINE Floats load_vector(Tile tile, StridedArray<E> per_channel) {
  return convert_pack<float>(load_strided<WIDTH>(per_channel.get_address(tile.channel, 0, 0),
                                                 per_channel.strides[0]).unpack());
}

INLINE Statistics load_running_statistics(Tile tile, StridedArray<Parameter> weight, StridedArray<Parameter> bias,
                                          StridedArray<RunningStatistic> mean,
                                          StridedArray<RunningStatistic> variance) {
  Statistics statistics = {load_vector(tile, mean),
                           {},
                           load_vector(tile, variance),
                           HAS_WEIGHT ? load_vector(tile, weight) : fill_pack<float, WIDTH>(1.0f),
                           HAS_BIAS ? load_vector(tile, bias) : fill_pack<float, WIDTH>(0.0f)};
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
    statistics.inverse_std.at[c] = rsqrt(statistics.inverse_std.at[c] + tile.sizes.eps);
    statistics.scale.at[c] *= statistics.inverse_std.at[c];
  }
  return statistics;
}
