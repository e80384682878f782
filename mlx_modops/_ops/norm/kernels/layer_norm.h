// Layer norm with one thread subgroup per row. The LENGTH values stay in registers, PACKS packs per thread.
#include "subgroup.h"

using Floats = Pack<float, WIDTH>;

INLINE int get_column(ThreadContext context, int pack) { return (pack * SUBGROUP_SIZE +
                                                                 get_subgroup_lane(context)) * WIDTH; }

INLINE bool is_in_row(ThreadContext context, int pack) {
  return (pack + 1) * SUBGROUP_SIZE * WIDTH <= LENGTH || get_column(context, pack) < LENGTH;
}

// A thread's fragment of a row, zero-padded past LENGTH.
template <class E>
struct RowFragment {
  PendingLoad<E, WIDTH> packs[PACKS];

  static INLINE RowFragment fetch(ThreadContext context, GLOBAL const E* array, unsigned row, bool is_valid_row) {
    RowFragment row_fragment;
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      unsigned index = row * LENGTH + get_column(context, p);
      row_fragment.packs[p] = load_masked<WIDTH>(is_valid_row && is_in_row(context, p), array, index, 0.0f);
    }
    return row_fragment;
  }

  INLINE Floats get_floats(int pack) { return convert_pack<float>(packs[pack].unpack()); }
};

// Corrected two-pass variance: the fragment minus the rounded row mean, with this thread's partial sums.
struct CenteredRow {
  Floats at[PACKS];
  float sum, square_sum;

  static INLINE CenteredRow compute(ThreadContext context, RowFragment<T> row) {
    CenteredRow centered = {};
    Pack<float, 1> total = {};
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      centered.at[p] = row.get_floats(p);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) total.at[0] += centered.at[p].at[c];
    }
    float mean = all_reduce<SumOp, SUBGROUP_SIZE>(context, 0, total).at[0] * (1.0f / LENGTH);
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float deviation = is_in_row(context, p) ? centered.at[p].at[c] - mean : 0.0f;
        centered.at[p].at[c] = deviation;
        centered.sum += deviation;
        centered.square_sum += deviation * deviation;
      }
    }
    return centered;
  }
};

// Computed from `sum` and `square_sum`, reduced over the subgroup.
struct RowStatistics {
  float mean_error;   // rounding error of the mean
  float inverse_std;  // 1 / sqrt(variance + eps)

  static INLINE RowStatistics compute(float sum, float square_sum, float eps) {
    float mean_error = sum * (1.0f / LENGTH), variance = square_sum * (1.0f / LENGTH) - mean_error * mean_error;
    return {mean_error, rsqrt((variance < 0.0f ? 0.0f : variance) + eps)};
  }

  INLINE float normalize(float centered) { return (centered - mean_error) * inverse_std; }
};
