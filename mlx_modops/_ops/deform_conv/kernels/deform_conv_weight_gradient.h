// The weight gradient of deformable convolution as an implicit GEMM: im2col^T x cotangent. Split-K
// ranges of pixels are reduced with float atomic adds.
#include "deform_im2col_loader.h"

struct AtomicAddEpilogue {
  static CONSTANT int WIDTH = 4;

  GLOBAL float* elements;

  template <class Iterator>
  INLINE void apply(Iterator iterator, unsigned slot, Pack<float, WIDTH> values) {
    MatrixCoord element = iterator.at(slot);
    if (element.row >= IM2COL_COLUMNS || element.column >= WEIGHT_COLUMNS) return;
    atomic_add(elements + element.row * WEIGHT_PITCH + element.column, values);
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const Offset* offset,
                GLOBAL const Mask* mask, GLOBAL const T* cotangent, GLOBAL float* weight_gradient) {
  Tile tile = get_output_tile(context, sizes);
  Im2colLoader im2col = {input, {sizes, offset, mask, tile.matrix}};
  CotangentLoader cotangents = {cotangent + tile.matrix * GROUP_OUT, sizes.pixels.value};
  AtomicAddEpilogue epilogue = {weight_gradient + tile.matrix * WEIGHT_COLUMNS};
  run_gemm<1>(context, sizes, tile, sizes.pixels.value, im2col, cotangents, epilogue);
}
