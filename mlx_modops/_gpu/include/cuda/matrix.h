// The warp level of GEMM, on CUDA's 16 by 8 `mma` tiles.
#include "dialect/operands.h"

// Fragment layout: a lane holds columns 2 * (lane % 4) and the next, in rows lane / 4 and lane / 4 + 8.
struct Accumulators {
  float tiles[SIMD_ROWS / 16][SIMD_COLUMNS / 8][4];
};

INLINE void clear_accumulators(Accumulators& accumulators) { accumulators = {}; }

// accumulators[m][n] += a(m, k) * b(n, k) for k < TILE_K. A and B are the operands' layouts.
template <int TILE_K, class A, class B>
INLINE void multiply_accumulate(Accumulators& accumulators, const Operand* a, const Operand* b, int lane) {
  if constexpr (USES_MMA) {
#pragma unroll
    for (int k = 0; k < TILE_K; k += 32 / sizeof(Operand)) {
      Fragment right[SIMD_COLUMNS / 16];
#pragma unroll
      for (int j = 0; j < SIMD_COLUMNS / 16; ++j) {
        right[j] = load_fragment<B, false>(b + B::at(16 * j, k), lane);
      }
#pragma unroll
      for (int i = 0; i < SIMD_ROWS / 16; ++i) {
        Fragment left = load_fragment<A, true>(a + A::at(16 * i, k), lane);
#pragma unroll
        for (int j = 0; j < SIMD_COLUMNS / 8; ++j) {
          const unsigned* words = right[j / 2].words + j % 2 * 2;
          mma(T(), accumulators.tiles[i][j], left, words[0], words[1]);
        }
      }
    }
  } else {
#pragma unroll 4
    for (int k = 0; k < TILE_K; ++k) {
#pragma unroll
      for (int i = 0; i < SIMD_ROWS / 8; ++i) {
#pragma unroll
        for (int j = 0; j < SIMD_COLUMNS / 4; ++j) {
          accumulators.tiles[i / 2][j / 2][i % 2 * 2 + j % 2] +=
              float(a[A::at(8 * i + lane / 4, k)]) *
              float(b[B::at(j / 2 * 8 + lane % 4 * 2 + j % 2, k)]);
        }
      }
    }
  }
}

// Stores accumulator rows 16 * row_block to 16 * row_block + 15.
INLINE void store_row_block(Accumulators& accumulators, int row_block, float* destination, int pitch, int lane) {
  destination += lane / 4 * pitch + lane % 4 * 2;
#pragma unroll
  for (int j = 0; j < SIMD_COLUMNS / 8; ++j) {
    const float(&tile)[4] = accumulators.tiles[row_block][j];
    store(destination + 8 * j, Pack<float, 2>{{tile[0], tile[1]}});
    store(destination + 8 * (pitch + j), Pack<float, 2>{{tile[2], tile[3]}});
  }
}
