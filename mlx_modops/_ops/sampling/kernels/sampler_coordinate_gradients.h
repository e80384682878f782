// The gradients of each item's coordinates and weights. THREADS_PER_ITEM lanes stride over its packs, and
// reduce their partial sums in a deterministic order. Excess lanes repeat the last item.

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const T* cotangent,
                GLOBAL const CoordinateValue* coordinates, GLOBAL const Weight* weights, GLOBAL const int* table,
                GLOBAL CoordinateValue* coordinate_gradient, GLOBAL Weight* weight_gradient) {
  int unclamped_item = context.group_id * (THREADS / THREADS_PER_ITEM) + context.local_id / THREADS_PER_ITEM;
  int lane = context.local_id % THREADS_PER_ITEM;
  int item = min(unclamped_item, sizes.item_count.value - 1);
  SampleTaps taps = SampleTaps::create(sizes, item, coordinates, weights, table);
  GradientWriter writer = {coordinate_gradient, weight_gradient, lane == 0 && unclamped_item == item};
#pragma unroll 1
  for (int block = 0; block < BLOCK_COUNT; ++block) {
    taps.select_block(block);
#pragma unroll TAP_UNROLL
    for (int tap_index = 0; tap_index < taps.get_tap_count(); ++tap_index) {
      SampleTap tap = taps.get_tap(tap_index);
      TapGradient tap_gradient = {0.0f, 0.0f, 0.0f};
#pragma unroll 4
      for (int first_pack = 0; first_pack < PACKS; first_pack += THREADS_PER_ITEM) {
        if (PACKS % THREADS_PER_ITEM != 0 && first_pack + lane >= PACKS) continue;
        Pack<T, WIDTH> values = load<WIDTH>(cotangent, (item * PACKS + first_pack + lane) * WIDTH);
        Corners<T, WIDTH> corners = load_corners<WIDTH>(input + (first_pack + lane) * WIDTH, tap.width, PITCH,
                                                        tap.footprint);
#pragma unroll
        for (int c = 0; c < WIDTH; ++c) {
          tap_gradient.value += float(values.at[c]) * sample_tap(corners, tap.footprint, 1.0f, c);
          if (!IS_BILINEAR) continue;
          tap_gradient.dy += float(values.at[c]) * corners.get_gradient_y(tap.footprint, c);
          tap_gradient.dx += float(values.at[c]) * corners.get_gradient_x(tap.footprint, c);
        }
      }
      taps.accumulate_gradient(tap_index, tap_gradient, writer);
    }
  }
  taps.store_gradients(writer);
}
