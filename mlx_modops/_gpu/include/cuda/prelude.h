// The CUDA prelude: address spaces, vector loads and stores, atomics, barriers, shuffles and math.

#define INLINE __device__ __forceinline__
#define CONSTANT constexpr
#define GLOBAL
#define SHARED
#define LOCAL

// MLX generates the kernel's signature, so this is the only way to set its launch bounds.
#undef __global__
#define __global__ __attribute__((global)) __launch_bounds__(modops::THREADS, modops::RESIDENT_GROUPS)

using Half = __half;
using BFloat = __nv_bfloat16;

template <class E, int N>
struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Pack {
  E at[N];
};

// The result of a load that may still be in flight. It stays packed in 32-bit words: otherwise each 16-bit
// element would occupy a register, and unpacking would stall on the load.
template <class E, int N>
struct PendingLoad {
  static constexpr int BYTES = sizeof(E) * N;
  static constexpr int WORDS = (BYTES + 3) / 4;
  static constexpr int PER_WORD = 4 / sizeof(E);

  Pack<unsigned, WORDS> words;

  static INLINE unsigned get_bits(E element) {
    unsigned word = 0;
    memcpy(&word, &element, sizeof(E));
    return word;
  }

  template <class Generator>
  static INLINE PendingLoad generate(Generator get_element) {
    PendingLoad pending = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pending.words.at[i / PER_WORD] |= get_bits(get_element(i)) << i % PER_WORD * 8 * sizeof(E);
    }
    return pending;
  }

  INLINE Pack<E, N> unpack() {
    Pack<E, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      unsigned word = words.at[i / PER_WORD] >> i % PER_WORD * 8 * sizeof(E);
      memcpy(&pack.at[i], &word, sizeof(E));
    }
    return pack;
  }
};

template <bool IS_ALIGNED, int N, class E>
INLINE PendingLoad<E, N> load_or_fill(bool is_enabled, const E* source, float fill_value) {
  using Result = PendingLoad<E, N>;
  if (!is_enabled) return Result::generate([=](int) { return E(fill_value); });
  if constexpr (IS_ALIGNED && Result::BYTES >= 4) {
    return *reinterpret_cast<const Result*>(source);
  } else {
    return Result::generate([=](int i) { return source[i]; });
  }
}

template <int N, class E>
INLINE PendingLoad<E, N> load_strided(const E* source, int64_t stride) {
  return PendingLoad<E, N>::generate([=](int i) { return source[i * stride]; });
}

INLINE bool is_aligned(const void* address) { return reinterpret_cast<size_t>(address) % 16 == 0; }

namespace aligned {
template <int N, class E>
INLINE PendingLoad<E, N> load_masked(bool is_enabled, const E* array, unsigned index, float fill_value) {
  return load_or_fill<true, N>(is_enabled, array + index, fill_value);
}
}

namespace unaligned {
template <int N, class E>
INLINE PendingLoad<E, N> load_masked(bool is_enabled, const E* array, unsigned index, float fill_value) {
  return load_or_fill<false, N>(is_enabled, array + index, fill_value);
}
}

template <int N>
INLINE Pack<float, N> load_shared(const float* source) {
  return *reinterpret_cast<const Pack<float, N>*>(source);
}

template <class E, int N>
INLINE void store(E* destination, Pack<E, N> pack) {
  *reinterpret_cast<Pack<E, N>*>(destination) = pack;
}

INLINE void atomic_add(float* destination, float value) { atomicAdd(destination, value); }

template <int N>
INLINE void atomic_add(float* destination, Pack<float, N> pack) {
#if __CUDA_ARCH__ >= 900
  if constexpr (N == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "f"(pack.at[0]),
                 "f"(pack.at[1]), "f"(pack.at[2]), "f"(pack.at[3]));
    return;
  } else if constexpr (N == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(destination), "f"(pack.at[0]), "f"(pack.at[1]));
    return;
  }
#endif
#pragma unroll
  for (int i = 0; i < N; ++i) atomicAdd(destination + i, pack.at[i]);
}

INLINE void group_barrier() { __syncthreads(); }
INLINE void simd_barrier() { __syncwarp(); }
INLINE float shuffle_down(float value, int delta) { return __shfl_down_sync(~0u, value, delta); }
template <class E>
INLINE E shuffle_lane(E value, int lane) { return __shfl_sync(~0u, value, lane); }
INLINE unsigned multiply_high(unsigned a, unsigned b) { return __umulhi(a, b); }
INLINE float infinity() { return __int_as_float(0x7f800000); }
INLINE float quiet_nan() { return __int_as_float(0x7fc00000); }
INLINE float bits_to_float(unsigned bits) { return __uint_as_float(bits); }
INLINE float reciprocal(float value) { return __fdividef(1.0f, value); }

// One instruction. `exp2f` takes several, to handle subnormal results.
INLINE float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}
