// The operands of CUDA's 16 by 8 `mma` tiles, and the instruction itself.

using Operand = T;

#if __CUDA_ARCH__ >= 800
CONSTANT bool USES_MMA = sizeof(T) == 2 || ALLOWS_TF32;
#else
CONSTANT bool USES_MMA = false;
#endif

// A TF32 `mma` truncates a float's 13 low bits, which biases products toward zero. Round to nearest instead.
INLINE Operand convert_to_operand(float value) {
  if constexpr (USES_MMA && sizeof(T) == 4) {
    unsigned rounded;
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#endif
    return __uint_as_float(rounded);
  }
  return Operand(value);
}

template <int N>
using Operands = PendingLoad<Operand, N>;

template <int N>
INLINE Operands<N> convert_to_operands(Pack<float, N> values) {
  return Operands<N>::generate([&](int i) { return convert_to_operand(values.at[i]); });
}

template <int N>
INLINE Operands<N> convert_to_operands(PendingLoad<T, N> values) {
  if constexpr (sizeof(T) == 2) return values;
  return convert_to_operands(convert_pack<float>(values.unpack()));
}

template <int N>
INLINE void store_operands(Operand* destination, Operands<N> operands) {
  if constexpr (Operands<N>::BYTES >= 4) {
    store(reinterpret_cast<unsigned*>(destination), operands.words);
  } else {
    store(destination, operands.unpack());
  }
}

// An operand fragment: 16 elements along M or N by 32 bytes along K, as four quadrants of 8 by 16 bytes.
struct Fragment {
  unsigned words[4];
};

// `mma` orders the left operand's quadrants with M varying fastest, and the right operand's with K.
template <class Layout, bool IS_LEFT>
INLINE int get_quadrant_offset(int quadrant, int mn, int k) {
  int mn_half = IS_LEFT ? quadrant % 2 : quadrant / 2;
  int k_half = IS_LEFT ? quadrant / 2 : quadrant % 2;
  return Layout::at(8 * mn_half + mn, 16 / int(sizeof(Operand)) * k_half + k);
}

template <class Layout, bool IS_LEFT>
INLINE Fragment load_fragment(const Operand* source, int lane) {
  Fragment f;
  if constexpr (!Layout::ROWS_ARE_K) {
    source += get_quadrant_offset<Layout, IS_LEFT>(lane / 8, lane % 8, 0);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
                 : "r"(unsigned(__cvta_generic_to_shared(source))));
  } else if constexpr (sizeof(Operand) == 2) {
    source += get_quadrant_offset<Layout, IS_LEFT>(lane / 8, 0, lane % 8);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
                 : "r"(unsigned(__cvta_generic_to_shared(source))));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      f.words[i] = __float_as_uint(source[get_quadrant_offset<Layout, IS_LEFT>(i, lane / 4, lane % 4)]);
    }
  }
  return f;
}

#define DEFINE_MMA(Type, shape, types)                                                         \
  INLINE void mma(Type, float (&c)[4], Fragment a, unsigned b0, unsigned b1) {                 \
    asm("mma.sync.aligned." shape ".row.col.f32." types ".f32 "                                \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                       \
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1)); \
  }
DEFINE_MMA(float, "m16n8k8", "tf32.tf32")
DEFINE_MMA(Half, "m16n8k16", "f16.f16")
DEFINE_MMA(BFloat, "m16n8k16", "bf16.bf16")
