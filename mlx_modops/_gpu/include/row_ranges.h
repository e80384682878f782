// A row range: the consecutive input positions with nonzero weights in one row of a resampling matrix.
#include "load.h"
#include "coordinate.h"

struct RowRange {
  int first, length;
  int weight_offset;  // index of the row's first weight
  int divisor;

  INLINE bool contains(int position) { return unsigned(position - first) < unsigned(length); }
};

// `table` holds the row ranges of all the op's axes. An absent axis has one range, of length 1.
INLINE RowRange load_row_range(bool has_axis, GLOBAL const int* table, int row) {
  if (!has_axis) return {0, 1, 0, 1};
  Pack<int, 4> fields = load<4>(table, 4 * row);
  return {fields.at[0], fields.at[1], fields.at[2], fields.at[3]};
}
