// The gradient of max unpooling: gathers the value at each index, or NaN if the index is out of range.
#include "load.h"

CONSTANT int SCRATCH_FLOATS = 1;

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const int* indices,
                GLOBAL T* output) {
  unsigned channels = sizes.packs.value * WIDTH, volume = sizes.volume.value;
  unsigned origin =
      context.global_id / sizes.packs / sizes.window_count * volume * channels +
          context.global_id % sizes.packs * WIDTH;
  Pack<int, WIDTH> target_indices = load<WIDTH>(indices, context.global_id * WIDTH);
  Pack<T, WIDTH> values;
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
    unsigned target_index = target_indices.at[c];
    values.at[c] = target_index < volume ? input[origin + target_index * channels + c] : T(quiet_nan());
  }
  store(output + context.global_id * WIDTH, values);
}
