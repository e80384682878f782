// The header that precedes every kernel. A kernel's source defines SCRATCH_FLOATS, its shared memory size, and
//   void run(ThreadContext, Sizes, inputs..., outputs...).
// The launcher declares the kernel's compile-time constants and Sizes, its run-time parameters.
#include "dialect/prelude.h"

CONSTANT int SIMD_WIDTH = 32;  // threads per SIMD group, which is a warp in CUDA
CONSTANT float LOG2_E = 1.44269504f;
CONSTANT float LOWEST = -3.40282347e38f;  // the lowest finite float

struct ThreadContext {
  int global_id;          // index in the grid; valid for grids of under 2^31 threads
  int group_id;           // index of the thread group (CUDA's block)
  int local_id;           // index within the thread group
  SHARED float* scratch;  // the thread group's shared memory: SCRATCH_FLOATS floats
};

// An array and its strides in elements. At rank 3, the axes are (samples, pixels, channels).
template <class E>
struct StridedArray {
  GLOBAL const E* array;
  int64_t strides[3];

  // Whether it is row-major contiguous. The arguments are element counts.
  INLINE bool is_dense(int pixel_size, int sample_size, int count) {
    return (pixel_size == 1 || strides[2] == 1) && (sample_size == pixel_size || strides[1] == pixel_size) &&
           (count == sample_size || strides[0] == sample_size);
  }

  // Whether pixels have a smaller stride than channels, so that coalesced loads run along pixels.
  INLINE bool is_channels_first() { return strides[2] > 1 && strides[1] < strides[2]; }

  INLINE GLOBAL const E* get_address(int64_t sample, int64_t pixel, int64_t channel) {
    return array + (sample * strides[0] + pixel * strides[1] + channel * strides[2]);
  }

  // N channels of a pixel.
  template <int N>
  INLINE PendingLoad<E, N> load_channels(int64_t sample, int64_t pixel, int64_t channel) {
    return load_strided<N>(get_address(sample, pixel, channel), strides[2]);
  }
};

template <class E>
INLINE StridedArray<E> make_strided(GLOBAL const E* array, int64_t stride0, int64_t stride1 = 0, int64_t stride2 = 0) {
  return {array, {stride0, stride1, stride2}};
}

// The grid is rounded up. words[0] is the index of the last group, and words[1] its thread count.
INLINE bool has_work(GLOBAL const unsigned* words, unsigned group_id, unsigned local_id) {
  return group_id < words[0] || (group_id == words[0] && local_id < words[1]);
}

// A run-time size, with the multiplier and shift for fast division by an invariant integer (fast divmod).
struct Size {
  int value;
  unsigned multiplier;
  unsigned shift;
};

INLINE Size read_size(GLOBAL const unsigned* words) { return {int(words[0]), words[1], words[2]}; }

// Requires dividend >= 0.
INLINE int operator/(int dividend, Size size) {
  return int((multiply_high(unsigned(dividend), size.multiplier) + unsigned(dividend)) >> size.shift);
}

INLINE int operator%(int dividend, Size size) { return dividend - dividend / size * size.value; }

template <class E, int N>
INLINE Pack<E, N> fill_pack(E value) {
  Pack<E, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = value;
  return pack;
}

template <class To, class E, int N>
INLINE Pack<To, N> convert_pack(Pack<E, N> pack) {
  Pack<To, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result.at[i] = To(pack.at[i]);
  return result;
}
