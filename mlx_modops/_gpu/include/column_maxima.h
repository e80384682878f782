// Column-wise max and argmax of (batch, rows, columns), as (batch, splits, columns).
// With MERGES_SPLITS, the input holds the partial maxima of an earlier launch, and `input_indices` their rows.
#include "column_reduction.h"
#include "argmax.h"

CONSTANT int SCRATCH_FLOATS = 2 * THREADS * WIDTH;

struct ArgmaxAccumulator {
  RunningArgmax argmax;

  INLINE float get_identity() { return -infinity(); }
  INLINE void add(int column, float value, int row) { argmax.update(column, value, row); }
};

INLINE void run(ThreadContext context, Sizes sizes, StridedArray<T> input, GLOBAL const int* input_indices,
                GLOBAL T* output, GLOBAL int* indices) {
  ColumnSlice slice = ColumnSlice::create(context, sizes, input.is_channels_first());
  // If every value is -inf, the argmax is the first row. A thread with no rows starts from the last one.
  int first_row = int(min(slice.row, slice.end - 1));
  ArgmaxAccumulator accumulator = {{fill_pack<float, WIDTH>(-infinity()), fill_pack<int, WIDTH>(first_row)}};
  RunningArgmax argmax = reduce_slice(sizes, input, slice, accumulator).argmax;
  reduce_argmax(context, slice.thread_column, sizes.chunk.value, slice.is_active ? slice.thread_row : THREADS,
                sizes.thread_rows.value, argmax);
  if (!slice.is_active || slice.thread_row > 0) return;

  int columns = sizes.packs.value * WIDTH;
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
    int row = slice.sample * sizes.rows.value + argmax.index.at[c];
    if (MERGES_SPLITS) argmax.index.at[c] = input_indices[row * columns + slice.first_column + c];
  }
  store(output + slice.item * WIDTH, convert_pack<T>(argmax.value));
  store(indices + slice.item * WIDTH, argmax.index);
}
