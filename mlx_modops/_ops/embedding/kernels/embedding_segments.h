// First pass of the segmented reduction: in sorted order, each id's occurrences form one segment.
// The first `carry_threads` threads compute each block's carry, the sum over the segment that continues from the
// previous block. The other threads find each segment's start.
#include "embedding.h"

// Binary search of the sorted ids in [low, high): std::lower_bound or, with IS_UPPER_BOUND, std::upper_bound.
template <bool IS_UPPER_BOUND>
INLINE int search_sorted(GLOBAL const Index* ids, GLOBAL const unsigned* order, Index id, int low, int high) {
  while (low < high) {
    int middle = low + (high - low) / 2;
    Index middle_id = ids[order[middle]];
    if (IS_UPPER_BOUND ? middle_id <= id : middle_id < id) low = middle + 1;
    else high = middle;
  }
  return low;
}

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* cotangent, GLOBAL const Index* ids,
                GLOBAL const unsigned* order, GLOBAL float* carries, GLOBAL int* segment_starts) {
  int table_row = context.global_id - sizes.carry_threads.value;
  if (table_row >= 0) {
    segment_starts[table_row] = search_sorted<false>(ids, order, Index(table_row), 0, sizes.id_count.value);
    return;
  }
  RowCursor cursor = RowCursor::create(context.global_id, sizes);
  int begin = cursor.row * sizes.block_size.value;
  Index id = ids[order[begin]];
  if (begin == 0 || ids[order[begin - 1]] != id || id == sizes.padding_index.value) return;
  int end = begin + min(sizes.block_size.value, sizes.id_count.value - begin);
  RowAccumulator accumulator = {};
  accumulator.add<true>(cursor, cotangent, order, begin, search_sorted<true>(ids, order, id, begin, end));
  accumulator.write(cursor, carries, 1.0f);
}
