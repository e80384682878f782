// Flags each (sample, channel) that has an out-of-window index with a positive number, or with inf if an
// index is outside the output. A thread checks WIDTH indices.
#include "load.h"
#include "window.h"

CONSTANT int SCRATCH_FLOATS = 1;

template <class A>
INLINE bool is_in_window(int window, int position) {
  return unsigned(position - A::get_input_position(window, 0)) < unsigned(A::SIZE);
}

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const int* indices, GLOBAL float* index_flags) {
  Coordinate window = unravel_index(context.global_id / sizes.packs, sizes.out_depth, sizes.out_height,
                                    sizes.out_width);
  int flag_offset = (window.batch * sizes.packs.value + context.global_id % sizes.packs) * WIDTH;
  unsigned volume = sizes.depth.value * sizes.height.value * sizes.width.value;
  Pack<int, WIDTH> target_indices = load<WIDTH>(indices, context.global_id * WIDTH);
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
    bool is_valid = unsigned(target_indices.at[c]) < volume;
    Coordinate pixel = unravel_index(is_valid ? target_indices.at[c] : 0, sizes.depth, sizes.height, sizes.width);
    if (!is_valid || !is_in_window<Z>(window.z, pixel.z) || !is_in_window<Y>(window.y, pixel.y) ||
        !is_in_window<X>(window.x, pixel.x)) {
      atomic_add(index_flags + flag_offset + c, is_valid ? 1.0f : infinity());
    }
  }
}
