// Sliding-window geometry over the spatial axes Z, Y and X. Lower ranks have leading axes of size 1.
#include "coordinate.h"

template <int AXIS_SIZE, int AXIS_STRIDE, int AXIS_DILATION, int AXIS_PADDING>
struct Axis {
  static CONSTANT int SIZE = AXIS_SIZE;
  static CONSTANT int STRIDE = AXIS_STRIDE;
  static CONSTANT int DILATION = AXIS_DILATION;
  static CONSTANT int PADDING = AXIS_PADDING;

  // The input position that `tap` of window `output` reads. It is out of bounds in the padding.
  static INLINE int get_input_position(int output, int tap) {
    return output * STRIDE - PADDING + tap * DILATION;
  }

  // Whether that position is in the input. It always is for an unpadded window of size 1.
  static INLINE bool is_in_bounds(int output, int tap, Size length) {
    return (SIZE == 1 && PADDING == 0) || unsigned(get_input_position(output, tap)) < unsigned(length.value);
  }

  static INLINE int get_first_valid_tap(int output) {
    return PADDING == 0 ? 0 : (max(0, -get_input_position(output, 0)) + DILATION - 1) / DILATION;
  }
};

using Z = Axis<SIZE_Z, STRIDE_Z, DILATION_Z, PADDING_Z>;
using Y = Axis<SIZE_Y, STRIDE_Y, DILATION_Y, PADDING_Y>;
using X = Axis<SIZE_X, STRIDE_X, DILATION_X, PADDING_X>;

CONSTANT int TAPS = SIZE_Z * SIZE_Y * SIZE_X;

// Flat tap indices are row-major.
INLINE int get_tap_index(int z, int y, int x) { return (z * SIZE_Y + y) * SIZE_X + x; }
INLINE int get_tap_z(int tap) { return int(unsigned(tap) / unsigned(SIZE_Y * SIZE_X)); }
INLINE int get_tap_y(int tap) { return int(unsigned(tap) / unsigned(SIZE_X) % unsigned(SIZE_Y)); }
INLINE int get_tap_x(int tap) { return int(unsigned(tap) % unsigned(SIZE_X)); }
