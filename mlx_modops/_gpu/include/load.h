// An unmasked vector load. The prelude's `load_masked<N>(is_enabled, array, index, fill_value)` issues a load
// of N elements, or returns N copies of `fill_value`. In both, `index` must be a multiple of N.
template <int N, class E>
INLINE Pack<E, N> load(GLOBAL const E* array, int index) {
  return load_masked<N>(true, array, unsigned(index), 0.0f).unpack();
}
