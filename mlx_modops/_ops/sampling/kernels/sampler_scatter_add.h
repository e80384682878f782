// The image gradient, as a scatter-add with float atomics. An item's threads stride over its packs.
//
// An atomic add costs the same for any part of a 32-byte sector. So with few channels COLUMN_SPLIT is 2:
// adjacent threads handle the left and right corners, and their atomic adds coalesce.

CONSTANT int PACKS_PER_THREAD = (PACKS + THREADS_PER_ITEM - 1) / THREADS_PER_ITEM;

// A footprint whose left column is `column` of `footprint`, and whose right column is masked.
INLINE Footprint select_column(Footprint footprint, unsigned column) {
  return {footprint.origin + column * PITCH, footprint.flags >> column & 5, footprint.fraction_y,
          column ? 1.0f - footprint.fraction_x : footprint.fraction_x};
}

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* cotangent,
                GLOBAL const CoordinateValue* coordinates, GLOBAL const Weight* weights, GLOBAL const int* table,
                GLOBAL float* gradient) {
  unsigned index = context.global_id, column = index / THREADS_PER_ITEM % COLUMN_SPLIT;
  int item = int(index / (THREADS_PER_ITEM * COLUMN_SPLIT)), lane = int(index % THREADS_PER_ITEM);
  SampleTaps taps = SampleTaps::create(sizes, item, coordinates, weights, table);
  Pack<float, WIDTH> values[PACKS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < PACKS_PER_THREAD; ++i) {
    values[i] = convert_pack<float>(load<WIDTH>(cotangent,
                                                (item * PACKS + min(lane + i * THREADS_PER_ITEM, PACKS - 1)) * WIDTH));
  }
#pragma unroll 1
  for (int block = 0; block < BLOCK_COUNT; ++block) {
    taps.select_block(block);
#pragma unroll TAP_UNROLL
    for (int tap_index = 0; tap_index < taps.get_tap_count(); ++tap_index) {
      SampleTap tap = taps.get_tap(tap_index);
      if (COLUMN_SPLIT > 1) tap.footprint = select_column(tap.footprint, column);
#pragma unroll
      for (int i = 0; i < PACKS_PER_THREAD; ++i) {
        int pack = lane + i * THREADS_PER_ITEM;
        if (pack < PACKS) scatter_add(gradient + pack * WIDTH, tap.width, PITCH, tap.footprint, tap.scale, values[i]);
      }
    }
  }
}
