// Maps a normalized grid coordinate, in [-1, 1], to a pixel position along one axis.
#include "sample_taps.h"

CONSTANT int ZEROS = 0, BORDER = 1, REFLECTION = 2;

struct PixelPosition {
  float value;
  float derivative;  // with respect to the normalized coordinate

  // PyTorch rounds once for RANK 2 and twice for RANK 3, which determines ties between pixels.
  static INLINE PixelPosition create(float coordinate, int length) {
    float scale = 0.5f * float(length - ALIGNS_CORNERS), shift = ALIGNS_CORNERS ? 0.0f : -0.5f;
    float shifted = coordinate + 1.0f;
    if (PADDING != REFLECTION) shifted = clamp_range(shifted, -1e6f, 1e6f);
    float value = RANK == 2 ? fma(shifted, scale, shift) : multiply_unfused(shifted, scale) + shift;
    return {PADDING == REFLECTION ? value : clamp_to_margin(value, length), scale};
  }

  // The position mapped in bounds by PADDING. The derivative on the border is zero.
  INLINE PixelPosition apply_padding(int length) {
    if (PADDING == ZEROS) return {value, derivative};
    PixelPosition padded = {value, derivative};
    if (PADDING == REFLECTION) {
      float lower_bound = ALIGNS_CORNERS ? 0.0f : -0.5f, period = 2.0f * float(max(1, length - ALIGNS_CORNERS));
      float distance = fabs(value - lower_bound), remainder = distance - floor(distance / period) * period;
      bool is_mirrored = remainder > period - remainder;
      padded = {(is_mirrored ? period - remainder : remainder) + lower_bound,
                is_mirrored != (value < lower_bound) ? -derivative : derivative};
    }
    float last = float(length - 1);
    return {clamp_range(padded.value, 0.0f, last),
            padded.value > 0.0f && padded.value < last ? padded.derivative : 0.0f};
  }
};
