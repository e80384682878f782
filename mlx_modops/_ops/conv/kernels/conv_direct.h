// Direct convolution for small channel groups: fprop or, if TRANSPOSED, dgrad. A threadgroup stages
// the weights of its channel block in threadgroup memory as floats, STAGE_ROWS window rows at a
// time.
#include "conv_direct_tiling.h"

CONSTANT int CONCURRENT_TILES = THREADS / BLOCK_PACKS;  // per threadgroup and iteration
CONSTANT int STAGES = (SIZE_Z * SIZE_Y - 1) / STAGE_ROWS + 1;
CONSTANT int STAGE_TAPS = STAGE_ROWS * SIZE_X;
CONSTANT int VECTOR_WIDTH = PACK_WEIGHTS % 4 == 0 ? 4 : 1;
// Padded where that is cheap, to avoid bank conflicts between consecutive taps.
CONSTANT int TAP_PITCH = BLOCK_PACKS * PACK_WEIGHTS + (BLOCK_PACKS * PACK_WEIGHTS >= 16 ? 4 : 0);
CONSTANT int SCRATCH_FLOATS = STAGE_TAPS * TAP_PITCH;

// Adjacent lanes read adjacent vectors.
INLINE int get_staged_index(int lane, int tap, int weight) {
  return tap * TAP_PITCH + (weight / VECTOR_WIDTH * BLOCK_PACKS + lane) * VECTOR_WIDTH +
         weight % VECTOR_WIDTH;
}

INLINE void stage_weights(ThreadContext context, GLOBAL const T* weights, int block, int stage) {
  constexpr unsigned CHANNELS = PACK_GROUPS * GROUP_OUT;
#pragma unroll 4
  for (unsigned i = context.local_id; i < BLOCK_PACKS * STAGE_TAPS * PACK_WEIGHTS; i += THREADS) {
    unsigned channel = i / (STAGE_TAPS * GROUP_IN);
    int lane = channel / CHANNELS, tap = i / GROUP_IN % STAGE_TAPS;
    int weight = channel % CHANNELS * GROUP_IN + i % GROUP_IN;
    int pack = block * BLOCK_PACKS + lane, window_tap = stage * STAGE_TAPS + tap;
    if (pack >= PACKS || window_tap >= TAPS) continue;
    context.scratch[get_staged_index(lane, tap, weight)] =
        float(weights[get_weight_index(pack, window_tap, weight)]);
  }
}

struct Accumulators {
  ChannelVector<TARGET_WIDTH> pixels[TILE_WIDTH];

  INLINE void accumulate_tap(LOCAL SourceFragment& sources, int tap_step, SHARED const float* staged) {
#pragma unroll
    for (int first = 0; first < PACK_WEIGHTS; first += VECTOR_WIDTH) {
      Pack<float, VECTOR_WIDTH> weights = load_shared<VECTOR_WIDTH>(staged + get_staged_index(0, 0, first));
#pragma unroll
      for (int i = 0; i < VECTOR_WIDTH; ++i) {
        int in = get_input_channel(first + i), out = get_output_channel(first + i);
#pragma unroll
        for (int pixel = 0; pixel < TILE_WIDTH; ++pixel) {
          pixels[pixel].at[TRANSPOSED ? in : out] +=
              sources.get_value(pixel, tap_step, TRANSPOSED ? out : in) * weights.at[i];
        }
      }
    }
  }

  INLINE void accumulate_stage(Sizes sizes, PixelTile tile, GLOBAL const T* source, int pack, int stage,
                               SHARED const float* staged) {
#pragma unroll 1
    for (int z = 0; tile.taps_z.contains(z); ++z) {
#pragma unroll 1
      for (int y = 0; tile.taps_y.contains(y); ++y) {
        int row = tile.taps_z.get_tap(z) * SIZE_Y + tile.taps_y.get_tap(y) - stage * STAGE_ROWS;
        SourceRow source_row = tile.get_source_row(sizes, z, y);
        if (!source_row.is_valid || (STAGES > 1 && unsigned(row) >= unsigned(STAGE_ROWS))) continue;
#pragma unroll 1
        for (int first = 0; first < ROW_SEGMENTS * SEGMENT_TAPS; first += SEGMENT_TAPS) {
          SourceFragment sources;
          sources.load(sizes, source, pack, source_row, tile.taps_x.get_source(first));
#pragma unroll
          for (int tap_step = 0; tap_step < SEGMENT_TAPS; ++tap_step) {
            if (!tile.taps_x.contains(first + tap_step)) continue;
            accumulate_tap(sources, tap_step,
                           staged + (row * SIZE_X + tile.taps_x.get_tap(first + tap_step)) * TAP_PITCH);
          }
        }
      }
    }
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* source, GLOBAL const T* weight,
                GLOBAL const T* bias, GLOBAL T* result) {
  int lane = unsigned(context.local_id) % BLOCK_PACKS, tile_slot = unsigned(context.local_id) / BLOCK_PACKS;
  int block = unsigned(context.group_id) % CHANNEL_BLOCKS, pack = block * BLOCK_PACKS + lane;
  unsigned first_iteration = unsigned(context.group_id) / CHANNEL_BLOCKS * sizes.iterations.value;

#pragma unroll 1
  for (int iteration = 0; iteration < sizes.iterations.value; ++iteration) {
    unsigned tile_index = (first_iteration + iteration) * CONCURRENT_TILES + tile_slot;
    bool is_active =
        tile_slot < CONCURRENT_TILES && pack < PACKS && tile_index < unsigned(sizes.tile_count.value);
    PixelTile tile = PixelTile::from_index(sizes, is_active ? int(tile_index) : 0);
    Accumulators accumulators;
    accumulators.pixels[0] =
        ChannelVector<TARGET_WIDTH>::load_or_zero(HAS_BIAS && is_active, bias + pack * TARGET_WIDTH);
#pragma unroll
    for (int pixel = 1; pixel < TILE_WIDTH; ++pixel) accumulators.pixels[pixel] = accumulators.pixels[0];

#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) {
      if (STAGES > 1 || iteration == 0) {
        if (STAGES > 1) group_barrier();
        stage_weights(context, weight, block, stage);
        group_barrier();
      }
      if (is_active) {
        accumulators.accumulate_stage(sizes, tile, source, pack, stage,
                                      context.scratch + lane * VECTOR_WIDTH);
      }
    }
#pragma unroll
    for (int pixel = 0; pixel < TILE_WIDTH; ++pixel) {
      if (!is_active || !tile.contains(sizes, pixel)) continue;
      accumulators.pixels[pixel].store_to(result + tile.get_offset(sizes, pixel, pack));
    }
  }
}
