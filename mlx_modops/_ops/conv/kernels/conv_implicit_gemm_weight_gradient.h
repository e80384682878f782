// Implicit GEMM weight gradient (wgrad): im2col^T x cotangent, as (tap, input channel, output
// channel). Each split-K range of pixels writes one row of `partial_sums`, which a second kernel
// reduces.
#include "gemm_bias_epilogue.h"
#include "conv_im2col_loader.h"

CONSTANT int IM2COL_COLUMNS = TAPS * GROUP_IN;

struct PartialSumWriter {
  GLOBAL float* elements;

  INLINE int get_pixel(int row) { return row < IM2COL_COLUMNS ? row : -1; }

  template <int N>
  INLINE void store_output(int index, Pack<float, N> sums) {
    store(elements + index, sums);
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const T* cotangent,
                GLOBAL float* partial_sums) {
  Tile tile = get_output_tile(context, sizes);
  StridePhase phase = StridePhase::create({0, 0, 0, 0});
  Im2colLoader im2col = {
      sizes, sizes.depth, sizes.height, sizes.width, phase, input + tile.matrix * GROUP_IN};
  MatrixLoader<GROUP_OUT, TARGET_CHANNELS, OUT_WIDTH> cotangents = {cotangent + tile.matrix * GROUP_OUT,
                                                                    sizes.rows.value};
  BiasEpilogue<PartialSumWriter, GROUP_OUT, OUT_WIDTH> epilogue = {
      {partial_sums + tile.split * IM2COL_COLUMNS * TARGET_CHANNELS}, tile.matrix, false, input};
  run_gemm<1>(context, sizes, tile, sizes.rows.value, im2col, cotangents, epilogue);
}
