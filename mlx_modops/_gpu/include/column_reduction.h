// A split reduction over the rows of a strided (batch, rows, columns) array, into (batch, splits, columns).
// A thread group is `thread_rows` by `chunk` threads, one column of threads for each pack of the result.

// The WIDTH columns and the rows that one thread reduces: from `row` to `end`, in steps of `thread_rows`.
struct ColumnSlice {
  int item;  // index of the output pack
  int sample, first_column, thread_column, thread_row;
  unsigned row, end;
  bool is_active;

  // Coalesces loads: with `by_rows`, where rows have the smaller stride, adjacent threads read adjacent rows.
  static INLINE ColumnSlice create(ThreadContext context, Sizes sizes, bool by_rows) {
    int thread_row = by_rows ? context.local_id % sizes.thread_rows : context.local_id / sizes.chunk;
    int thread_column = by_rows ? context.local_id / sizes.thread_rows : context.local_id % sizes.chunk;
    int first_item = context.group_id * sizes.chunk.value;
    bool is_active = thread_row < sizes.thread_rows.value &&
                     thread_column < min(sizes.chunk.value, sizes.items.value - first_item);
    int item = first_item + (is_active ? thread_column : 0), output_row = item / sizes.packs;
    int start = output_row % sizes.splits * sizes.rows_per_split.value;
    return {item, output_row / sizes.splits, item % sizes.packs * WIDTH, thread_column, thread_row,
            unsigned(start) + thread_row,
            unsigned(start + min(sizes.rows_per_split.value, sizes.rows.value - start)), is_active};
  }
};

template <bool IS_DENSE, class Accumulator>
INLINE Accumulator accumulate_rows(Sizes sizes, StridedArray<T> input, ColumnSlice slice, Accumulator accumulator) {
  constexpr int UNROLL = IS_DENSE || WIDTH < 8 ? 8 : 4;  // loads in flight per thread
  float identity = accumulator.get_identity();
  unsigned columns = sizes.packs.value * WIDTH, step = sizes.thread_rows.value;
  unsigned offset = slice.sample * sizes.rows.value * columns + slice.first_column;
  for (unsigned row = slice.row; row < slice.end; row += UNROLL * step) {
    PendingLoad<T, WIDTH> rows[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      unsigned next = row + i * step;
      // A branch would serialize the strided loads, so an out-of-range row loads the iteration's first.
      rows[i] = IS_DENSE ? load_masked<WIDTH>(next < slice.end, input.array, offset + next * columns, identity)
                         : input.load_channels<WIDTH>(slice.sample, next < slice.end ? next : row, slice.first_column);
    }
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      unsigned next = row + i * step;
      Pack<float, WIDTH> values = convert_pack<float>(rows[i].unpack());
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        accumulator.add(c, IS_DENSE || next < slice.end ? values.at[c] : identity, int(next));
      }
    }
  }
  return accumulator;
}

// Calls `add(column, value, row)` for the slice's values in row order, padded with `get_identity()`.
template <class Accumulator>
INLINE Accumulator reduce_slice(Sizes sizes, StridedArray<T> input, ColumnSlice slice, Accumulator accumulator) {
  int columns = sizes.packs.value * WIDTH, sample_size = sizes.rows.value * columns;
  if (!slice.is_active) return accumulator;
  bool is_dense = input.is_dense(columns, sample_size, sizes.count.value);
  if (is_dense) return accumulate_rows<true>(sizes, input, slice, accumulator);
  return accumulate_rows<false>(sizes, input, slice, accumulator);
}
