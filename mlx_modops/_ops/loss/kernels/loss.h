// A row's loss is the sum over classes of -coefficient * log(probability), where the coefficient is the target
// probability times the class weight. It is nonzero only for the target class, unless IS_DENSE.
#include "subgroup.h"

CONSTANT int SCRATCH_FLOATS = ALL_REDUCE_FLOATS;
CONSTANT bool IS_DENSE = IS_SMOOTHED || HAS_PROBABILITIES;

struct Label {
  int index;
  bool is_counted;
  float count;        // its term in the divisor of a mean
  float coefficient;  // of the target class, or NaN if that is out of range
};

// N classes of a row, prefetched from global memory.
template <int N>
struct Classes {
  PendingLoad<T, N> scores;
  PendingLoad<Probability, N> probabilities;
  unsigned index;
};

struct Row {
  Sizes sizes;
  GLOBAL const T* scores;
  GLOBAL const Probability* probabilities;
  GLOBAL const Weight* weight;
  unsigned row_index;

  INLINE bool is_in_range() { return row_index < unsigned(sizes.row_count.value); }
  INLINE unsigned get_offset() { return row_index * sizes.class_count.value; }

  INLINE Label load_label(GLOBAL const Index* targets) {
    if (HAS_PROBABILITIES || !is_in_range()) return {-1, is_in_range(), is_in_range() ? 1.0f : 0.0f, 0.0f};
    int64_t target = targets[row_index], last_class = sizes.class_count.value - 1;
    if (target == sizes.ignore_index.value) return {-1, false, 0.0f, 0.0f};
    int index = int(target < 0 ? 0 : target > last_class ? last_class : target);
    float count = HAS_WEIGHT ? float(weight[index]) : 1.0f;
    return {index, true, count, index == target ? count * sizes.confidence : quiet_nan()};
  }

  template <int N>
  INLINE Classes<N> load_classes(bool predicate, unsigned index) {
    return {load_masked<N>(predicate && TAKES_LOGITS, scores, index, 0.0f),
            load_masked<N>(predicate && HAS_PROBABILITIES, probabilities, index, 0.0f), index};
  }

  // The coefficients from label smoothing and target probabilities, excluding `Label::coefficient`.
  template <int N>
  INLINE Pack<float, N> get_coefficients(Classes<N> classes) {
    Pack<float, N> coefficients = convert_pack<float>(classes.probabilities.unpack());
#pragma unroll
    for (int i = 0; IS_DENSE && i < N; ++i) {
      coefficients.at[i] = coefficients.at[i] * sizes.confidence + sizes.uniform_probability;
      if (HAS_WEIGHT) coefficients.at[i] *= float(weight[classes.index - get_offset() + i]);
    }
    return coefficients;
  }

  // Calls `visitor.visit(row, classes)` for this thread's classes in one of the row's interleaved partitions.
  // Loads are aligned packs, except for a scalar head and tail at the ends of the row.
  template <class Visitor>
  INLINE void for_each_pack(ThreadContext context, int partition, int partition_count, LOCAL Visitor& visitor) {
    if (!is_in_range()) return;
    constexpr unsigned STEP = UNROLL * SUBGROUP_SIZE * WIDTH;
    // A large subgroup starts on a cache line boundary, so that no two SIMD groups load the same line.
    constexpr unsigned ALIGNMENT = SUBGROUP_SIZE < SIMD_WIDTH ? WIDTH : 128 / sizeof(T);
    unsigned lane = get_subgroup_lane(context), end = get_offset() + sizes.class_count.value;
    unsigned aligned_start = (get_offset() + WIDTH - 1) / WIDTH * WIDTH, aligned_end = end / WIDTH * WIDTH;
    for (unsigned offset = aligned_start / ALIGNMENT * ALIGNMENT + partition * STEP + lane * WIDTH;
         offset < aligned_end; offset += partition_count * STEP) {
      Classes<WIDTH> prefetched[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        prefetched[i] = load_classes<WIDTH>(offset +
                                            i * SUBGROUP_SIZE * WIDTH - aligned_start < aligned_end - aligned_start,
                                            offset + i * SUBGROUP_SIZE * WIDTH);
      }
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        if (prefetched[i].index - aligned_start < aligned_end - aligned_start) visitor.visit(*this, prefetched[i]);
      }
    }
    unsigned head_length = aligned_start - get_offset();
    for (unsigned i = lane; partition == 0 && i < head_length + (end - aligned_end); i += SUBGROUP_SIZE) {
      visitor.visit(*this, load_classes<1>(true, i < head_length ? get_offset() + i : aligned_end + (i - head_length)));
    }
  }
};
