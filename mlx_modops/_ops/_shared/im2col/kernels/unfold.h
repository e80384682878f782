// im2col: copies each window into a matrix row, in which each channel's taps are adjacent. A thread
// copies the same WIDTH columns of WINDOWS_PER_THREAD consecutive rows.
#include "window.h"

CONSTANT int SCRATCH_FLOATS = 1;

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL T* columns) {
  int pack = context.global_id % sizes.packs;
  Coordinate first = unravel_index(context.global_id / sizes.packs, sizes.out_depth, sizes.out_height,
                                   sizes.tiles_per_row);
  first.x *= WINDOWS_PER_THREAD;
  unsigned channels = sizes.channels.value;
  int remaining_windows = sizes.out_width.value - first.x;

  Pack<T, WIDTH> packs[WINDOWS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    unsigned column = pack * WIDTH + i;
    int tap = int(column % TAPS);
    bool is_row_in_bounds =
        Z::is_in_bounds(first.z, get_tap_z(tap), sizes.depth) && Y::is_in_bounds(first.y, get_tap_y(tap), sizes.height);
    unsigned plane = unsigned(first.batch * sizes.depth.value) + Z::get_input_position(first.z, get_tap_z(tap));
    unsigned input_row = plane * sizes.height.value + Y::get_input_position(first.y, get_tap_y(tap));
    unsigned x = X::get_input_position(first.x, get_tap_x(tap));
    unsigned start = (input_row * sizes.width.value + x) * channels + column / TAPS;
#pragma unroll
    for (int window = 0; window < WINDOWS_PER_THREAD; ++window) {
      unsigned offset_x = unsigned(window) * STRIDE_X;
      bool is_in_bounds = is_row_in_bounds && x + offset_x < unsigned(sizes.width.value);
      packs[window].at[i] =
          load_masked<1>(is_in_bounds, input, start + offset_x * channels, 0.0f).unpack().at[0];
    }
  }

  unsigned output_row = (first.batch * sizes.out_depth.value + first.z) * sizes.out_height.value + first.y;
  unsigned matrix_row = output_row * sizes.out_width.value + first.x;
#pragma unroll
  for (int window = 0; window < WINDOWS_PER_THREAD; ++window) {
    if (window < remaining_windows) {
      store(columns + ((matrix_row + window) * sizes.packs.value + pack) * WIDTH, packs[window]);
    }
  }
}
