// Max pooling. A thread reduces WIDTH channels of one of the SPLIT_COUNT partitions of a window. The argmax
// is saved as a tap index or, with SAVES_FLAT_INDEX, as a flat spatial index.
#include "window_argmax.h"
#include "window.h"

// Taps are read in segments: a window row if the window is not split, and otherwise one tap.
CONSTANT int SEGMENT_LENGTH = SPLIT_COUNT == 1 ? SIZE_X : 1;
CONSTANT int SEGMENTS_PER_SPLIT = (TAPS / SEGMENT_LENGTH + SPLIT_COUNT - 1) / SPLIT_COUNT;
CONSTANT int SEGMENT_UNROLL = SEGMENT_LENGTH < 32 ? 32 / SEGMENT_LENGTH : 1;

// Unsigned, since a tap in the padding may wrap around.
INLINE unsigned get_flat_index(Sizes sizes, Coordinate out, int tap) {
  unsigned z = Z::get_input_position(out.z, get_tap_z(tap));
  unsigned y = Y::get_input_position(out.y, get_tap_y(tap));
  unsigned x = X::get_input_position(out.x, get_tap_x(tap));
  return (z * sizes.height.value + y) * sizes.width.value + x;
}

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL T* output,
                GLOBAL ArgmaxIndex* argmax) {
  WindowSplit split = WindowSplit::create(context, sizes.item_count);
  int item = split.item;
  Coordinate out = unravel_index(item / sizes.packs, sizes.out_depth, sizes.out_height, sizes.out_width);
  unsigned channels = sizes.packs.value * WIDTH;
  int volume = sizes.depth.value * sizes.height.value * sizes.width.value;
  unsigned origin = out.batch * volume * channels + item % sizes.packs * WIDTH;

  int first_tap = get_tap_index(Z::get_first_valid_tap(out.z), Y::get_first_valid_tap(out.y),
                                X::get_first_valid_tap(out.x));
  RunningArgmax running_argmax = {fill_pack<float, WIDTH>(-infinity()), fill_pack<int, WIDTH>(first_tap)};
#pragma unroll SEGMENT_UNROLL
  for (int segment = 0; segment < SEGMENTS_PER_SPLIT; ++segment) {
    int segment_tap = (split.split_index * SEGMENTS_PER_SPLIT + segment) * SEGMENT_LENGTH;
    bool has_row = segment_tap < TAPS && Z::is_in_bounds(out.z, get_tap_z(segment_tap), sizes.depth) &&
                   Y::is_in_bounds(out.y, get_tap_y(segment_tap), sizes.height);
    // For shorter segments, the branch would serialize the loads and cost more than it saves.
    if (SEGMENT_LENGTH > 5 && !has_row) continue;
    unsigned start = origin + get_flat_index(sizes, out, segment_tap) * channels;
#pragma unroll 16
    for (int x = 0; x < SEGMENT_LENGTH; ++x) {
      bool is_inside = has_row && X::is_in_bounds(out.x, get_tap_x(segment_tap) + x, sizes.width);
      unsigned offset = start + x * X::DILATION * channels;
      Pack<T, WIDTH> values = load_masked<WIDTH>(is_inside, input, offset, -infinity()).unpack();
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) running_argmax.update(i, float(values.at[i]), segment_tap + x);
    }
  }
  split.merge(context, running_argmax);
  if (!split.is_writer) return;

  if (SAVES_FLAT_INDEX) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) running_argmax.index.at[i] = get_flat_index(sizes, out, running_argmax.index.at[i]);
  }
  store(output + item * WIDTH, convert_pack<T>(running_argmax.value));
  store(argmax + item * WIDTH, convert_pack<ArgmaxIndex>(running_argmax.index));
}
