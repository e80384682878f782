// Deterministic column sums of (batch, rows, columns), accumulated in float32, as (batch, splits, columns).
#include "column_reduction.h"

CONSTANT int SCRATCH_FLOATS = THREADS * WIDTH;

struct SumAccumulator {
  Pack<float, WIDTH> sums;

  INLINE float get_identity() { return 0.0f; }
  INLINE void add(int column, float value, int) { sums.at[column] += value; }
};

INLINE void run(ThreadContext context, Sizes sizes, StridedArray<T> input, GLOBAL Output* sums) {
  ColumnSlice slice = ColumnSlice::create(context, sizes, input.is_channels_first());
  SumAccumulator accumulator = reduce_slice(sizes, input, slice, SumAccumulator{});
  int pitch = sizes.chunk.value * WIDTH, offset = context.group_id * pitch;
  if (slice.is_active) {
    store(context.scratch + slice.thread_row * pitch + slice.thread_column * WIDTH, accumulator.sums);
  }
  group_barrier();

  for (int column = context.local_id; column < min(pitch, sizes.items.value * WIDTH - offset); column += THREADS) {
    float total = 0.0f;
    for (int i = 0; i < sizes.thread_rows.value; ++i) total += context.scratch[i * pitch + column];
    sums[offset + column] = Output(total / float(sizes.divisor.value));
  }
}
