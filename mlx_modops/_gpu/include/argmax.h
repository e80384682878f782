// A running argmax over WIDTH channels, and its tree reduction across a thread group.

struct RunningArgmax {
  Pack<float, WIDTH> value;
  Pack<int, WIDTH> index;

  // Requires ascending indices. As in PyTorch, the argmax is the first of equal maxima, or the last NaN.
  INLINE void update(int channel, float candidate, int candidate_index) {
    bool is_better = candidate > value.at[channel] || candidate != candidate;
    value.at[channel] = is_better ? candidate : value.at[channel];
    index.at[channel] = is_better ? candidate_index : index.at[channel];
  }

  // As `update`, for a candidate whose index may be lower than the current one.
  INLINE void merge(int channel, float candidate, int candidate_index) {
    float current = value.at[channel];
    bool is_better = candidate_index > index.at[channel]
                         ? candidate > current || candidate != candidate
                         : !(current > candidate || current != current);
    value.at[channel] = is_better ? candidate : current;
    index.at[channel] = is_better ? candidate_index : index.at[channel];
  }
};

// Tree reduction of `split_count` rows of `column_count` threads into row 0. Every thread of the group must
// call it, inactive ones with split >= split_count. It uses 2 * THREADS * WIDTH floats of scratch.
INLINE void reduce_argmax(ThreadContext context, int column, int column_count, int split, int split_count,
                          LOCAL RunningArgmax& argmax) {
  SHARED float* values = context.scratch;
  SHARED int* indices = reinterpret_cast<SHARED int*>(values + THREADS * WIDTH);
  for (int active_count = split_count; active_count > 1; active_count = (active_count + 1) / 2) {
    int next_count = (active_count + 1) / 2;
    int offset = (split * column_count + column) * WIDTH, partner = offset + next_count * column_count * WIDTH;
    if (split >= next_count && split < active_count) {
      store(values + offset, argmax.value);
      store(indices + offset, argmax.index);
    }
    group_barrier();
    if (split >= active_count - next_count) continue;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) argmax.merge(i, values[partner + i], indices[partner + i]);
  }
}
