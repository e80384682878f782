// One thread group's tile of (samples, rows, channels), for batch, instance and group norm: `tile_width` packs that
// hold whole channel groups, by one of the interleaved partitions of a sample's rows.
// The threads form a grid of `thread_rows` by `tile_width`.
#include "load.h"

CONSTANT int SCRATCH_FLOATS = THREADS * WIDTH;

using Floats = Pack<float, WIDTH>;

// UNROLL rows of a thread's channels, prefetched from global memory.
struct Rows {
  PendingLoad<T, WIDTH> at[UNROLL];
};

struct Tile {
  ThreadContext context;
  Sizes sizes;
  int sample, partition, thread_row, thread_column;
  int channel;     // the thread's first channel
  bool is_active;  // false for a padding thread, which must still reach every barrier

  static INLINE Tile create(ThreadContext context, Sizes sizes) {
    int row_tile = context.group_id / sizes.column_tiles;
    int thread_row = context.local_id / sizes.tile_width, thread_column = context.local_id % sizes.tile_width;
    int channel = (context.group_id % sizes.column_tiles * sizes.tile_width.value + thread_column) * WIDTH;
    bool is_active = thread_row < sizes.thread_rows.value && channel < sizes.channels.value;
    return {context, sizes, row_tile / sizes.partitions, row_tile % sizes.partitions, thread_row, thread_column,
            is_active ? channel : 0, is_active};
  }

  // Whether this thread writes the tile's reduced values for its channels.
  INLINE bool is_writer() { return is_active && thread_row == 0; }

  // A thread loads UNROLL rows per iteration. With IS_INFERENCE, a thread group's rows of one iteration are contiguous,
  // for channels-first loads, and `rows_per_iteration` <= UNROLL balances the partitions.
  INLINE unsigned get_row(int iteration, int i) {
    unsigned row_block =
        IS_INFERENCE ? (unsigned(iteration) * sizes.partitions.value + partition) * sizes.rows_per_iteration.value + i
                     : unsigned(iteration * UNROLL + i) * sizes.partitions.value + partition;
    return row_block * sizes.thread_rows.value + thread_row;
  }

  INLINE bool has_row(int iteration, int i) {
    return is_active && get_row(iteration, i) < unsigned(sizes.rows.value) &&
           (!IS_INFERENCE || i < sizes.rows_per_iteration.value);
  }

  INLINE unsigned get_index(unsigned row) {
    return (sample * sizes.rows.value + row) * sizes.channels.value + channel;
  }

  INLINE Rows fetch(GLOBAL const T* array, int iteration) {
    Rows rows;
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      rows.at[i] = load_masked<WIDTH>(has_row(iteration, i), array, get_index(get_row(iteration, i)), 0.0f);
    }
    return rows;
  }

  // Requires a single sample, whose rows are the pixels of the whole batch.
  INLINE Rows fetch(StridedArray<T> source, int iteration) {
    int channels = sizes.channels.value;
    if (source.is_dense(channels, sizes.pixels.value * channels, sizes.rows.value * channels)) {
      return fetch(source.array, iteration);
    }
    Rows rows;
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      // An out-of-range row loads row 0, because a branch would serialize the loads.
      int source_row = has_row(iteration, i) ? int(get_row(iteration, i)) : 0;
      rows.at[i] = source.load_channels<WIDTH>(source_row / sizes.pixels, source_row % sizes.pixels, channel);
    }
    return rows;
  }

  // The offset of the thread's channels in row `buffer_row` of a (*, channels) array.
  INLINE int get_offset(int buffer_row) { return buffer_row * sizes.channels.value + channel; }

  template <class E>
  INLINE Floats read(GLOBAL const E* array, int buffer_row) {
    return convert_pack<float>(load<WIDTH>(array, get_offset(buffer_row)));
  }

  // Tree all-reduce over the thread rows and, if `across_channels`, over each channel group.
  INLINE Floats reduce_sum(Floats sums, bool across_channels) {
    SHARED float* slot = context.scratch + context.local_id * WIDTH;
    int pitch = sizes.tile_width.value * WIDTH;
    group_barrier();
    store(slot, sums);
    for (int remaining = sizes.thread_rows.value; remaining > 1; remaining = (remaining + 1) / 2) {
      group_barrier();
      if (thread_row >= remaining / 2) continue;
      Floats other = load_shared<WIDTH>(slot + (remaining + 1) / 2 * pitch);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) sums.at[c] += other.at[c];
      store(slot, sums);
    }
    group_barrier();
    if (!IS_GROUPED || !across_channels) return load_shared<WIDTH>(context.scratch + thread_column * WIDTH);

    for (int remaining = sizes.channels_per_group.value; remaining > 1; remaining = (remaining + 1) / 2) {
      for (int c = context.local_id; c < pitch; c += THREADS) {
        if (c % sizes.channels_per_group < remaining / 2) {
          context.scratch[c] += context.scratch[c + (remaining + 1) / 2];
        }
      }
      group_barrier();
    }
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) sums.at[c] = context.scratch[get_group_start(thread_column * WIDTH + c)];
    return sums;
  }

  INLINE int get_group_start(int c) { return IS_GROUPED ? c - c % sizes.channels_per_group : c; }

  // The number of elements that each mean is computed over.
  INLINE float count_elements() { return float(sizes.rows.value) * float(sizes.channels_per_group.value); }
};
