// The implicit GEMM loader for the im2col matrix of one channel group, which is never stored. The
// matrix has a row per target position of one stride phase, and a column per tap and channel.
#include "conv_gather.h"
#include "gemm.h"

CONSTANT int SOURCE_WIDTH = TRANSPOSED ? OUT_WIDTH : IN_WIDTH;

// Target positions that are congruent modulo the stride. They have the same taps and consecutive
// sources. Unless TRANSPOSED, all positions are one phase.
struct StridePhase {
  TapRangeZ taps_z;
  TapRangeY taps_y;
  TapRangeX taps_x;

  static INLINE StridePhase create(Coordinate first) {
    return {TapRangeZ::create(first.z), TapRangeY::create(first.y), TapRangeX::create(first.x)};
  }

  INLINE int count_columns() { return taps_z.count * taps_y.count * taps_x.count * SOURCE_GROUP_CHANNELS; }

  // Divides `index` in place by the tap count, one of two constants, and returns the remainder.
  template <class Taps>
  static INLINE int divide_by_tap_count(Taps taps, LOCAL unsigned& index) {
    constexpr unsigned MIN_COUNT = Taps::MAX_COUNT > 1 ? Taps::MAX_COUNT - 1 : 1;
    bool has_max_count = taps.contains(Taps::MAX_COUNT - 1);
    int tap_step = int(has_max_count ? index % Taps::MAX_COUNT : index % MIN_COUNT);
    index = has_max_count ? index / Taps::MAX_COUNT : index / MIN_COUNT;
    return tap_step;
  }

  // A column's tap step along each axis.
  INLINE Coordinate get_tap_steps(int column) {
    unsigned index = unsigned(column) / SOURCE_GROUP_CHANNELS;
    int x = divide_by_tap_count(taps_x, index), y = divide_by_tap_count(taps_y, index);
    return {0, int(index), y, x};
  }
};

struct Im2colLoader {
  static CONSTANT int WIDTH = SOURCE_WIDTH;
  using Pending = PendingLoad<T, WIDTH>;

  Sizes sizes;
  Size phase_depth, phase_height, phase_width;  // position counts
  StridePhase phase;
  GLOBAL const T* elements;

  template <class Iterator>
  INLINE Pending start_load(Iterator iterator, unsigned slot) {
    MatrixCoord element = iterator.at(slot);
    Coordinate position = unravel_index(element.row, phase_depth, phase_height, phase_width);
    Coordinate tap_step = phase.get_tap_steps(element.column);
    unsigned z = phase.taps_z.get_source(tap_step.z) + unsigned(position.z) * (TRANSPOSED ? 1 : STRIDE_Z);
    unsigned y = phase.taps_y.get_source(tap_step.y) + unsigned(position.y) * (TRANSPOSED ? 1 : STRIDE_Y);
    unsigned x = phase.taps_x.get_source(tap_step.x) + unsigned(position.x) * (TRANSPOSED ? 1 : STRIDE_X);
    SourceRow source_row = SourceRow::create(sizes, position.batch, z, y);
    bool is_valid = element.row < sizes.rows.value && element.column < phase.count_columns() &&
                    source_row.is_valid && x < unsigned(sizes.source_width.value);
    unsigned index =
        (source_row.first_pixel + x) * SOURCE_CHANNELS + unsigned(element.column) % SOURCE_GROUP_CHANNELS;
    return load_masked<WIDTH>(is_valid, elements, index, 0.0f);
  }

  INLINE Pending finish_load(Pending pending) { return pending; }
};
