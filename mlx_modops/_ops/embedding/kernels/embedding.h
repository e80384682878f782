// `threads_per_row` threads process a row of `column_count` values, PACKS packs each.

CONSTANT int SCRATCH_FLOATS = 1;

template <class E>
struct RowFragment {
  PendingLoad<E, WIDTH> packs[PACKS];
};

struct RowCursor {
  int row, first_column, column_stride, column_count;

  static INLINE RowCursor create(int index, Sizes sizes) {
    return {index / sizes.threads_per_row, index % sizes.threads_per_row * WIDTH, sizes.threads_per_row.value * WIDTH,
            sizes.column_count.value};
  }

  INLINE bool is_in_row(int pack) { return first_column + pack * column_stride < column_count; }
  INLINE unsigned get_index(int row_index, int pack) {
    return unsigned(row_index) * column_count + first_column + pack * column_stride;
  }

  template <class E>
  INLINE RowFragment<E> fetch(bool predicate, GLOBAL const E* array, int source_row, float fill_value) {
    RowFragment<E> row_fragment;
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      row_fragment.packs[p] = load_masked<WIDTH>(predicate && is_in_row(p), array, get_index(source_row, p),
                                                 fill_value);
    }
    return row_fragment;
  }
};

// A thread's fragment of a float32 sum of rows.
struct RowAccumulator {
  Pack<float, WIDTH> packs[PACKS];

  // Adds rows [begin, end) of `array` or, with IS_INDIRECT, the rows order[begin, end).
  template <bool IS_INDIRECT, class E>
  INLINE void add(RowCursor cursor, GLOBAL const E* array, GLOBAL const unsigned* order, int begin, int end) {
    for (int batch_start = begin; batch_start < end; batch_start += min(UNROLL, end - batch_start)) {
      RowFragment<E> fragments[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        int position = batch_start + min(i, end - 1 - batch_start);
        fragments[i] = cursor.fetch(i < end - batch_start, array, IS_INDIRECT ? int(order[position]) : position, 0.0f);
      }
#pragma unroll
      for (int i = 0; i < UNROLL * PACKS; ++i) {
        Pack<E, WIDTH> values = fragments[i / PACKS].packs[i % PACKS].unpack();
#pragma unroll
        for (int c = 0; c < WIDTH; ++c) packs[i % PACKS].at[c] += float(values.at[c]);
      }
    }
  }

  template <class E>
  INLINE void write(RowCursor cursor, GLOBAL E* array, float factor) {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) packs[p].at[c] *= factor;
      if (cursor.is_in_row(p)) store(array + cursor.get_index(cursor.row, p), convert_pack<E>(packs[p]));
    }
  }
};
