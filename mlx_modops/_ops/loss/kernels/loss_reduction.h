// One thread group reduces the partial sums of the losses and of the mean's divisor, in a deterministic order.
#include "subgroup.h"
#include "load.h"

CONSTANT int SCRATCH_FLOATS = ALL_REDUCE_FLOATS;

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const float* partial_sums, GLOBAL Loss* loss,
                GLOBAL float* divisor) {
  Pack<float, 2> totals = {};
#pragma unroll 4
  for (int group = context.local_id; group < sizes.group_count.value; group += THREADS) {
    Pack<float, 2> partial = load<2>(partial_sums, 2 * group);
    totals.at[0] += partial.at[0];
    totals.at[1] += partial.at[1];
  }
  totals = all_reduce<SumOp, SUBGROUP_SIZE>(context, 0, totals);
  float total_count = IS_MEAN ? totals.at[1] : 1.0f;
  if (context.local_id == 0) loss[0] = Loss(totals.at[0] / total_count);
  if (context.local_id < DIVISOR_COPIES) divisor[context.local_id] = total_count;
}
