// The sample taps of multi-scale deformable attention. An item is one head of a query. Each row of the table
// holds a level's height, width and pixel offset, and one word of padding.
#include "grid_coordinates.h"

CONSTANT int TAP_UNROLL = POINTS < 4 ? POINTS : 4;
CONSTANT int BLOCK_COUNT = 1;

struct SampleTaps {
  int first_point;  // the flat index of the item's first sampling point
  unsigned image_offset;
  GLOBAL const CoordinateValue* locations;
  GLOBAL const Weight* weights;
  GLOBAL const int* levels;

  static INLINE SampleTaps create(Sizes sizes, int item, GLOBAL const CoordinateValue* locations,
                                  GLOBAL const Weight* weights, GLOBAL const int* levels) {
    int sample = int(unsigned(item) / HEADS) / sizes.query_count, head = int(unsigned(item) % HEADS);
    unsigned image_offset = sample * sizes.pixel_count.value * PITCH + head * (PITCH / HEADS);
    return {item * LEVELS * POINTS, image_offset, locations, weights, levels};
  }

  INLINE void select_block(int) {}
  INLINE int get_tap_count() { return LEVELS * POINTS; }
  INLINE Pack<int, 4> load_level(int tap_index) { return load<4>(levels, int(unsigned(tap_index) / POINTS) * 4); }

  INLINE SampleTap get_tap(int tap_index) {
    Pack<int, 4> level = load_level(tap_index);
    Pack<CoordinateValue, 2> location = load<2>(locations, 2 * (first_point + tap_index));
    float x = PixelPosition::create(2.0f * float(location.at[0]) - 1.0f, level.at[1]).value;
    float y = PixelPosition::create(2.0f * float(location.at[1]) - 1.0f, level.at[0]).value;
    return {get_footprint(y, x, int(image_offset + level.at[2] * PITCH), level.at[0], level.at[1], PITCH), level.at[1],
            float(weights[first_point + tap_index])};
  }

  INLINE void accumulate_gradient(int tap_index, TapGradient tap_gradient, GradientWriter writer) {
    Pack<int, 4> level = load_level(tap_index);
    float weight = float(weights[first_point + tap_index]);
    GLOBAL CoordinateValue* destination = writer.coordinate_gradient + 2 * (first_point + tap_index);
    writer.reduce_and_store(destination, weight * float(level.at[1]) * tap_gradient.dx);
    writer.reduce_and_store(destination + 1, weight * float(level.at[0]) * tap_gradient.dy);
    writer.reduce_and_store(writer.weight_gradient + first_point + tap_index, tap_gradient.value);
  }

  INLINE void store_gradients(GradientWriter) {}
};
