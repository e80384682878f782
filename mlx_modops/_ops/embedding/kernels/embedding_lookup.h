// Gathers one table row per id. An out-of-range id gives NaN.
#include "embedding.h"

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* table, GLOBAL const Index* ids, GLOBAL T* rows) {
  RowCursor cursor = RowCursor::create(context.global_id, sizes);
  Index id = ids[cursor.row];
  RowFragment<T> values = cursor.fetch(id >= 0 && id < sizes.row_count.value, table, int(id), quiet_nan());
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    if (cursor.is_in_row(p)) store(rows + cursor.get_index(cursor.row, p), values.packs[p].unpack());
  }
}
