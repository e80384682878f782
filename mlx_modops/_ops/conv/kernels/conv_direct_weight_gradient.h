// Direct split-K weight gradient (wgrad) for small channel groups. A thread accumulates one pack
// and one window partition, of PARTITION_SEGMENTS segments, over many register tiles. A threadgroup
// holds BLOCK_PARTITIONS partitions, which read the same pixels. Each split writes one row of
// `partial_sums`, which a second kernel reduces.
#include "conv_direct_tiling.h"

CONSTANT int WINDOW_SEGMENTS = SIZE_Z * SIZE_Y * ROW_SEGMENTS;
CONSTANT int PARTITION_BLOCKS = (WINDOW_SEGMENTS - 1) / (PARTITION_SEGMENTS * BLOCK_PARTITIONS) + 1;
CONSTANT int THREADS_PER_TILE = BLOCK_PACKS * BLOCK_PARTITIONS;  // each has its own WeightSlice
CONSTANT int CONCURRENT_TILES = THREADS / THREADS_PER_TILE;
CONSTANT int ACCUMULATORS = PARTITION_SEGMENTS * SEGMENT_TAPS * PACK_WEIGHTS;
CONSTANT int REDUCTION_BATCH = 12;  // accumulators per thread that are reduced at once
CONSTANT int SCRATCH_FLOATS = REDUCTION_BATCH * THREADS;

// The weights whose gradient a thread accumulates.
struct WeightSlice {
  int pack, first_segment;

  static INLINE WeightSlice create(unsigned group_id, unsigned tile_lane) {
    unsigned partition = group_id % PARTITION_BLOCKS * BLOCK_PARTITIONS + tile_lane / BLOCK_PACKS;
    return {int(group_id / PARTITION_BLOCKS % CHANNEL_BLOCKS * BLOCK_PACKS + tile_lane % BLOCK_PACKS),
            int(partition * PARTITION_SEGMENTS)};
  }
};

struct Accumulators {
  float at[ACCUMULATORS];

  INLINE void accumulate_tile(Sizes sizes, PixelTile tile, WeightSlice slice, GLOBAL const T* input,
                              GLOBAL const T* cotangent) {
    ChannelVector<TARGET_WIDTH> cotangents[TILE_WIDTH];
#pragma unroll
    for (int pixel = 0; pixel < TILE_WIDTH; ++pixel) {
      GLOBAL const T* address = cotangent + tile.get_offset(sizes, pixel, slice.pack);
      cotangents[pixel] = ChannelVector<TARGET_WIDTH>::load_or_zero(tile.contains(sizes, pixel), address);
    }
#pragma unroll
    for (int i = 0; i < PARTITION_SEGMENTS; ++i) {
      unsigned segment = slice.first_segment + i, row = segment / ROW_SEGMENTS;
      SourceFragment sources;
      sources.load(sizes, input, slice.pack, tile.get_source_row(sizes, row / SIZE_Y, row % SIZE_Y),
                   tile.taps_x.get_source(segment % ROW_SEGMENTS * SEGMENT_TAPS));
#pragma unroll
      for (int pixel = 0; pixel < TILE_WIDTH; ++pixel) {
        // Pixels out of bounds are skipped: a zero cotangent times an infinite input is NaN.
        if (pixel > 0 && !tile.contains(sizes, pixel)) continue;
#pragma unroll
        for (int index = 0; index < SEGMENT_TAPS * PACK_WEIGHTS; ++index) {
          int tap_step = index / PACK_WEIGHTS, weight = index % PACK_WEIGHTS;
          at[i * SEGMENT_TAPS * PACK_WEIGHTS + index] +=
              sources.get_value(pixel, tap_step, get_input_channel(weight)) *
              cotangents[pixel].at[get_output_channel(weight)];
        }
      }
    }
  }
};

// Reduces the REDUCTION_BATCH accumulators in threadgroup memory across the concurrent tiles.
INLINE void reduce_and_store(ThreadContext context, int first_accumulator, GLOBAL float* gradient) {
#pragma unroll 1
  for (unsigned i = context.local_id; i < REDUCTION_BATCH * THREADS_PER_TILE; i += THREADS) {
    WeightSlice slice = WeightSlice::create(context.group_id, i % THREADS_PER_TILE);
    unsigned index = first_accumulator + i / THREADS_PER_TILE;
    unsigned segment = slice.first_segment + index / (SEGMENT_TAPS * PACK_WEIGHTS);
    unsigned x = segment % ROW_SEGMENTS * SEGMENT_TAPS + index / PACK_WEIGHTS % SEGMENT_TAPS;
    if (index >= ACCUMULATORS || slice.pack >= PACKS || segment >= WINDOW_SEGMENTS || x >= SIZE_X) continue;
    float total = 0.0f;
    for (int tile_slot = 0; tile_slot < CONCURRENT_TILES; ++tile_slot) {
      total += context.scratch[i / THREADS_PER_TILE * THREADS + tile_slot * THREADS_PER_TILE +
                              i % THREADS_PER_TILE];
    }
    gradient[get_weight_index(slice.pack, segment / ROW_SEGMENTS * SIZE_X + x, index % PACK_WEIGHTS)] =
        total;
  }
}

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const T* cotangent,
                GLOBAL float* partial_sums) {
  unsigned local_id = context.local_id, split = unsigned(context.group_id) / (PARTITION_BLOCKS * CHANNEL_BLOCKS);
  WeightSlice slice = WeightSlice::create(context.group_id, local_id % THREADS_PER_TILE);
  Accumulators accumulators = {};
  if (local_id < CONCURRENT_TILES * THREADS_PER_TILE && slice.pack < PACKS) {
    unsigned tiles_per_split = sizes.iterations.value * CONCURRENT_TILES;
    unsigned end = min((split + 1) * tiles_per_split, unsigned(sizes.tile_count.value));
#pragma unroll 1
    for (unsigned tile_index = split * tiles_per_split + local_id / THREADS_PER_TILE; tile_index < end;
         tile_index += CONCURRENT_TILES) {
      accumulators.accumulate_tile(sizes, PixelTile::from_index(sizes, int(tile_index)), slice, input,
                                   cotangent);
    }
  }

#pragma unroll
  for (int first = 0; first < ACCUMULATORS; first += REDUCTION_BATCH) {
#pragma unroll
    for (int i = 0; i < REDUCTION_BATCH; ++i) {
      if (first + i < ACCUMULATORS) context.scratch[i * THREADS + local_id] = accumulators.at[first + i];
    }
    group_barrier();
    reduce_and_store(context, first, partial_sums + split * (PACKS * PACK_WEIGHTS * TAPS));
    group_barrier();
  }
}
