// Adaptive max pooling. A thread reduces WIDTH channels of one partition of a window, in row-major order. The
// running argmax holds flat spatial indices.
#include "row_ranges.h"
#include "window_argmax.h"

CONSTANT int LOADS_IN_FLIGHT = 4;  // taps that a thread loads at once

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const int* range_table,
                GLOBAL T* output, GLOBAL int* argmax) {
  WindowSplit split = WindowSplit::create(context, sizes.item_count);
  Coordinate out = unravel_index(split.item / sizes.packs, sizes.out_depth, sizes.out_height, sizes.out_width);
  RowRange z_range = load_row_range(true, range_table, out.z);
  RowRange y_range = load_row_range(true, range_table, sizes.y_range_offset.value + out.y);
  RowRange x_range = load_row_range(true, range_table, sizes.x_range_offset.value + out.x);
  unsigned height = sizes.height.value, width = sizes.width.value, channels = sizes.packs.value * WIDTH;
  unsigned origin = out.batch * sizes.depth.value * height * width * channels + split.item % sizes.packs * WIDTH;

  int tap_count = z_range.length * y_range.length * x_range.length, taps_per_split = (tap_count - 1) / SPLIT_COUNT + 1;
  int first_tap = split.split_index * taps_per_split, remaining = min(taps_per_split, tap_count - first_tap);
  int x = first_tap % x_range.length, y = first_tap / x_range.length % y_range.length;
  int z = first_tap / x_range.length / y_range.length;
  unsigned index = ((z_range.first + z) * height + y_range.first + y) * width + x_range.first + x;

  RunningArgmax running_argmax = {fill_pack<float, WIDTH>(-infinity()), fill_pack<int, WIDTH>(int(index))};
  for (; remaining > 0; remaining -= LOADS_IN_FLIGHT) {
    PendingLoad<T, WIDTH> candidates[LOADS_IN_FLIGHT];
    unsigned indices[LOADS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      candidates[i] = load_masked<WIDTH>(i < remaining, input, origin + index * channels, -infinity());
      indices[i] = index++;
      if (++x < x_range.length) continue;
      x = 0;
      index += width - x_range.length;
      if (++y < y_range.length) continue;
      y = 0;
      index += (height - y_range.length) * width;
    }
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      Pack<T, WIDTH> values = candidates[i].unpack();
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) running_argmax.update(c, float(values.at[c]), int(indices[i]));
    }
  }
  split.merge(context, running_argmax);
  if (!split.is_writer) return;
  store(output + split.item * WIDTH, convert_pack<T>(running_argmax.value));
  store(argmax + split.item * WIDTH, running_argmax.index);
}
