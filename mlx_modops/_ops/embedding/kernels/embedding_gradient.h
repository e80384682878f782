// Second pass of the segmented reduction. A row of the table gradient is the part of its segment in the block where the
// segment starts, plus the carries of later blocks. This needs no atomics for frequent ids.
#include "embedding.h"

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* cotangent, GLOBAL const unsigned* order,
                GLOBAL const float* carries, GLOBAL const int* segment_starts, GLOBAL T* gradient) {
  RowCursor cursor = RowCursor::create(context.global_id, sizes);
  int begin = segment_starts[cursor.row], segment_length = segment_starts[cursor.row + 1] - begin;
  RowAccumulator accumulator = {};
  if (segment_length > 0 && cursor.row != sizes.padding_index.value) {
    int first_block_length = min(segment_length, sizes.block_size.value - begin % sizes.block_size);
    accumulator.add<true>(cursor, cotangent, order, begin, begin + first_block_length);
    accumulator.add<false>(cursor, carries, order, begin / sizes.block_size + 1,
                           (begin + segment_length - 1) / sizes.block_size + 1);
  }
  accumulator.write(cursor, gradient, SCALES_BY_FREQUENCY ? 1.0f / float(max(segment_length, 1)) : 1.0f);
}
