// A register tile: REGISTER_TILE_ROWS rows of a matrix in the registers of one SIMD group. It is multiplied
// by a panel of PANEL_ROWS rows in shared memory. In each 8 by 8 block, a lane holds two adjacent columns.
//
// The dialect defines the fragment layout (`get_lane_row`, `get_lane_column`), and provides:
//   LeftOperand<COLUMNS> make_left_operand(tile)
//   multiply_add_transposed(sums, left, panel, lane)    sums += left * transpose(panel), for a tile whose
//                                                       columns are in the order of `get_operand_column`
//   multiply_add(sums, left, panel, lane)               sums += left * panel
#include "dialect/operands.h"

CONSTANT int ROW_BLOCKS = REGISTER_TILE_ROWS / 8;
CONSTANT int NOMINAL_PANEL_ROWS = PANEL_BYTES / int(sizeof(Operand));
CONSTANT int PANEL_ROWS = NOMINAL_PANEL_ROWS > REGISTER_TILE_ROWS ? NOMINAL_PANEL_ROWS : REGISTER_TILE_ROWS;

template <int COLUMNS>
struct RegisterTile {
  float at[ROW_BLOCKS][COLUMNS / 8][2];
};

// One of the SLICES column slices of a matrix in shared memory. Rows are padded to avoid bank conflicts.
template <int COLUMNS>
struct Panel {
  static CONSTANT int PITCH = SLICES * COLUMNS + 16 / int(sizeof(Operand));
  static CONSTANT int FLOATS = PANEL_ROWS * PITCH * int(sizeof(Operand)) / 4;

  SHARED Operand* values;
};

#include "dialect/register_tile.h"

// Butterfly reductions over the four lanes that hold one row.
INLINE float reduce_row_sum(float value, int lane) {
  value += shuffle_lane(value, lane ^ 1);
  return value + shuffle_lane(value, lane ^ ROW_SHUFFLE_MASK);
}

INLINE float reduce_row_max(float value, int lane) {
  value = fmax(value, shuffle_lane(value, lane ^ 1));
  return fmax(value, shuffle_lane(value, lane ^ ROW_SHUFFLE_MASK));
}
