// The gradient of the scores: softmax * the row's coefficient sum - each class's coefficient.
// A long row is partitioned across thread groups.
#include "loss.h"

struct GradientWriter {
  GLOBAL T* gradient;
  Label label;
  float row_max, softmax_scale, row_cotangent;

  template <int N>
  INLINE void visit(Row row, Classes<N> classes) {
    Pack<float, N> values = convert_pack<float>(classes.scores.unpack()), coefficients = row.get_coefficients(classes);
    int target = label.index - int(classes.index - row.get_offset());
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float scaled_softmax = TAKES_LOGITS ? fast_exp2((values.at[i] - row_max) * LOG2_E) * softmax_scale : 0.0f;
      float coefficient = (IS_DENSE ? coefficients.at[i] : 0.0f) + (i == target ? label.coefficient : 0.0f);
      values.at[i] = TAKES_LOGITS || i == target ? (scaled_softmax - coefficient) * row_cotangent : 0.0f;
    }
    store(gradient + classes.index, convert_pack<T>(values));
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* scores, GLOBAL const Index* targets,
                GLOBAL const Probability* probabilities, GLOBAL const Weight* weight, GLOBAL const Loss* cotangent,
                GLOBAL const float* saved, GLOBAL const float* divisor, GLOBAL T* gradient) {
  unsigned row_index = context.group_id / sizes.partition_count * SUBGROUP_COUNT + get_subgroup_index(context);
  Row row = {sizes, scores, probabilities, weight, row_index};
  if (!row.is_in_range()) return;
  Label label = row.load_label(targets);
  Pack<float, 2> statistics = load_masked<2>(TAKES_LOGITS, saved, 2 * row_index, 0.0f).unpack();
  float row_cotangent = REDUCES ? float(cotangent[0]) / divisor[0] : float(cotangent[row_index]);
  GradientWriter writer = {gradient, label, statistics.at[0], statistics.at[1],
                           label.is_counted ? row_cotangent : 0.0f};
  row.for_each_pack(context, context.group_id % sizes.partition_count, sizes.partition_count.value, writer);
}
