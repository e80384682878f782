// The input gradient, and each thread group's partial sums of the weight and bias gradients, of shape (groups, 2,
// LENGTH). Row statistics are recomputed from registers, so none are saved.
#include "layer_norm.h"

CONSTANT int SCRATCH_FLOATS = THREADS * WIDTH > ALL_REDUCE_FLOATS ? THREADS * WIDTH : ALL_REDUCE_FLOATS;

// Reduces pack number `pack` over the subgroups through shared memory, and writes it to `destination`.
INLINE void write_partial_sum(ThreadContext context, Floats partial_sum, int pack, GLOBAL float* destination) {
  group_barrier();
  store(context.scratch + context.local_id * WIDTH, partial_sum);
  group_barrier();
  int first_column = pack * SUBGROUP_SIZE * WIDTH;
#pragma unroll 1
  for (int column = context.local_id; column < min(SUBGROUP_SIZE * WIDTH, LENGTH - first_column); column += THREADS) {
    float total = 0.0f;
    for (int subgroup = 0; subgroup < SUBGROUP_COUNT; ++subgroup) total += context.scratch[subgroup * SUBGROUP_SIZE * WIDTH + column];
    destination[first_column + column] = total;
  }
}

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const T* cotangent,
                GLOBAL const Parameter* weight, GLOBAL T* gradient, GLOBAL float* partial_sums) {
  RowFragment<Parameter> weights = RowFragment<Parameter>::fetch(context, weight, 0, HAS_WEIGHT);
  Floats weight_sums[PACKS] = {}, bias_sums[PACKS] = {};
  unsigned row_count = sizes.row_count.value, stride = sizes.stride.value;
  unsigned row = context.group_id * SUBGROUP_COUNT + get_subgroup_index(context);
  RowFragment<T> next_values = RowFragment<T>::fetch(context, input, row, row < row_count);
  RowFragment<T> next_cotangents = RowFragment<T>::fetch(context, cotangent, row, row < row_count);
  for (; row - get_subgroup_index(context) < row_count; row += stride) {
    RowFragment<T> values = next_values, cotangents = next_cotangents;
    next_values = RowFragment<T>::fetch(context, input, row + stride, row + stride < row_count);
    next_cotangents = RowFragment<T>::fetch(context, cotangent, row + stride, row + stride < row_count);
    CenteredRow centered = CenteredRow::compute(context, values);

    Pack<float, 4> sums = {{centered.sum, centered.square_sum, 0.0f, 0.0f}};
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      Floats gradients = cotangents.get_floats(p), scale = weights.get_floats(p);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float scaled = HAS_WEIGHT ? gradients.at[c] * scale.at[c] : gradients.at[c];
        sums.at[2] += scaled;
        sums.at[3] += scaled * centered.at[p].at[c];
      }
    }
    sums = all_reduce<SumOp, SUBGROUP_SIZE>(context, 1, sums);
    if (row >= row_count) continue;

    RowStatistics statistics = RowStatistics::compute(sums.at[0], sums.at[1], sizes.eps);
    float scaled_mean = sums.at[2] * (1.0f / LENGTH);
    float projection = (sums.at[3] * (1.0f / LENGTH) - statistics.mean_error * scaled_mean) * statistics.inverse_std;
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      Floats gradients = cotangents.get_floats(p), scale = weights.get_floats(p);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float normalized = statistics.normalize(centered.at[p].at[c]);
        weight_sums[p].at[c] += gradients.at[c] * normalized;
        bias_sums[p].at[c] += gradients.at[c];
        float scaled = HAS_WEIGHT ? gradients.at[c] * scale.at[c] : gradients.at[c];
        gradients.at[c] = (scaled - scaled_mean - normalized * projection) * statistics.inverse_std;
      }
      if (is_in_row(context, p)) store(gradient + (row * LENGTH + get_column(context, p)), convert_pack<T>(gradients));
    }
  }

  if (!HAS_WEIGHT && !HAS_BIAS) return;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    write_partial_sum(context, weight_sums[p], p, partial_sums + 2 * context.group_id * LENGTH);
    write_partial_sum(context, bias_sums[p], p, partial_sums + (2 * context.group_id + 1) * LENGTH);
  }
}
