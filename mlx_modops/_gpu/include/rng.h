// The top 24 bits of a seed, which a float represents exactly.
INLINE float load_seed(GLOBAL const unsigned* seeds, unsigned index) { return float(seeds[index] >> 8); }

// The dropout multiplier: 0 or `keep_scale`. A counter-based RNG, hash(seed, counter), so no mask is stored.
INLINE float get_dropout_factor(Sizes sizes, float seed, int counter) {
  unsigned hash = unsigned(seed) * 0x9e3779b1u + unsigned(counter) * 0x85ebca77u;
  hash = (hash ^ hash >> 16) * 0x7feb352du;
  hash = (hash ^ hash >> 15) * 0x846ca68bu;
  return hash >> 8 < unsigned(sizes.drop_threshold.value) ? 0.0f : sizes.keep_scale;
}
