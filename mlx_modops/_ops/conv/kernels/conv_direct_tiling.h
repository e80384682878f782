// The work partition of the direct convolution kernels.
//
//   pack           PACK_GROUPS adjacent channel groups, which one thread computes.
//   register tile  A thread's TILE_WIDTH target pixels along X. They are PIXEL_SPACING apart, so
//                  that each has the sources of the previous one, shifted by TAP_SHIFT taps.
//   segment        SEGMENT_TAPS taps along X. A thread loads their sources into registers once,
//                  and reuses them for all pixels of its tile.
//   channel block  BLOCK_PACKS packs, which one threadgroup computes. Its tiles are adjacent
//                  along Y, for cache reuse.
#include "conv_gather.h"

CONSTANT int PACKS = GROUPS / PACK_GROUPS;
CONSTANT int CHANNEL_BLOCKS = (PACKS - 1) / BLOCK_PACKS + 1;
CONSTANT int ROW_SEGMENTS = (TapRangeX::MAX_COUNT - 1) / SEGMENT_TAPS + 1;
CONSTANT int SOURCE_WIDTH = PACK_GROUPS * SOURCE_GROUP_CHANNELS;
CONSTANT int TARGET_WIDTH = PACK_GROUPS * TARGET_GROUP_CHANNELS;

// A pack has PACK_WEIGHTS weights per tap, ordered (output channel, input channel).
INLINE int get_output_channel(int weight) { return weight / GROUP_IN; }

INLINE int get_input_channel(int weight) {
  return weight / (GROUP_OUT * GROUP_IN) * GROUP_IN + weight % GROUP_IN;
}

INLINE int get_weight_index(int pack, int tap, int weight) {
  return ((pack * PACK_GROUPS * GROUP_OUT + weight / GROUP_IN) * TAPS + tap) * GROUP_IN + weight % GROUP_IN;
}

// N adjacent channels, loaded and stored with the largest vector width that divides N.
template <int N>
struct ChannelVector {
  static CONSTANT int VECTOR_WIDTH = (N & -N) < 16 / int(sizeof(T)) ? (N & -N) : 16 / int(sizeof(T));

  float at[N];

  // Returns zeros unless `is_valid`.
  static INLINE ChannelVector load_or_zero(bool is_valid, GLOBAL const T* address) {
    ChannelVector channels;
#pragma unroll
    for (int first = 0; first < N; first += VECTOR_WIDTH) {
      Pack<T, VECTOR_WIDTH> pack = load_masked<VECTOR_WIDTH>(is_valid, address, first, 0.0f).unpack();
#pragma unroll
      for (int i = 0; i < VECTOR_WIDTH; ++i) channels.at[first + i] = float(pack.at[i]);
    }
    return channels;
  }

  INLINE void store_to(GLOBAL T* address) {
#pragma unroll
    for (int first = 0; first < N; first += VECTOR_WIDTH) {
      Pack<T, VECTOR_WIDTH> pack;
#pragma unroll
      for (int i = 0; i < VECTOR_WIDTH; ++i) pack.at[i] = T(at[first + i]);
      store(address + first, pack);
    }
  }
};

struct PixelTile {
  Coordinate start;
  TapRangeZ taps_z;
  TapRangeY taps_y;
  TapRangeX taps_x;

  static INLINE PixelTile from_index(Sizes sizes, int tile_index) {
    // Pixels under 32 bytes share cache lines along X, so X varies fastest for those.
    constexpr bool Y_FASTEST = SOURCE_CHANNELS * sizeof(T) >= 32;
    Coordinate coordinate = Y_FASTEST ? unravel_index(tile_index, sizes.depth, sizes.tiles_per_row, sizes.height)
                                      : unravel_index(tile_index, sizes.depth, sizes.height, sizes.tiles_per_row);
    unsigned tile_x = Y_FASTEST ? coordinate.y : coordinate.x;
    int x = int(tile_x / PIXEL_SPACING * (PIXEL_SPACING * TILE_WIDTH) + tile_x % PIXEL_SPACING);
    int y = Y_FASTEST ? coordinate.x : coordinate.y;
    return {{coordinate.batch, coordinate.z, y, x},
            TapRangeZ::create(coordinate.z), TapRangeY::create(y), TapRangeX::create(x)};
  }

  INLINE bool contains(Sizes sizes, int pixel) {
    return pixel * PIXEL_SPACING < sizes.width.value - start.x;
  }

  // As in SourceFragment, each pixel's offset from the base is a compile-time constant.
  INLINE long get_offset(Sizes sizes, int pixel, int pack) {
    unsigned first = get_target_pixel(sizes, start) * TARGET_CHANNELS + pack * TARGET_WIDTH;
    return first + long(pixel * PIXEL_SPACING) * TARGET_CHANNELS;
  }

  INLINE SourceRow get_source_row(Sizes sizes, int z, int y) {
    return SourceRow::create(sizes, start.batch, taps_z.get_source(z), taps_y.get_source(y));
  }
};

// The source pixels of one register tile and one segment. Pixels that no tap reads are omitted.
struct SourceFragment {
  static CONSTANT int PITCH = TAP_SHIFT < SEGMENT_TAPS ? TAP_SHIFT : SEGMENT_TAPS;
  static CONSTANT int COUNT = (TILE_WIDTH - 1) * PITCH + SEGMENT_TAPS;

  ChannelVector<SOURCE_WIDTH> values[COUNT];

  INLINE void load(Sizes sizes, GLOBAL const T* array, int pack, SourceRow source_row, unsigned first_x) {
    // Constant offsets from one base need no address arithmetic. The base may lie in the padding.
    GLOBAL const T* first = array + (source_row.first_pixel * SOURCE_CHANNELS + pack * SOURCE_WIDTH) +
                            long(int(first_x)) * SOURCE_CHANNELS;
    unsigned width = source_row.is_valid ? sizes.source_width.value : 0;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      unsigned offset = (unsigned(i / PITCH) * TAP_SHIFT + i % PITCH) * TapRangeX::SOURCE_STEP;
      values[i] = ChannelVector<SOURCE_WIDTH>::load_or_zero(first_x + offset < width,
                                                            first + long(offset) * SOURCE_CHANNELS);
    }
  }

  INLINE float get_value(int pixel, int tap_step, int channel) {
    return values[pixel * PITCH + tap_step].at[channel];
  }
};
