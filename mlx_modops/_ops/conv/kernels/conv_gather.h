// Index arithmetic that expresses every convolution pass as a gather. Each target position sums
// source positions: the target is the output and the source the input or, if TRANSPOSED (dgrad),
// the reverse. In strided dgrad only every PERIOD-th tap contributes to a position. Only those taps
// are visited, so no inserted zero is multiplied.
#include "window.h"

// Channel counts of the source and the target, per group and in total.
CONSTANT int SOURCE_GROUP_CHANNELS = TRANSPOSED ? GROUP_OUT : GROUP_IN;
CONSTANT int TARGET_GROUP_CHANNELS = TRANSPOSED ? GROUP_IN : GROUP_OUT;
CONSTANT unsigned SOURCE_CHANNELS = GROUPS * SOURCE_GROUP_CHANNELS;
CONSTANT unsigned TARGET_CHANNELS = GROUPS * TARGET_GROUP_CHANNELS;

// The taps that contribute to one target position along axis A. `tap_step` enumerates them by
// increasing source position. Positions are unsigned, so one comparison checks both bounds.
template <class A, int PERIOD>
struct TapRange {
  static CONSTANT int MAX_COUNT = (A::SIZE - 1) / PERIOD + 1;
  static CONSTANT unsigned SOURCE_STEP = TRANSPOSED ? A::DILATION / (A::STRIDE / PERIOD) : A::DILATION;
  // Whether every position has MAX_COUNT taps. Otherwise some have one fewer, or none.
  static CONSTANT bool IS_UNIFORM = !TRANSPOSED || (PERIOD == A::STRIDE && A::SIZE % PERIOD == 0);

  unsigned first_source;
  int first_tap, count;

  static INLINE TapRange create(int position) {
    if (!TRANSPOSED) return {unsigned(A::get_input_position(position, 0)), 0, MAX_COUNT};
    int padded = position + A::PADDING;
    int min_tap = A::DILATION == 1 ? int(unsigned(padded) % A::STRIDE) : 0;
    while (A::DILATION > 1 && min_tap < A::SIZE && (padded - min_tap * A::DILATION) % A::STRIDE != 0) {
      ++min_tap;
    }
    if (!IS_UNIFORM && min_tap >= A::SIZE) return {0, 0, 0};
    int count = IS_UNIFORM ? MAX_COUNT : (A::SIZE - 1 - min_tap) / PERIOD + 1;
    int max_tap = min_tap + (count - 1) * PERIOD;
    return {unsigned((padded - max_tap * A::DILATION) / A::STRIDE), max_tap, count};
  }

  INLINE bool contains(int tap_step) { return tap_step < (IS_UNIFORM ? MAX_COUNT : count); }
  INLINE unsigned get_source(int tap_step) { return first_source + tap_step * SOURCE_STEP; }
  INLINE int get_tap(int tap_step) { return TRANSPOSED ? first_tap - tap_step * PERIOD : tap_step; }
};

using TapRangeZ = TapRange<Z, PERIOD_Z>;
using TapRangeY = TapRange<Y, PERIOD_Y>;
using TapRangeX = TapRange<X, PERIOD_X>;

// A row of source pixels along X. It is invalid if it lies in the padding.
struct SourceRow {
  bool is_valid;
  unsigned first_pixel;

  static INLINE SourceRow create(Sizes sizes, int batch, unsigned z, unsigned y) {
    unsigned depth = sizes.source_depth.value, height = sizes.source_height.value;
    return {z < depth && y < height, ((batch * depth + z) * height + y) * sizes.source_width.value};
  }
};

// The linear index of a target pixel.
INLINE unsigned get_target_pixel(Sizes sizes, Coordinate coordinate) {
  unsigned plane = coordinate.batch * sizes.depth.value + coordinate.z;
  return (plane * sizes.height.value + coordinate.y) * sizes.width.value + coordinate.x;
}
