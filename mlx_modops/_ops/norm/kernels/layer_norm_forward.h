#include "layer_norm.h"

CONSTANT int SCRATCH_FLOATS = ALL_REDUCE_FLOATS;

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const Parameter* weight,
                GLOBAL const Parameter* bias, GLOBAL T* output) {
  RowFragment<Parameter> weights = RowFragment<Parameter>::fetch(context, weight, 0, HAS_WEIGHT);
  RowFragment<Parameter> biases = RowFragment<Parameter>::fetch(context, bias, 0, HAS_BIAS);
  unsigned row_count = sizes.row_count.value, stride = sizes.stride.value;
  unsigned row = context.group_id * SUBGROUP_COUNT + get_subgroup_index(context);
  RowFragment<T> next_values = RowFragment<T>::fetch(context, input, row, row < row_count);
  for (; row - get_subgroup_index(context) < row_count; row += stride) {
    RowFragment<T> values = next_values;
    next_values = RowFragment<T>::fetch(context, input, row + stride, row + stride < row_count);
    CenteredRow centered = CenteredRow::compute(context, values);
    Pack<float, 2> sums = all_reduce<SumOp, SUBGROUP_SIZE>(context, 1,
                                                           Pack<float, 2>{{centered.sum, centered.square_sum}});
    RowStatistics statistics = RowStatistics::compute(sums.at[0], sums.at[1], sizes.eps);
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      Floats result, scale = weights.get_floats(p), shift = biases.get_floats(p);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float normalized = statistics.normalize(centered.at[p].at[c]);
        result.at[c] = (HAS_WEIGHT ? normalized * scale.at[c] : normalized) + shift.at[c];
      }
      if (row < row_count && is_in_row(context, p)) {
        store(output + (row * LENGTH + get_column(context, p)), convert_pack<T>(result));
      }
    }
  }
}
