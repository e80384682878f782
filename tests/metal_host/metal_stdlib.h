// A substitute for Metal's standard library, so that Clang can compile MLX's Metal source for the host.
// It offers only what the Metal Shading Language has, and only the part that the kernels use.
// Clang reads it as C++, like Metal 3, and as C++ for OpenCL, whose `this` is generic like Metal 4.1's.

#ifdef __OPENCL_CPP_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define constant __constant
#define threadgroup __local
#define thread __private
#define atomic_float metal_atomic_float  // OpenCL has its own

// Clang's own bfloat converts implicitly from half and from exact float constants. An enum does not.
enum bfloat : short {};
#else
#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define thread
using half = _Float16;
using bfloat = __bf16;
#endif

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
// The scheduler distinguishes barriers by their return addresses.
#define ALWAYS_INLINE inline __attribute__((always_inline))

using float16_t = half;
using bfloat16_t = bfloat;
using uint8_t = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using uint32_t = unsigned;
using int32_t = int;
using ulong = unsigned long;
using int64_t = long;
using float2 = float __attribute__((ext_vector_type(2)));

struct uint3 {
  uint x, y, z;
};

struct ulong2 {
  ulong x, y;
  ulong2(ulong x, ulong y) : x(x), y(y) {}
};

// From scheduler.c.
extern "C" {
int host_lane();
ulong host_shared();
void host_group_barrier();
void host_simd_barrier();
uint host_shuffle(uint value, int lane);
}

namespace metal {

// Overloaded as in Metal, where mixing argument types is ambiguous.
inline int min(int a, int b) { return a < b ? a : b; }
inline uint min(uint a, uint b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline uint max(uint a, uint b) { return a > b ? a : b; }

// Under MLX, unqualified math functions are the `fast` ones, which are undefined for NaN and inf, so
// none is declared here. The half overloads make an int ambiguous, as MLX's for bfloat do.
namespace precise {
inline float fmin(float a, float b) { return a < b || b != b ? a : b; }
inline float fmax(float a, float b) { return a > b || b != b ? a : b; }
inline float floor(float a) { return __builtin_floorf(a); }
inline float ceil(float a) { return __builtin_ceilf(a); }
inline float rint(float a) { return __builtin_rintf(a); }
inline float fabs(float a) { return __builtin_fabsf(a); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float log(float a) { return __builtin_logf(a); }
inline float rsqrt(float a) { return 1 / __builtin_sqrtf(a); }
half fmin(half, half), fmax(half, half), floor(half), ceil(half), rint(half), fabs(half);
half fma(half, half, half), log(half), rsqrt(half);
}  // namespace precise

namespace fast {
inline float exp2(float a) { return __builtin_exp2f(a); }
half exp2(half);
}  // namespace fast

int mulhi(int, int);
inline uint mulhi(uint a, uint b) { return uint(ulong(a) * b >> 32); }

template <class To, class From>
To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

enum class mem_flags { mem_threadgroup };
ALWAYS_INLINE void threadgroup_barrier(mem_flags) { host_group_barrier(); }
ALWAYS_INLINE void simdgroup_barrier(mem_flags) { host_simd_barrier(); }
ALWAYS_INLINE uint simd_shuffle(uint value, ushort lane) { return host_shuffle(value, lane); }

ALWAYS_INLINE float simd_shuffle(float value, ushort lane) {
  return __builtin_bit_cast(float, host_shuffle(__builtin_bit_cast(uint, value), lane));
}

ALWAYS_INLINE float simd_shuffle_down(float value, ushort delta) {
  return simd_shuffle(value, ushort(host_lane() + delta < 32 ? host_lane() + delta : host_lane()));
}

// Scheduling is cooperative, so a plain addition is atomic.
struct atomic_float {
  float stored;
};
enum memory_order { memory_order_relaxed };
inline void atomic_fetch_add_explicit(volatile device atomic_float* destination, float value, memory_order) {
  destination->stored = destination->stored + value;
}

// Metal does not specify the fragment layout. This is the one that MLX's own kernels rely on: a lane
// holds two adjacent elements of one row.
inline int get_lane_row(int lane) { return lane / 16 * 4 + lane / 2 % 4; }
inline int get_lane_column(int lane) { return lane / 8 % 2 * 4 + lane % 2 * 2; }

struct simdgroup_float8x8 {
  thread float2& thread_elements() thread {
    if (source) elements = {read_source(get_lane_row(host_lane()), 0), read_source(get_lane_row(host_lane()), 1)};
    source = nullptr;
    has_row = false;
    return elements;
  }

  float2 elements;
  // Emulated shuffles are slow. So a loaded matrix is read from its source memory, and any other
  // caches the row that it has gathered from other lanes.
  threadgroup const float* source = nullptr;
  ulong row_stride, column_stride;
  mutable float row[8];
  mutable bool has_row = false;

  float read_source(int i, int j) const {
    return source[i * row_stride + (get_lane_column(host_lane()) + j) * column_stride];
  }
};

template <class E, int COLUMNS, int ROWS>
simdgroup_float8x8 make_filled_simdgroup_matrix(E value) {
  static_assert(__is_same(E, float) && COLUMNS == 8 && ROWS == 8, "only simdgroup_float8x8");
  simdgroup_float8x8 matrix;
  matrix.thread_elements() = value;
  return matrix;
}

inline void simdgroup_load(thread simdgroup_float8x8& matrix, threadgroup const float* source,
                           ulong pitch, ulong2 origin, bool transpose) {
  matrix.source = source + origin.y * pitch + origin.x;
  matrix.row_stride = transpose ? 1 : pitch;
  matrix.column_stride = transpose ? pitch : 1;
}

inline void simdgroup_store(simdgroup_float8x8 matrix, threadgroup float* destination, ulong pitch) {
  destination += get_lane_row(host_lane()) * pitch + get_lane_column(host_lane());
  destination[0] = matrix.thread_elements()[0];
  destination[1] = matrix.thread_elements()[1];
}

// Metal takes `a`, `b` and `c` by value. Here `b` must be a loaded matrix, and `c` must not.
[[gnu::noinline]] inline void simdgroup_multiply_accumulate(thread simdgroup_float8x8& d,
                                                            const simdgroup_float8x8& a,
                                                            const simdgroup_float8x8& b,
                                                            const simdgroup_float8x8& c) {
  int lane = host_lane();
  for (int k = 0; k < 8 && !a.source && !a.has_row; ++k) {
    a.row[k] = simd_shuffle(a.elements[k % 2], ushort((lane & ~9) + k / 4 * 8 + k / 2 % 2));
  }
  a.has_row = !a.source;
  threadgroup const float* left = a.source + get_lane_row(lane) * a.row_stride;
  threadgroup const float* right = b.source + get_lane_column(lane) * b.column_stride;
  float2 sums = c.elements;
  for (int k = 0; k < 8; ++k, right += b.row_stride) {
    sums += (a.source ? left[k * a.column_stride] : a.row[k]) * float2{*right, right[b.column_stride]};
  }
  d.elements = sums;
}

}  // namespace metal

using namespace metal;

// Types that Metal lacks, and words that it reserves.
#pragma GCC poison double goto new virtual dynamic_cast typeid register thread_local
#pragma GCC poison bfloat vertex fragment sampler texture ray_data object_data threadgroup_imageblock
