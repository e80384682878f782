// Bilinear sampling of a channels-last image with zero padding, and the gradients of a sample.

// The four pixels around a point: top left, top right, bottom left, bottom right.
struct Footprint {
  unsigned origin;  // element index of the top left pixel; wraps modulo 2^32 if that is out of bounds
  unsigned flags;   // bits 0 to 3: the corner is in bounds; bit 4: `is_outside`
  float fraction_y;       // y - floor(y)
  float fraction_x;      // x - floor(x)

  INLINE bool has_corner(int corner) { return (flags >> corner & 1) != 0; }

  // Whether the point is at least one pixel out of bounds, so that the sample is zero for any image.
  // False for a NaN coordinate, whose sample is NaN.
  INLINE bool is_outside() { return (flags & 16) != 0; }

  INLINE unsigned get_index(int corner, int width, int channels) {
    return origin + unsigned(corner / 2 * width + corner % 2) * unsigned(channels);
  }

  INLINE float get_weight(int corner) {
    return (corner / 2 ? fraction_y : 1.0f - fraction_y) * (corner % 2 ? fraction_x : 1.0f - fraction_x);
  }
};

// Casts an integral coordinate. The clamp maps NaN, inf and huge values to out-of-bounds indices.
INLINE unsigned clamp_to_index(float floored, int length) {
  return unsigned(int(fmin(fmax(floored, -2.0f), fmin(float(length) * 2.0f, 2147483520.0f))));
}

// `image_offset` is the index of the image's first element.
INLINE Footprint get_footprint(float y, float x, int image_offset, int height, int width, int channels) {
  unsigned top = clamp_to_index(floor(y), height);
  unsigned left = clamp_to_index(floor(x), width);
  unsigned row_mask = (top < unsigned(height) ? 3 : 0) | (top + 1 < unsigned(height) ? 12 : 0);
  unsigned column_mask = (left < unsigned(width) ? 5 : 0) | (left + 1 < unsigned(width) ? 10 : 0);
  bool is_outside = (y <= -1.0f || y >= float(height) || x <= -1.0f || x >= float(width)) &&
                    y == y && x == x;
  return {image_offset + (top * width + left) * channels, (row_mask & column_mask) | (is_outside ? 16 : 0),
          y - floor(y), x - floor(x)};
}

// N channels of a footprint's four pixels: their interpolation, and its coordinate gradients.
template <class E, int N>
struct Corners {
  PendingLoad<E, N> pixels[4];

  INLINE float at(int corner, int i) { return float(pixels[corner].unpack().at[i]); }

  INLINE float sample(Footprint footprint, float scale, int i) {
    float sum = scale * footprint.get_weight(0) * at(0, i);
#pragma unroll
    for (int corner = 1; corner < 4; ++corner) sum += scale * footprint.get_weight(corner) * at(corner, i);
    return sum;
  }

  INLINE float get_gradient_y(Footprint footprint, int i) {
    return (1.0f - footprint.fraction_x) * (at(2, i) - at(0, i)) + footprint.fraction_x * (at(3, i) - at(1, i));
  }

  INLINE float get_gradient_x(Footprint footprint, int i) {
    return (1.0f - footprint.fraction_y) * (at(1, i) - at(0, i)) + footprint.fraction_y * (at(3, i) - at(2, i));
  }
};

template <int N, class E>
INLINE Corners<E, N> load_corners(GLOBAL const E* images, int width, int channels, Footprint footprint) {
  Corners<E, N> corners;
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    unsigned index = footprint.get_index(corner, width, channels);
    corners.pixels[corner] = load_masked<N>(footprint.has_corner(corner), images, index, 0.0f);
  }
  return corners;
}

// The adjoint of sampling: an atomic scatter-add of `scale * cotangent` into the gradient of the images.
template <int N>
INLINE void scatter_add(GLOBAL float* images, int width, int channels, Footprint footprint, float scale,
                        Pack<float, N> cotangent) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    float weight = footprint.get_weight(corner);
    Pack<float, N> weighted;
#pragma unroll
    for (int i = 0; i < N; ++i) weighted.at[i] = scale * weight * cotangent.at[i];
    if (footprint.has_corner(corner) && weight != 0.0f) {
      atomic_add(images + footprint.get_index(corner, width, channels), weighted);
    }
  }
}
