// Deformable convolution as an implicit GEMM: output = im2col x weights + bias.
#include "gemm_bias_epilogue.h"
#include "deform_im2col_loader.h"

// The K loop visits all taps of TILE_K channels before the next channels, for cache reuse.
CONSTANT int K_INTERLEAVE = GROUP_IN % TILE_K == 0 ? TAPS : 1;

// Without split-K the output is written as T. With it, each split writes a float matrix of partial
// sums, which are then reduced in a deterministic order.
struct OutputWriter {
  Sizes sizes;
  int split;
  GLOBAL T* output;
  GLOBAL float* partial_sums;

  INLINE int get_pixel(int row) { return row < sizes.pixels.value ? get_output_pixel(row, sizes) : -1; }

  template <int N>
  INLINE void store_output(int index, Pack<float, N> sums) {
    if (sizes.splits.value > 1) {
      store(partial_sums + (split * sizes.pixels.value * OUT_CHANNELS + index), sums);
    } else {
      store(output + index, convert_pack<T>(sums));
    }
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const Offset* offset,
                GLOBAL const Mask* mask, GLOBAL const T* weight, GLOBAL const T* bias, GLOBAL T* output,
                GLOBAL float* partial_sums) {
  Tile tile = get_output_tile(context, sizes);
  Im2colLoader im2col = {input, {sizes, offset, mask, tile.matrix}};
  WeightLoader weights = {weight + tile.matrix * WEIGHT_COLUMNS, IM2COL_COLUMNS};
  BiasEpilogue<OutputWriter, GROUP_OUT, OUT_WIDTH> epilogue = {
      {sizes, tile.split, output, partial_sums}, tile.matrix, HAS_BIAS && tile.split == 0, bias};
  run_gemm<K_INTERLEAVE>(context, sizes, tile, IM2COL_COLUMNS, im2col, weights, epilogue);
}
