// The sample taps of `grid_sample`. An item is a grid point.
#include "grid_coordinates.h"

CONSTANT int BILINEAR = 0, NEAREST = 1, BICUBIC = 2;
CONSTANT int TAP_UNROLL = MODE == BICUBIC ? 16 : MODE == BILINEAR ? RANK - 1 : 1;
// A block is one plane of bicubic taps. Unrolling all 64 taps of a volume would spill registers.
CONSTANT int BLOCK_COUNT = MODE == BICUBIC && RANK == 3 ? 4 : 1;

// Tap `index`, from 0 to 3, of the cubic convolution kernel (Keys, a = -0.75) along one axis.
struct CubicTap {
  unsigned pixel;
  float weight, derivative;

  static INLINE CubicTap create(float position, int index, int length) {
    float floored = floor(position), fraction = position - floored;
    float distance = index < 2 ? fraction + float(1 - index) : float(index - 1) - fraction;
    bool is_inner = index == 1 || index == 2;
    float weight = is_inner ? (1.25f * distance - 2.25f) * distance * distance + 1.0f
                            : -0.75f * (distance - 1.0f) * (distance - 2.0f) * (distance - 2.0f);
    float derivative = is_inner ? (3.75f * distance - 4.5f) * distance : (7.5f - 2.25f * distance) * distance - 6.0f;
    float pixel = PixelPosition{floored + float(index - 1), 0.0f}.apply_padding(length).value;
    return {clamp_to_index(pixel, length), weight, index < 2 ? derivative : -derivative};
  }
};

struct SampleTaps {
  int item, depth, height, width;
  unsigned image_offset;
  PixelPosition z, y, x;
  CubicTap z_tap, y_taps[4], x_taps[4];
  float gradient_z, gradient_y, gradient_x;

  static INLINE PixelPosition compute_position(CoordinateValue coordinate, int length) {
    PixelPosition unpadded = PixelPosition::create(float(coordinate), length);
    if (MODE == BICUBIC) return unpadded;
    return unpadded.apply_padding(length);
  }

  static INLINE SampleTaps create(Sizes sizes, int item, GLOBAL const CoordinateValue* grid, GLOBAL const Weight*,
                                  GLOBAL const int*) {
    SampleTaps taps = {item, RANK == 3 ? sizes.depth.value : 1, sizes.height.value, sizes.width.value};
    taps.image_offset = item / sizes.point_count * taps.depth * taps.height * taps.width * PITCH;
    taps.x = compute_position(grid[item * RANK], taps.width);
    taps.y = compute_position(grid[item * RANK + 1], taps.height);
    if (RANK == 3) taps.z = compute_position(grid[item * RANK + 2], taps.depth);
    if (MODE == BICUBIC) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        taps.y_taps[i] = CubicTap::create(taps.y.value, i, taps.height);
        taps.x_taps[i] = CubicTap::create(taps.x.value, i, taps.width);
      }
    }
    return taps;
  }

  INLINE void select_block(int block) {
    z_tap = {0u, 1.0f, 0.0f};  // the only plane of an image
    if (BLOCK_COUNT > 1) z_tap = CubicTap::create(z.value, block, depth);
  }

  INLINE int get_tap_count() { return TAP_UNROLL; }

  INLINE Footprint get_pixel_footprint(unsigned plane, unsigned row, unsigned column) {
    bool is_valid = plane < unsigned(depth) && row < unsigned(height) && column < unsigned(width);
    return make_pixel_footprint(image_offset + ((plane * height + row) * width + column) * PITCH,
                                is_valid && has_no_nan());
  }

  INLINE bool has_no_nan() { return z.value == z.value && y.value == y.value && x.value == x.value; }

  INLINE float get_plane_weight(int tap_index) {
    float fraction = z.value - floor(z.value);
    return RANK == 2 ? 1.0f : tap_index ? fraction : 1.0f - fraction;
  }

  INLINE SampleTap get_tap(int tap_index) {
    if (MODE == NEAREST) {
      unsigned plane = RANK == 3 ? clamp_to_index(rint(z.value), depth) : 0;
      Footprint nearest = get_pixel_footprint(plane, clamp_to_index(rint(y.value), height),
                                              clamp_to_index(rint(x.value), width));
      return {nearest, width, has_no_nan() ? 1.0f : quiet_nan()};
    }
    if (MODE == BICUBIC) {
      CubicTap y_tap = y_taps[tap_index / 4], x_tap = x_taps[tap_index % 4];
      return {get_pixel_footprint(z_tap.pixel, y_tap.pixel, x_tap.pixel), width,
              z_tap.weight * y_tap.weight * x_tap.weight};
    }
    unsigned plane = RANK == 3 ? clamp_to_index(floor(z.value), depth) + tap_index : 0;
    Footprint footprint = get_footprint(y.value, x.value, int(image_offset + plane * height * width * PITCH), height,
                                        width, PITCH);
    if (plane >= unsigned(depth)) footprint.flags = 0;
    return {footprint, width, get_plane_weight(tap_index)};
  }

  INLINE void accumulate_gradient(int tap_index, TapGradient tap_gradient, GradientWriter) {
    if (MODE == BICUBIC) {
      CubicTap y_tap = y_taps[tap_index / 4], x_tap = x_taps[tap_index % 4];
      gradient_z += tap_gradient.value * x_tap.weight * (z_tap.derivative * y_tap.weight);
      gradient_y += tap_gradient.value * x_tap.weight * (z_tap.weight * y_tap.derivative);
      gradient_x += tap_gradient.value * x_tap.derivative * (z_tap.weight * y_tap.weight);
    } else if (MODE == BILINEAR) {
      gradient_z += tap_index ? tap_gradient.value : -tap_gradient.value;
      gradient_y += get_plane_weight(tap_index) * tap_gradient.dy;
      gradient_x += get_plane_weight(tap_index) * tap_gradient.dx;
    }
  }

  INLINE void store_gradients(GradientWriter writer) {
    GLOBAL CoordinateValue* destination = writer.coordinate_gradient + item * RANK;
    writer.reduce_and_store(destination, gradient_x * x.derivative);
    writer.reduce_and_store(destination + 1, gradient_y * y.derivative);
    if (RANK == 3) writer.reduce_and_store(destination + 2, gradient_z * z.derivative);
  }
};
