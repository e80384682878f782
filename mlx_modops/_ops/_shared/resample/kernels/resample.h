// Fused separable resampling of RANK axes: Y, then X if RANK > 1, then Z if RANK > 2.
//
// A thread computes a register tile of TILE_HEIGHT outputs along Y by WIDTH channels. It reduces each input
// row of the tile along X once, and adds the result to every output whose row range contains that row.
#include "row_ranges.h"

CONSTANT int SCRATCH_FLOATS = 1;

// The Y row ranges of a register tile. A box filter has one range per output. Other filters have one per
// tile, with TILE_HEIGHT weights per input row. An infinite weight flags a row outside an output's range.
struct TileRanges {
  RowRange ranges[IS_BOX ? TILE_HEIGHT : 1];

  INLINE int get_first_row() { return ranges[0].first; }

  INLINE int get_row_count() {
    RowRange last = ranges[IS_BOX ? TILE_HEIGHT - 1 : 0];
    return last.first + last.length - get_first_row();
  }

  INLINE Pack<float, TILE_HEIGHT> load_row_weights(int row, GLOBAL const float* weights) {
    if (!IS_BOX) {
      return load_masked<TILE_HEIGHT>(row < get_row_count(), weights, ranges[0].weight_offset + row * TILE_HEIGHT,
                                      infinity()).unpack();
    }
    float scale = HAS_WEIGHTS && row < get_row_count() ? weights[ranges[0].weight_offset + row] : 1.0f;
    Pack<float, TILE_HEIGHT> result;
#pragma unroll
    for (int i = 0; i < TILE_HEIGHT; ++i) {
      result.at[i] = ranges[IS_BOX ? i : 0].contains(get_first_row() + row) ? scale : infinity();
    }
    return result;
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const int* range_table,
                GLOBAL const float* weights, GLOBAL Result* output) {
  Coordinate out = unravel_index(context.global_id / sizes.packs, sizes.out_depth, sizes.tile_count, sizes.out_width);
  unsigned channels = sizes.packs.value * WIDTH, channel = context.global_id % sizes.packs * WIDTH;
  unsigned pitch = sizes.width.value * channels;
  RowRange z_range = load_row_range(RANK > 2, range_table, sizes.z_range_offset.value + out.z);
  RowRange x_range = load_row_range(RANK > 1, range_table, sizes.x_range_offset.value + out.x);
  TileRanges tile;
#pragma unroll
  for (int i = 0; i < (IS_BOX ? TILE_HEIGHT : 1); ++i) {
    tile.ranges[i] = load_row_range(true, range_table, IS_BOX ? out.y * TILE_HEIGHT + i : out.y);
  }

  Pack<float, WIDTH> sums[TILE_HEIGHT] = {};
#pragma unroll 1
  for (int z = 0; z < z_range.length; ++z) {
    float depth_weight = HAS_WEIGHTS && RANK > 2 ? weights[z_range.weight_offset + z] : 1.0f;
    unsigned first_row =
        (out.batch * sizes.depth.value + z_range.first + z) * sizes.height.value + tile.get_first_row();
#pragma unroll 1
    for (int first_tap = 0; first_tap < x_range.length; first_tap += TAPS) {
      float x_weights[TAPS];
#pragma unroll
      for (int x = 0; x < TAPS; ++x) {
        bool is_weighted = HAS_WEIGHTS && RANK > 1 && first_tap + x < x_range.length;
        x_weights[x] = is_weighted ? depth_weight * weights[x_range.weight_offset + first_tap + x] : 1.0f;
      }
      unsigned block_offset = first_row * pitch + (x_range.first + first_tap) * channels + channel;
#pragma unroll 1
      for (int row = 0; row < tile.get_row_count(); row += ROWS_IN_FLIGHT) {
        PendingLoad<T, WIDTH> block[ROWS_IN_FLIGHT][TAPS];
#pragma unroll
        for (int y = 0; y < ROWS_IN_FLIGHT; ++y) {
#pragma unroll
          for (int x = 0; x < TAPS; ++x) {
            bool is_valid = row + y < tile.get_row_count() && first_tap + x < x_range.length;
            block[y][x] = load_masked<WIDTH>(is_valid, input, block_offset + (row + y) * pitch + x * channels, 0.0f);
          }
        }
#pragma unroll
        for (int y = 0; y < ROWS_IN_FLIGHT; ++y) {
          Pack<float, TILE_HEIGHT> y_weights = tile.load_row_weights(row + y, weights);
#pragma unroll
          for (int c = 0; c < WIDTH; ++c) {
            float row_total = x_weights[0] * float(block[y][0].unpack().at[c]);
#pragma unroll
            for (int x = 1; x < TAPS; ++x) row_total += x_weights[x] * float(block[y][x].unpack().at[c]);
#pragma unroll
            for (int i = 0; i < TILE_HEIGHT; ++i) {
              if (y_weights.at[i] != infinity()) sums[i].at[c] += y_weights.at[i] * row_total;
            }
          }
        }
      }
    }
  }

  unsigned out_pitch = sizes.out_width.value * channels;
  unsigned plane = out.batch * sizes.out_depth.value + out.z;
  unsigned output_offset =
      (plane * sizes.out_height.value + out.y * TILE_HEIGHT) * out_pitch + out.x * channels + channel;
#pragma unroll
  for (int i = 0; i < TILE_HEIGHT; ++i) {
    if (HAS_DIVISORS) {
      // One Newton-Raphson step makes the quotient as accurate as a division, so the mean of ones is one.
      float divisor = float(z_range.divisor) * float(x_range.divisor) * float(tile.ranges[IS_BOX ? i : 0].divisor);
      float reciprocal = 1.0f / divisor;
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float estimate = sums[i].at[c] * reciprocal, residual = fma(-estimate, divisor, sums[i].at[c]);
        sums[i].at[c] = residual == residual ? fma(residual, reciprocal, estimate) : estimate;
      }
    }
    if (out.y * TILE_HEIGHT + i < sizes.out_height.value) {
      store(output + (output_offset + i * out_pitch), convert_pack<Result>(sums[i]));
    }
  }
}
