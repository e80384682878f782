// The gradient of max pooling, as a gather: each input sums the cotangents of the windows whose argmax it is.
CONSTANT int WINDOW_UNROLL_LIMIT = 5;

#include "input_tiles.h"

struct ArgmaxGradient {
  Sizes sizes;
  GLOBAL const T* cotangent;
  GLOBAL const ArgmaxIndex* argmax;

  INLINE void add(LOCAL InputTile& input_tile, Coordinate window, bool is_valid, unsigned offset) {
    Pack<ArgmaxIndex, WIDTH> argmax_pack = load_masked<WIDTH>(is_valid, argmax, offset, 0.0f).unpack();
    Pack<T, WIDTH> values = load_masked<WIDTH>(is_valid, cotangent, offset, 0.0f).unpack();
#pragma unroll
    for (int i = 0; i < INPUT_TILE_SIZE; ++i) {
      int tap = input_tile.get_tap(window, i);
      if (tap < 0) continue;
      int expected_argmax = SAVES_FLAT_INDEX ? input_tile.get_index(i, sizes) : tap;
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        if (int(argmax_pack.at[c]) == expected_argmax) input_tile.sums[i].at[c] += float(values.at[c]);
      }
    }
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* cotangent, GLOBAL const ArgmaxIndex* argmax,
                GLOBAL T* gradient) {
  accumulate_windows(context, sizes, ArgmaxGradient{sizes, cotangent, argmax}, gradient);
}
