// A thread subgroup: the SUBGROUP_SIZE threads that process one row of a matrix. That size is a power of two
// up to SIMD_WIDTH, or a multiple of it. A group's subgroups take adjacent rows, in a grid-stride loop.

CONSTANT int SUBGROUP_COUNT = THREADS / SUBGROUP_SIZE;
CONSTANT int MAX_REDUCED_VALUES = 4;
CONSTANT int REDUCTION_BUFFER_FLOATS = THREADS / SIMD_WIDTH * MAX_REDUCED_VALUES;
CONSTANT int ALL_REDUCE_FLOATS = 2 * REDUCTION_BUFFER_FLOATS;

INLINE int get_subgroup_index(ThreadContext context) { return int(unsigned(context.local_id) / SUBGROUP_SIZE); }
INLINE int get_subgroup_lane(ThreadContext context) { return int(unsigned(context.local_id) % SUBGROUP_SIZE); }

struct SumOp {
  static INLINE float apply(float a, float b) { return a + b; }
};

struct MaxOp {
  static INLINE float apply(float a, float b) { return fmax(a, b); }
};

// An all-reduce over SIZE adjacent threads: butterfly shuffles, then shared memory across SIMD groups. Every
// thread of the group must call it. Calls alternate `buffer` between 0 and 1, which saves a second barrier.
template <class ReduceOp, int SIZE, int N>
INLINE Pack<float, N> all_reduce(ThreadContext context, int buffer, Pack<float, N> values) {
  int lane = int(unsigned(context.local_id) % SIMD_WIDTH), simd_group = int(unsigned(context.local_id) / SIMD_WIDTH);
#pragma unroll
  for (int mask = 1; mask < SIZE && mask < SIMD_WIDTH; mask *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = ReduceOp::apply(values.at[i], shuffle_lane(values.at[i], lane ^ mask));
  }
  if (SIZE <= SIMD_WIDTH) return values;

  constexpr int SIMD_GROUPS = (SIZE + SIMD_WIDTH - 1) / SIMD_WIDTH;
  SHARED float* partials = context.scratch + buffer * REDUCTION_BUFFER_FLOATS;
  if (lane == 0) store(partials + simd_group * N, values);
  group_barrier();
  partials += simd_group / SIMD_GROUPS * SIMD_GROUPS * N;
  values = load_shared<N>(partials);
#pragma unroll
  for (int other = 1; other < SIMD_GROUPS; ++other) {
    Pack<float, N> partial = load_shared<N>(partials + other * N);
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = ReduceOp::apply(values.at[i], partial.at[i]);
  }
  return values;
}
