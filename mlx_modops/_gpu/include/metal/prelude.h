// The Metal prelude: address spaces, vector loads and stores, atomics, barriers, shuffles and math.

#define INLINE inline __attribute__((always_inline))
#define CONSTANT constant constexpr
#define GLOBAL device
#define SHARED threadgroup
#define LOCAL thread

using Half = half;
using BFloat = bfloat16_t;

// MLX compiles in safe mode, but from macOS 15 unqualified names still resolve to the `fast` functions,
// whose results for NaN and inf are undefined.
using precise::ceil;
using precise::fabs;
using precise::floor;
using precise::fma;
using precise::fmax;
using precise::fmin;
using precise::log;
using precise::rint;
using precise::rsqrt;

template <class E, int N>
struct Pack {
  E at[N];
};

// The result of a load that may still be in flight.
template <class E, int N>
struct PendingLoad {
  Pack<E, N> pack;

  INLINE Pack<E, N> unpack() { return pack; }
};

// Scalar loads, as in MLX's own kernels, so that any alignment is safe.
template <int N, class E>
INLINE PendingLoad<E, N> load_masked(bool is_enabled, device const E* array, unsigned index, float fill_value) {
  PendingLoad<E, N> pending;
#pragma unroll
  for (int i = 0; i < N; ++i) pending.pack.at[i] = E(fill_value);
  if (is_enabled) {
    device const E* source = array + index;
#pragma unroll
    for (int i = 0; i < N; ++i) pending.pack.at[i] = source[i];
  }
  return pending;
}

template <int N, class E>
INLINE PendingLoad<E, N> load_strided(device const E* source, int64_t stride) {
  PendingLoad<E, N> pending;
#pragma unroll
  for (int i = 0; i < N; ++i) pending.pack.at[i] = source[i * stride];
  return pending;
}

template <int N>
INLINE Pack<float, N> load_shared(threadgroup const float* source) {
  Pack<float, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = source[i];
  return pack;
}

template <class Pointer, class E, int N>
INLINE void store(Pointer destination, Pack<E, N> pack) {
#pragma unroll
  for (int i = 0; i < N; ++i) destination[i] = pack.at[i];
}

INLINE void atomic_add(device float* destination, float value) {
  atomic_fetch_add_explicit(reinterpret_cast<device atomic_float*>(destination), value, memory_order_relaxed);
}

template <int N>
INLINE void atomic_add(device float* destination, Pack<float, N> pack) {
#pragma unroll
  for (int i = 0; i < N; ++i) atomic_add(destination + i, pack.at[i]);
}

INLINE void group_barrier() { threadgroup_barrier(mem_flags::mem_threadgroup); }
INLINE void simd_barrier() { simdgroup_barrier(mem_flags::mem_threadgroup); }
INLINE float shuffle_down(float value, int delta) { return simd_shuffle_down(value, ushort(delta)); }
template <class E>
INLINE E shuffle_lane(E value, int lane) { return simd_shuffle(value, ushort(lane)); }
INLINE unsigned multiply_high(unsigned a, unsigned b) { return mulhi(a, b); }
INLINE float infinity() { return INFINITY; }
INLINE float quiet_nan() { return NAN; }
INLINE float bits_to_float(unsigned bits) { return as_type<float>(bits); }
INLINE float reciprocal(float value) { return 1.0f / value; }

// MLX's own softmax also relies on `fast::exp2(-inf)` being 0.
INLINE float fast_exp2(float exponent) { return fast::exp2(exponent); }
