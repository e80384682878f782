// The operands of Metal's 8 by 8 SIMD-group matrix products.

// Metal multiplies only matrices of one type, and the accumulators are float.
using Operand = float;

template <int N>
using Operands = Pack<Operand, N>;

template <int N>
INLINE Operands<N> convert_to_operands(Pack<float, N> values) {
  return values;
}

template <int N>
INLINE Operands<N> convert_to_operands(PendingLoad<T, N> values) {
  return convert_pack<float>(values.unpack());
}

template <int N>
INLINE void store_operands(threadgroup Operand* destination, Operands<N> operands) {
  store(destination, operands);
}

template <bool TRANSPOSED>
INLINE simdgroup_float8x8 load_block(threadgroup const float* source, int pitch) {
  simdgroup_float8x8 block;
  simdgroup_load(block, source, ulong(pitch), ulong2(0, 0), TRANSPOSED);
  return block;
}
