// Max unpooling. If a sample's pack of channels has only in-window indices, as a max pool returns, each
// output gathers from the last covering window whose index matches. Otherwise one thread scatters that pack
// serially.
CONSTANT int WINDOW_UNROLL_LIMIT = 5;

#include "input_tiles.h"
#include "load.h"

struct LastWriter {
  Sizes sizes;
  GLOBAL const T* input;
  GLOBAL const int* indices;

  INLINE void add(LOCAL InputTile& input_tile, Coordinate window, bool is_valid, unsigned offset) {
    Pack<int, WIDTH> target_indices = load_masked<WIDTH>(is_valid, indices, offset, -1.0f).unpack();
    Pack<T, WIDTH> values = load_masked<WIDTH>(is_valid, input, offset, 0.0f).unpack();
#pragma unroll
    for (int i = 0; i < INPUT_TILE_SIZE; ++i) {
      if (input_tile.get_tap(window, i) < 0) continue;
      int output_index = input_tile.get_index(i, sizes);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        if (target_indices.at[c] == output_index) input_tile.sums[i].at[c] = float(values.at[c]);
      }
    }
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const int* indices,
                GLOBAL const float* index_flags, GLOBAL T* output) {
  Coordinate tile = unravel_index(context.global_id / sizes.packs, sizes.tiles_z, sizes.tiles_y, sizes.tiles_x);
  int channels = sizes.packs.value * WIDTH, channel = context.global_id % sizes.packs * WIDTH;
  Pack<float, WIDTH> flags = load<WIDTH>(index_flags, tile.batch * channels + channel);
  Pack<T, WIDTH> fill_value;
  bool has_out_of_window_index = false;
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
    has_out_of_window_index = has_out_of_window_index || flags.at[c] > 0.0f;
    fill_value.at[c] = T(flags.at[c] * 0.0f);  // NaN if an index is out of range
  }
  if (!has_out_of_window_index) return accumulate_windows(context, sizes, LastWriter{sizes, input, indices}, output);
  if (tile.z > 0 || tile.y > 0 || tile.x > 0) return;

  int volume = sizes.depth.value * sizes.height.value * sizes.width.value;
  int window_count = sizes.out_depth.value * sizes.out_height.value * sizes.out_width.value;
  GLOBAL T* sample_output = output + (tile.batch * volume * channels + channel);
  for (int index = 0; index < volume; ++index) store(sample_output + index * channels, fill_value);
  for (int window = tile.batch * window_count; window < (tile.batch + 1) * window_count; ++window) {
    Pack<int, WIDTH> target_indices = load<WIDTH>(indices, window * channels + channel);
    Pack<T, WIDTH> values = load<WIDTH>(input, window * channels + channel);
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      if (flags.at[c] < infinity()) sample_output[target_indices.at[c] * channels + c] = values.at[c];
    }
  }
}
