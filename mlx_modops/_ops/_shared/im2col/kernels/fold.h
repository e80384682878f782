// col2im, the adjoint of unfold.h, as a gather: each input position sums its copies. A thread
// handles one channel, whose taps are adjacent within a window.
CONSTANT int WINDOW_UNROLL_LIMIT = 7;

#include "input_tiles.h"

struct ColumnReader {
  GLOBAL const T* columns;

  INLINE void add(LOCAL InputTile& tile, Coordinate window, bool is_valid, unsigned offset) {
#pragma unroll
    for (int i = 0; i < INPUT_TILE_SIZE; ++i) {
      int tap = tile.get_tap(window, i);
      if (tap < 0) continue;
      tile.sums[i].at[0] +=
          float(load_masked<1>(is_valid, columns + offset * TAPS, tap, 0.0f).unpack().at[0]);
    }
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* columns, GLOBAL T* result) {
  accumulate_windows(context, sizes, ColumnReader{columns}, result);
}
