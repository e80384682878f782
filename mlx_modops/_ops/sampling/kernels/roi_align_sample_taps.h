// The sample taps of `roi_align`. An item is one bin of a box. SAMPLING_RATIO 0 selects an adaptive sample
// count. The only weight is the spatial scale.
#include "coordinate.h"
#include "sample_taps.h"

CONSTANT int TAP_UNROLL = SAMPLING_RATIO == 2 ? 4 : 1;
CONSTANT int BLOCK_COUNT = 1;

// A bin's samples along one axis.
struct BinSamples {
  float start, size;  // of the bin
  float total_count;  // samples in the bin
  float first_sample;  // the first sample that may be in bounds
  int count;  // samples that may be in bounds, which is bounded for any box size

  static INLINE BinSamples create(float box_start, float box_end, float scale, int bin, int bin_count, int length) {
    float shift = IS_ALIGNED ? 0.5f : 0.0f;
    float corner = multiply_unfused(box_start, scale) - shift;
    float extent = multiply_unfused(box_end, scale) - shift - corner;
    float size = (IS_ALIGNED ? extent : clamp_min(extent, 1.0f)) / float(bin_count);
    float start = corner + multiply_unfused(float(bin), size) + 0.0f * extent;  // NaN for a non-finite box
    if (SAMPLING_RATIO > 0) return {start, size, float(SAMPLING_RATIO), 0.0f, SAMPLING_RATIO};
    float total_count = fmax(ceil(size), 0.0f), step = fmax(size / total_count, 0.5f);
    float first_sample = total_count > 1.0f ? fmax(floor((-1.0f - start) / step) - 1.0f, 0.0f) : 0.0f;
    return {start, size, total_count, first_sample,
            int(fmax(fmin(total_count - first_sample, float(length) / step + 8.0f), 0.0f))};
  }

  INLINE float get_position(int index) { return start + (first_sample + float(index) + 0.5f) * size / total_count; }
};

struct SampleTaps {
  int image_offset, height, width;
  bool is_valid;
  BinSamples y_samples, x_samples;

  static INLINE SampleTaps create(Sizes sizes, int item, GLOBAL const CoordinateValue* boxes,
                                  GLOBAL const Weight* scale, GLOBAL const int*) {
    Coordinate bin = unravel_index(item, Size{1, 1, 0}, sizes.out_height, sizes.out_width);
    GLOBAL const CoordinateValue* box = boxes + 5 * bin.batch;
    int height = sizes.height.value, width = sizes.width.value;
    BinSamples x_samples = BinSamples::create(box[1], box[3], scale[0], bin.x, sizes.out_width.value, width);
    BinSamples y_samples = BinSamples::create(box[2], box[4], scale[0], bin.y, sizes.out_height.value, height);
    unsigned batch_index = clamp_to_index(box[0], sizes.batch.value);
    bool is_valid = box[0] >= 0.0f && batch_index < unsigned(sizes.batch.value) &&
                    x_samples.start == x_samples.start && y_samples.start == y_samples.start;
    return {is_valid ? int(batch_index) * height * width * PITCH : 0, height, width, is_valid, y_samples, x_samples};
  }

  INLINE void select_block(int) {}
  INLINE int get_tap_count() {
    return SAMPLING_RATIO > 0 ? SAMPLING_RATIO * SAMPLING_RATIO : is_valid ? y_samples.count * x_samples.count : 1;
  }

  INLINE SampleTap get_tap(int tap_index) {
    int x_count = SAMPLING_RATIO > 0 ? SAMPLING_RATIO : max(x_samples.count, 1);
    float y = y_samples.get_position(tap_index / x_count), x = x_samples.get_position(tap_index % x_count);
    bool is_in_range = is_valid && y >= -1.0f && y <= float(height) && x >= -1.0f && x <= float(width);
    Footprint footprint = get_footprint(clamp_range(y, 0.0f, float(height - 1)), clamp_range(x, 0.0f, float(width - 1)),
                                        image_offset, height, width, PITCH);
    if (!is_in_range) footprint = make_pixel_footprint(0, false);
    return {footprint, width, is_valid ? 1.0f / (y_samples.total_count * x_samples.total_count) : quiet_nan()};
  }
};
