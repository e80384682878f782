// The input, offset and mask gradients of deformable convolution. The GEMM computes the im2col
// gradient, cotangent x weights^T. Its epilogue is a fused col2im, which backpropagates each tile
// through the bilinear sampling with float atomic adds.
#include "deform_im2col_loader.h"

struct Col2imEpilogue {
  static CONSTANT int WIDTH = IN_WIDTH < 4 ? IN_WIDTH : 4;
  static CONSTANT int ROW_LANES = SIMD_COLUMNS / WIDTH;

  GLOBAL const T* input;
  PointReader points;
  GLOBAL float* input_gradient;
  GLOBAL float* offset_gradient;
  GLOBAL float* mask_gradient;

  // Segmented SIMD reduction: sums this lane and the higher lanes with the same sampling point.
  static INLINE float reduce_point_channels(float value, unsigned column) {
    int lane_count =
        int(min(POINT_CHANNELS - column % POINT_CHANNELS, SIMD_COLUMNS - column % SIMD_COLUMNS) / WIDTH);
#pragma unroll
    for (int delta = 1; delta < ROW_LANES && delta < POINT_CHANNELS / WIDTH; delta *= 2) {
      float shuffled = shuffle_down(value, delta);
      if (delta < lane_count) value += shuffled;
    }
    return value;
  }

  template <class Iterator>
  INLINE void apply(Iterator iterator, unsigned slot, Pack<float, WIDTH> gradient) {
    SamplePoint point = points.get_point<WIDTH, true>(iterator, slot);
    Footprint footprint = point.footprint;
    int width = points.sizes.width.value;
    Corners<T, WIDTH> corners = load_corners<WIDTH>(input, width, CHANNELS, footprint);
    scatter_add(input_gradient, width, CHANNELS, footprint, point.modulation, gradient);

    float y_term = 0.0f, x_term = 0.0f, mask_term = 0.0f;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      y_term += gradient.at[i] * corners.get_gradient_y(footprint, i);
      x_term += gradient.at[i] * corners.get_gradient_x(footprint, i);
      mask_term += gradient.at[i] * corners.sample(footprint, 1.0f, i);
    }
    MatrixCoord element = iterator.at(slot);
    unsigned column = unsigned(element.column);
    Pack<float, 2> offset_terms = {{point.modulation * reduce_point_channels(y_term, column),
                                    point.modulation * reduce_point_channels(x_term, column)}};
    if (HAS_MASK) mask_term = reduce_point_channels(mask_term, column);

    bool is_first_lane = column % POINT_CHANNELS == 0 || column % SIMD_COLUMNS == 0;
    if (!is_first_lane || !points.contains(element)) return;
    atomic_add(offset_gradient + 2 * points.get_point_index(element), offset_terms);
    if (HAS_MASK && !footprint.is_outside()) {
      atomic_add(mask_gradient + points.get_point_index(element), mask_term);
    }
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const Offset* offset,
                GLOBAL const Mask* mask, GLOBAL const T* weight, GLOBAL const T* cotangent,
                GLOBAL float* input_gradient, GLOBAL float* offset_gradient, GLOBAL float* mask_gradient) {
  Tile tile = get_output_tile(context, sizes);
  CotangentLoader cotangents = {cotangent + tile.matrix * GROUP_OUT, sizes.pixels.value};
  WeightLoader weights = {weight + tile.matrix * WEIGHT_COLUMNS, IM2COL_COLUMNS};
  Col2imEpilogue epilogue = {
      input, {sizes, offset, mask, tile.matrix}, input_gradient, offset_gradient, mask_gradient};
  run_gemm<1>(context, sizes, tile, GROUP_OUT, cotangents, weights, epilogue);
}
