// The interface of ops whose every item, PACKS consecutive output packs, is a weighted sum of sample taps.
// Such an op defines `SampleTaps`, and one of the three sampler_*.h kernels is compiled after it:
//   static SampleTaps create(sizes, item, coordinates, weights, table)
//   void select_block(int block);  int get_tap_count();  SampleTap get_tap(int tap_index)
// and, if its coordinates have a gradient,
//   void accumulate_gradient(int tap_index, TapGradient, GradientWriter);  void store_gradients(GradientWriter).
// An item has BLOCK_COUNT blocks of `get_tap_count()` taps each. Only the loop within a block is unrolled.
#include "bilinear.h"
#include "load.h"

CONSTANT int SCRATCH_FLOATS = 1;

struct SampleTap {
  Footprint footprint;
  int width;  // of the image, whose pixels are PITCH elements apart
  float scale;
};

// The footprint of a single pixel, which is read only if `is_valid`.
INLINE Footprint make_pixel_footprint(unsigned index, bool is_valid) { return {index, is_valid ? 1u : 0u, 0.0f, 0.0f}; }

// One channel of a tap. The compiler cannot eliminate the zero products of a single pixel's unused corners,
// since `scale` may be NaN.
template <int N>
INLINE float sample_tap(Corners<T, N> corners, Footprint footprint, float scale, int channel) {
  return IS_BILINEAR ? corners.sample(footprint, scale, channel) : scale * corners.at(0, channel);
}

// A separately rounded product: the compiler would contract `a * b` and a following add into an FMA.
INLINE float multiply_unfused(float a, float b) { return fma(a, b, 0.0f); }

// Both clamps propagate NaN.
INLINE float clamp_min(float value, float minimum) { return value < minimum ? minimum : value; }
INLINE float clamp_range(float value, float minimum, float maximum) {
  return value > maximum ? maximum : clamp_min(value, minimum);
}

// Over 4 pixels outside, every tap is out of bounds. Clamping there keeps a fraction from being inf - inf.
INLINE float clamp_to_margin(float position, int length) { return clamp_range(position, -4.0f, float(length) + 4.0f); }

// A sample and its y and x derivatives, each times the cotangent and summed over this lane's channels.
struct TapGradient {
  float value, dy, dx;
};

// Writes coordinate and weight gradients, reduced over the THREADS_PER_ITEM adjacent lanes of an item.
struct GradientWriter {
  GLOBAL CoordinateValue* coordinate_gradient;
  GLOBAL Weight* weight_gradient;
  bool is_first_lane;

  // Every lane must call this.
  template <class E>
  INLINE void reduce_and_store(GLOBAL E* destination, float partial_sum) {
#pragma unroll
    for (int lane_offset = 1; lane_offset < THREADS_PER_ITEM; lane_offset *= 2) {
      partial_sum += shuffle_down(partial_sum, lane_offset);
    }
    if (is_first_lane) *destination = E(partial_sum);
  }
};
