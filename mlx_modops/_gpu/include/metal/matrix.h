// The SIMD-group level of GEMM, on Metal's 8 by 8 SIMD-group matrices.
#include "dialect/operands.h"

struct Accumulators {
  simdgroup_float8x8 blocks[SIMD_ROWS / 8][SIMD_COLUMNS / 8];
};

INLINE void clear_accumulators(thread Accumulators& accumulators) {
#pragma unroll
  for (int i = 0; i < SIMD_ROWS / 8; ++i) {
#pragma unroll
    for (int j = 0; j < SIMD_COLUMNS / 8; ++j) {
      accumulators.blocks[i][j] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
  }
}

// accumulators[m][n] += a(m, k) * b(n, k) for k < TILE_K. A and B are the operands' layouts.
template <int TILE_K, class A, class B>
INLINE void multiply_accumulate(thread Accumulators& accumulators, threadgroup const Operand* a,
                                threadgroup const Operand* b, int lane) {
#pragma unroll
  for (int k = 0; k < TILE_K; k += 8) {
    simdgroup_float8x8 right[SIMD_COLUMNS / 8];
#pragma unroll
    for (int j = 0; j < SIMD_COLUMNS / 8; ++j) {
      right[j] = load_block<!B::ROWS_ARE_K>(b + B::at(8 * j, k), B::PITCH);
    }
#pragma unroll
    for (int i = 0; i < SIMD_ROWS / 8; ++i) {
      simdgroup_float8x8 left = load_block<A::ROWS_ARE_K>(a + A::at(8 * i, k), A::PITCH);
#pragma unroll
      for (int j = 0; j < SIMD_COLUMNS / 8; ++j) {
        simdgroup_multiply_accumulate(accumulators.blocks[i][j], left, right[j], accumulators.blocks[i][j]);
      }
    }
  }
}

// Stores accumulator rows 16 * row_block to 16 * row_block + 15.
INLINE void store_row_block(thread Accumulators& accumulators, int row_block, threadgroup float* destination, int pitch,
                            int lane) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int j = 0; j < SIMD_COLUMNS / 8; ++j) {
      simdgroup_store(accumulators.blocks[2 * row_block + i][j], destination + 8 * (i * pitch + j), ulong(pitch));
    }
  }
}
