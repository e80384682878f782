// The weighted sum of each item's sample taps. THREADS_PER_ITEM threads stride over the item's packs.

CONSTANT int PACKS_PER_THREAD = (PACKS + THREADS_PER_ITEM - 1) / THREADS_PER_ITEM;

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const CoordinateValue* coordinates,
                GLOBAL const Weight* weights, GLOBAL const int* table, GLOBAL T* output) {
  int item = int(unsigned(context.global_id) / THREADS_PER_ITEM),
      lane = int(unsigned(context.global_id) % THREADS_PER_ITEM);
  SampleTaps taps = SampleTaps::create(sizes, item, coordinates, weights, table);
  Pack<float, WIDTH> sums[PACKS_PER_THREAD] = {};
#pragma unroll 1
  for (int block = 0; block < BLOCK_COUNT; ++block) {
    taps.select_block(block);
#pragma unroll TAP_UNROLL
    for (int tap_index = 0; tap_index < taps.get_tap_count(); ++tap_index) {
      SampleTap tap = taps.get_tap(tap_index);
#pragma unroll
      for (int i = 0; i < PACKS_PER_THREAD; ++i) {
        GLOBAL const T* images = input + min(lane + i * THREADS_PER_ITEM, PACKS - 1) * WIDTH;
        Corners<T, WIDTH> corners = load_corners<WIDTH>(images, tap.width, PITCH, tap.footprint);
#pragma unroll
        for (int c = 0; c < WIDTH; ++c) sums[i].at[c] += sample_tap(corners, tap.footprint, tap.scale, c);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < PACKS_PER_THREAD; ++i) {
    int pack = lane + i * THREADS_PER_ITEM;
    if (pack < PACKS) store(output + (item * PACKS + pack) * WIDTH, convert_pack<T>(sums[i]));
  }
}
