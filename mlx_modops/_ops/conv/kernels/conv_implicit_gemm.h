// Implicit GEMM convolution: fprop or, if TRANSPOSED, dgrad. For each channel group and stride
// phase, result = im2col x weights + bias.
#include "gemm_bias_epilogue.h"
#include "conv_im2col_loader.h"

// Loads the weights of a phase's taps. Columns follow the input channels, which are contiguous.
struct WeightLoader {
  static CONSTANT int WIDTH = IN_WIDTH;
  using Pending = PendingLoad<T, WIDTH>;

  StridePhase phase;
  GLOBAL const T* elements;

  template <class Iterator>
  INLINE Pending start_load(Iterator iterator, unsigned slot) {
    MatrixCoord element = iterator.at(slot);
    if (!TRANSPOSED) {
      bool is_valid = element.row < GROUP_OUT && element.column < TAPS * GROUP_IN;
      unsigned index = unsigned(element.row) * (TAPS * GROUP_IN) + element.column;
      return load_masked<WIDTH>(is_valid, elements, index, 0.0f);
    }
    Coordinate tap_step = phase.get_tap_steps(element.row);
    int tap = get_tap_index(phase.taps_z.get_tap(tap_step.z), phase.taps_y.get_tap(tap_step.y),
                            phase.taps_x.get_tap(tap_step.x));
    bool is_valid = element.row < phase.count_columns() && element.column < GROUP_IN;
    unsigned index = (unsigned(element.row) % GROUP_OUT * TAPS + tap) * GROUP_IN + element.column;
    return load_masked<WIDTH>(is_valid, elements, index, 0.0f);
  }

  INLINE Pending finish_load(Pending pending) { return pending; }
};

struct OutputWriter {
  Sizes sizes;
  Coordinate first;
  GLOBAL T* elements;

  INLINE int get_pixel(int row) {
    if (row >= sizes.rows.value) return -1;
    if (!TRANSPOSED) return row;
    Coordinate position = unravel_index(row, sizes.phase_depth, sizes.phase_height, sizes.phase_width);
    Coordinate coordinate = {position.batch, first.z + position.z * STRIDE_Z, first.y + position.y * STRIDE_Y,
                             first.x + position.x * STRIDE_X};
    bool is_in_bounds = unsigned(coordinate.z) < unsigned(sizes.depth.value) &&
                        unsigned(coordinate.y) < unsigned(sizes.height.value) &&
                        unsigned(coordinate.x) < unsigned(sizes.width.value);
    return is_in_bounds ? int(get_target_pixel(sizes, coordinate)) : -1;
  }

  template <int N>
  INLINE void store_output(int index, Pack<float, N> sums) {
    store(elements + index, convert_pack<T>(sums));
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* source, GLOBAL const T* weight,
                GLOBAL const T* bias, GLOBAL T* result) {
  Tile tile = get_output_tile(context, sizes);
  int group = unsigned(tile.matrix) % GROUPS;
  Coordinate first = {0, 0, 0, 0};
  if (TRANSPOSED) {
    first = unravel_index(unsigned(tile.matrix) / GROUPS, sizes.phases_z, sizes.phases_y, sizes.phases_x);
  }
  StridePhase phase = StridePhase::create(first);
  Im2colLoader im2col = {
      sizes, sizes.phase_depth, sizes.phase_height, sizes.phase_width, phase,
      source + group * SOURCE_GROUP_CHANNELS};
  WeightLoader weights = {phase, weight + group * (GROUP_OUT * TAPS * GROUP_IN)};
  BiasEpilogue<OutputWriter, TARGET_GROUP_CHANNELS, (TRANSPOSED ? IN_WIDTH : OUT_WIDTH)> epilogue = {
      {sizes, first, result}, group, HAS_BIAS != 0, bias};
  run_gemm<1>(context, sizes, tile, phase.count_columns(), im2col, weights, epilogue);
}
