// The adjoint of a sliding-window op, as a gather. A thread owns WIDTH channels of a small input tile, and
// accumulates over the windows that overlap it. There are no atomics, so the sums are deterministic.
// The including file defines WINDOW_UNROLL_LIMIT: loops over fewer overlapping windows are unrolled.
#include "window.h"

CONSTANT int SCRATCH_FLOATS = 1;
CONSTANT int INPUT_TILE_SIZE = TILE_Z * TILE_Y * TILE_X;

template <int A, int B>
struct Gcd {
  static CONSTANT int VALUE = Gcd<B, A % B>::VALUE;
};

template <int A>
struct Gcd<A, 0> {
  static CONSTANT int VALUE = A;
};

// An input tile along the window axis A: LENGTH positions of the padded input, and the windows over them.
// Window indices are relative to `base`, so every tap is a constant if the stride divides LENGTH.
template <class A, int LENGTH>
struct TileAxis {
  static CONSTANT int LAST_TAP_OFFSET = A::DILATION * (A::SIZE - 1);
  // With few overlapping windows, constant loop bounds allow unrolling.
  static CONSTANT bool IS_UNROLLED = LAST_TAP_OFFSET / A::STRIDE < WINDOW_UNROLL_LIMIT;

  // Of the windows that span a single position, only every STEP-th has a tap at it.
  static CONSTANT int STEP = LENGTH == 1 ? A::DILATION / Gcd<A::STRIDE, A::DILATION>::VALUE : 1;

  int start;   // first position, in the unpadded input
  int base;    // last window that starts at or before `start`
  int offset;  // distance from the start of window `base` to `start`
  int window_count;

  // Tile 0 contains the first input position.
  static INLINE TileAxis create(int tile_index, Size window_count) {
    unsigned padded = unsigned(tile_index + A::PADDING / LENGTH) * LENGTH;
    return {int(padded) - A::PADDING, int(padded / A::STRIDE), int(padded % A::STRIDE), window_count.value};
  }

  // `offset`, as a compile-time constant where possible, so that loops over windows can be unrolled.
  INLINE int get_phase() { return LENGTH % A::STRIDE == 0 ? 0 : offset; }

  INLINE int get_first_window() {
    if (STEP == 1) return IS_UNROLLED ? -LAST_TAP_OFFSET / A::STRIDE : max(-LAST_TAP_OFFSET / A::STRIDE, -base);
    for (int distance = LAST_TAP_OFFSET; distance >= get_phase(); distance -= A::DILATION) {
      if ((distance - get_phase()) % A::STRIDE == 0) return (get_phase() - distance) / A::STRIDE;
    }
    return 1;
  }

  INLINE int get_last_window() {
    int window = (get_phase() + LENGTH - 1) / A::STRIDE;
    return IS_UNROLLED ? window : min(window, window_count - 1 - base);
  }

  INLINE bool has_window(int window) { return unsigned(base + window) < unsigned(window_count); }

  // The tap with which `window` reads `position` of the tile, or -1.
  INLINE int get_tap(int window, int position) {
    unsigned distance = unsigned(get_phase() + position - window * A::STRIDE);
    return distance <= unsigned(LAST_TAP_OFFSET) && distance % A::DILATION == 0 ? int(distance / A::DILATION) : -1;
  }
};

struct InputTile {
  TileAxis<Z, TILE_Z> z_axis;
  TileAxis<Y, TILE_Y> y_axis;
  TileAxis<X, TILE_X> x_axis;
  Pack<float, WIDTH> sums[INPUT_TILE_SIZE];

  static INLINE Coordinate get_coordinate(int i) { return {0, i / (TILE_Y * TILE_X), i / TILE_X % TILE_Y, i % TILE_X}; }

  // The flat spatial index of the tile's element i, or -1 if it is padding.
  INLINE int get_index(int i, Sizes sizes) {
    Coordinate coord = get_coordinate(i);
    unsigned z = z_axis.start + coord.z, y = y_axis.start + coord.y, x = x_axis.start + coord.x;
    unsigned height = sizes.height.value, width = sizes.width.value;
    bool is_inside = z < unsigned(sizes.depth.value) && y < height && x < width;
    return is_inside ? int((z * height + y) * width + x) : -1;
  }

  // The flat index of the tap with which `window` reads the tile's element i, or -1.
  INLINE int get_tap(Coordinate window, int i) {
    int z = z_axis.get_tap(window.z, get_coordinate(i).z), y = y_axis.get_tap(window.y, get_coordinate(i).y);
    int x = x_axis.get_tap(window.x, get_coordinate(i).x);
    return z < 0 || y < 0 || x < 0 ? -1 : get_tap_index(z, y, x);
  }
};

// `accumulator.add(tile, window, is_valid, offset)` adds one window's contribution to `tile.sums`. `offset`
// is the index of the window's first channel in an array with one pixel per window.
template <class Accumulator>
INLINE void accumulate_windows(ThreadContext context, Sizes sizes, Accumulator accumulator, GLOBAL T* result) {
  Coordinate tile_coord = unravel_index(context.global_id / sizes.packs, sizes.tiles_z, sizes.tiles_y, sizes.tiles_x);
  unsigned channels = sizes.packs.value * WIDTH;
  unsigned channel = context.global_id % sizes.packs * WIDTH;
  InputTile tile = {TileAxis<Z, TILE_Z>::create(tile_coord.z, sizes.out_depth),
                    TileAxis<Y, TILE_Y>::create(tile_coord.y, sizes.out_height),
                    TileAxis<X, TILE_X>::create(tile_coord.x, sizes.out_width),
                    {}};

  for (int z = tile.z_axis.get_first_window(); z <= tile.z_axis.get_last_window(); z += TileAxis<Z, TILE_Z>::STEP) {
    unsigned plane = unsigned(tile_coord.batch * sizes.out_depth.value) + tile.z_axis.base + z;
#pragma unroll
    for (int y = tile.y_axis.get_first_window(); y <= tile.y_axis.get_last_window(); y += TileAxis<Y, TILE_Y>::STEP) {
      unsigned row = plane * sizes.out_height.value + tile.y_axis.base + y;
#pragma unroll
      for (int x = tile.x_axis.get_first_window(); x <= tile.x_axis.get_last_window(); x += TileAxis<X, TILE_X>::STEP) {
        unsigned offset = (row * sizes.out_width.value + tile.x_axis.base + x) * channels + channel;
        bool is_valid = tile.z_axis.has_window(z) && tile.y_axis.has_window(y) && tile.x_axis.has_window(x);
        accumulator.add(tile, {0, z, y, x}, is_valid, offset);
      }
    }
  }

  int origin = tile_coord.batch * sizes.depth.value * sizes.height.value * sizes.width.value;
#pragma unroll
  for (int i = 0; i < INPUT_TILE_SIZE; ++i) {
    int index = tile.get_index(i, sizes);
    if (index < 0) continue;
    store(result + ((origin + index) * channels + channel), convert_pack<T>(tile.sums[i]));
  }
}
