// The gradient of adaptive max pooling, as a gather: each input sums the cotangents of the windows whose
// argmax it is. A thread computes TILE_WIDTH inputs along X by WIDTH channels, and loads each covering window
// once.
#include "row_ranges.h"

CONSTANT int SCRATCH_FLOATS = 1;

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* cotangent, GLOBAL const int* argmax,
                GLOBAL const int* range_table, GLOBAL T* gradient) {
  Coordinate tile = unravel_index(context.global_id / sizes.packs, sizes.depth, sizes.height, sizes.tile_count);
  int first_x = tile.x * TILE_WIDTH, valid_count = min(TILE_WIDTH, sizes.width.value - first_x);
  RowRange z_range = load_row_range(true, range_table, tile.z);
  RowRange y_range = load_row_range(true, range_table, sizes.y_range_offset.value + tile.y);
  RowRange first_range = load_row_range(true, range_table, sizes.x_range_offset.value + first_x);
  RowRange last_range = load_row_range(true, range_table, sizes.x_range_offset.value + first_x + valid_count - 1);
  int channels = sizes.packs.value * WIDTH, channel = context.global_id % sizes.packs * WIDTH;
  int index = (tile.z * sizes.height.value + tile.y) * sizes.width.value + first_x;

  Pack<float, WIDTH> sums[TILE_WIDTH] = {};
#pragma unroll 1
  for (int z = z_range.first; z < z_range.first + z_range.length; ++z) {
#pragma unroll 1
    for (int y = y_range.first; y < y_range.first + y_range.length; ++y) {
      int row = ((tile.batch * sizes.out_depth.value + z) * sizes.out_height.value + y) * sizes.out_width.value;
#pragma unroll 1
      for (int x = first_range.first; x < last_range.first + last_range.length; ++x) {
        Pack<int, WIDTH> argmax_pack = load<WIDTH>(argmax, (row + x) * channels + channel);
        Pack<T, WIDTH> values = load<WIDTH>(cotangent, (row + x) * channels + channel);
#pragma unroll
        for (int i = 0; i < TILE_WIDTH; ++i) {
#pragma unroll
          for (int c = 0; c < WIDTH; ++c) {
            if (argmax_pack.at[c] - index == i) sums[i].at[c] += float(values.at[c]);
          }
        }
      }
    }
  }

  int pixel = tile.batch * sizes.depth.value * sizes.height.value * sizes.width.value + index;
#pragma unroll
  for (int i = 0; i < TILE_WIDTH; ++i) {
    if (i < valid_count) store(gradient + ((pixel + i) * channels + channel), convert_pack<T>(sums[i]));
  }
}
