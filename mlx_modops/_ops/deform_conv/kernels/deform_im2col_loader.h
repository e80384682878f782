// The implicit GEMM loader for the deformable im2col matrix, which is sampled and never stored. For
// one weight group, the matrix has a row per output pixel and a column per tap and channel.
#include "bilinear.h"
#include "load.h"
#include "gemm.h"
#include "window.h"

CONSTANT int CHANNELS = GROUPS * GROUP_IN;
CONSTANT int OUT_CHANNELS = GROUPS * GROUP_OUT;
CONSTANT int IM2COL_COLUMNS = TAPS * GROUP_IN;

// The weights have IM2COL_COLUMNS rows. Each group's output channels are padded to whole vectors.
CONSTANT int WEIGHT_PITCH = GROUPS * WEIGHT_COLUMNS;
using WeightLoader = MatrixLoader<WEIGHT_COLUMNS, WEIGHT_PITCH, 16 / int(sizeof(T))>;
using CotangentLoader = MatrixLoader<GROUP_OUT, OUT_CHANNELS, OUT_WIDTH>;

// The output pixel of a matrix row. With SWIZZLE_ROWS, pixels are ordered column-major within
// blocks of 8 image rows, so a GEMM tile covers a compact region and its samples reuse the cache.
INLINE int get_output_pixel(int row, Sizes sizes) {
  int width = sizes.out_width.value;
  if (!SWIZZLE_ROWS || row >= (sizes.pixels.value / sizes.out_width & ~7) * width) return row;
  int column = row >> 3;
  return (column / sizes.out_width * 8 + (row & 7)) * width + column % sizes.out_width;
}

// The sampling point of one im2col element. It is empty for an element out of bounds.
struct SamplePoint {
  Footprint footprint;
  float modulation;
};

// Computes the sampling points of a thread's slots, which must be requested in order from 0.
//
// POINT_CHANNELS adjacent columns have the same point, and computing it costs more than sampling
// it. So each of LANES_PER_POINT lanes computes the point of a different upcoming slot, and they
// exchange the points by SIMD shuffles.
struct PointReader {
  Sizes sizes;
  GLOBAL const Offset* offset;
  GLOBAL const Mask* mask;
  int group;
  SamplePoint prefetched;

  INLINE bool contains(MatrixCoord element) {
    return element.row < sizes.pixels.value && element.column < IM2COL_COLUMNS;
  }
  INLINE int get_tap(MatrixCoord element) { return int(unsigned(element.column) / GROUP_IN); }
  INLINE int get_channel(MatrixCoord element) {
    return group * GROUP_IN + int(unsigned(element.column) % GROUP_IN);
  }

  // A point's index in `mask`. Its index in `offset` is twice this.
  INLINE int get_point_index(MatrixCoord element) {
    int offset_group = int(unsigned(get_channel(element)) / (CHANNELS / OFFSET_GROUPS));
    return (element.row * OFFSET_GROUPS + (OFFSET_GROUPS > 1 ? offset_group : 0)) * TAPS + get_tap(element);
  }

  template <bool FOR_GRADIENT>
  INLINE SamplePoint compute_point(MatrixCoord element) {
    if (!contains(element)) return {{0, 0, 0.0f, 0.0f}, 0.0f};
    element.row = get_output_pixel(element.row, sizes);
    Coordinate out = unravel_index(element.row, Size{1, 1, 0}, sizes.out_height, sizes.out_width);
    Pack<Offset, 2> displacement = load<2>(offset, 2 * get_point_index(element));
    float modulation = HAS_MASK ? float(mask[get_point_index(element)]) : 1.0f;
    float y = float(Y::get_input_position(out.y, get_tap_y(get_tap(element)))) + float(displacement.at[0]);
    float x = float(X::get_input_position(out.x, get_tap_x(get_tap(element)))) + float(displacement.at[1]);
    int image_offset = out.batch * sizes.height.value * sizes.width.value * CHANNELS + get_channel(element);
    Footprint footprint = get_footprint(y, x, image_offset, sizes.height.value, sizes.width.value, CHANNELS);
    // At exactly -1 the sample is zero but, as in torchvision, its coordinate gradient is not.
    if (!FOR_GRADIENT && footprint.is_outside()) footprint = {0, 0, 0.0f, 0.0f};
    return {footprint, modulation};
  }

  template <int WIDTH, bool FOR_GRADIENT, class Iterator>
  INLINE SamplePoint get_point(Iterator iterator, unsigned slot) {
    constexpr int ALIGNED_CHANNELS = POINT_CHANNELS & -POINT_CHANNELS;
    constexpr int SUBGROUP_COLUMNS =
        ALIGNED_CHANNELS < Iterator::COLUMNS ? ALIGNED_CHANNELS : Iterator::COLUMNS;
    constexpr unsigned LANES_PER_POINT =
        SUBGROUP_COLUMNS / WIDTH < SIMD_WIDTH ? SUBGROUP_COLUMNS / WIDTH : SIMD_WIDTH;
    unsigned point_lane = iterator.local_id % LANES_PER_POINT;
    if (slot % LANES_PER_POINT == 0) {
      prefetched = compute_point<FOR_GRADIENT>(iterator.at(slot + point_lane));
      prefetched.footprint.origin -= point_lane * WIDTH;
    }
    if (LANES_PER_POINT == 1) return prefetched;
    int source_lane = int(iterator.local_id % SIMD_WIDTH - point_lane + slot % LANES_PER_POINT);
    return {{shuffle_lane(prefetched.footprint.origin, source_lane) + point_lane * WIDTH,
             shuffle_lane(prefetched.footprint.flags, source_lane),
             shuffle_lane(prefetched.footprint.fraction_y, source_lane),
             shuffle_lane(prefetched.footprint.fraction_x, source_lane)},
            shuffle_lane(prefetched.modulation, source_lane)};
  }
};

struct Im2colLoader {
  static CONSTANT int WIDTH = IN_WIDTH;

  struct Pending {
    Corners<T, WIDTH> corners;
    SamplePoint point;
  };

  GLOBAL const T* input;
  PointReader points;

  template <class Iterator>
  INLINE Pending start_load(Iterator iterator, unsigned slot) {
    SamplePoint point = points.get_point<WIDTH, false>(iterator, slot);
    return {load_corners<WIDTH>(input, points.sizes.width.value, CHANNELS, point.footprint), point};
  }

  INLINE Pack<float, WIDTH> finish_load(Pending pending) {
    Pack<float, WIDTH> values;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      values.at[i] = pending.corners.sample(pending.point.footprint, pending.point.modulation, i);
    }
    return values;
  }
};
