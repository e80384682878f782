// Cross entropy in one pass, by online softmax. Without TAKES_LOGITS, the scores are log-probabilities.
// Each row saves its maximum, and its coefficient sum divided by sum(exp(score - maximum)).
// With REDUCES, `losses` receives each thread group's partial sums of the losses and of the mean's divisor.
#include "loss.h"

// Online softmax state. Sums are relative to the running maximum, so a large common offset loses no precision.
// `weighted_deficit` is sum(coefficient * (row_max - score)).
struct OnlineSoftmax {
  float row_max, exp_sum, coefficient_sum, weighted_deficit;

  INLINE void update_max(float new_max) {
    exp_sum *= fast_exp2((row_max - new_max) * LOG2_E);
    if (IS_DENSE && coefficient_sum != 0.0f) weighted_deficit += (new_max - row_max) * coefficient_sum;
    row_max = new_max;
  }

  template <int N>
  INLINE void visit(Row row, Classes<N> classes) {
    Pack<float, N> scores = convert_pack<float>(classes.scores.unpack()), coefficients = row.get_coefficients(classes);
    float new_max = row_max;
#pragma unroll
    for (int i = 0; i < N; ++i) new_max = fmax(new_max, scores.at[i]);
    update_max(new_max);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      exp_sum += fast_exp2((scores.at[i] - row_max) * LOG2_E);
      if (!IS_DENSE) continue;
      coefficient_sum += coefficients.at[i];
      weighted_deficit += coefficients.at[i] * (row_max - scores.at[i]);
    }
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* scores, GLOBAL const Index* targets,
                GLOBAL const Probability* probabilities, GLOBAL const Weight* weight, GLOBAL Loss* losses,
                GLOBAL float* saved) {
  Pack<float, 2> totals = {};
  Row row = {sizes, scores, probabilities, weight,
             unsigned(context.group_id * SUBGROUP_COUNT + get_subgroup_index(context))};
  for (; row.row_index - get_subgroup_index(context) < unsigned(sizes.row_count.value); row.row_index += sizes.stride.value) {
    Label label = row.load_label(targets);
    float score = label.index < 0 ? 0.0f : float(scores[row.get_offset() + label.index]);
    float loss = -label.coefficient * score;
    if (TAKES_LOGITS) {
      OnlineSoftmax state = {LOWEST, 0.0f, 0.0f, 0.0f};
      row.for_each_pack(context, 0, 1, state);
      state.update_max(all_reduce<MaxOp, SUBGROUP_SIZE>(context, 0, Pack<float, 1>{{state.row_max}}).at[0]);
      Pack<float, 4> reduced = {{state.exp_sum, state.coefficient_sum, state.weighted_deficit, 0.0f}};
      if (IS_DENSE) reduced = all_reduce<SumOp, SUBGROUP_SIZE>(context, 1, reduced);
      else reduced.at[0] = all_reduce<SumOp, SUBGROUP_SIZE>(context, 1, Pack<float, 1>{{state.exp_sum}}).at[0];

      float coefficient_sum = reduced.at[1] + label.coefficient;
      loss = coefficient_sum * log(reduced.at[0]) + reduced.at[2];
      if (!HAS_PROBABILITIES) loss += label.coefficient * (state.row_max - score);
      if (get_subgroup_lane(context) == 0 && row.is_in_range()) {
        store(saved + 2 * row.row_index, Pack<float, 2>{{state.row_max, coefficient_sum / reduced.at[0]}});
      }
    }
    if (get_subgroup_lane(context) != 0 || !row.is_in_range()) continue;
    loss = label.is_counted ? loss : 0.0f;
    if (!REDUCES) losses[row.row_index] = Loss(loss);
    totals.at[0] += loss;
    totals.at[1] += label.count;
  }
  if (!REDUCES) return;
  totals = all_reduce<SumOp, THREADS>(context, 0, totals);
  if (context.local_id == 0) store(losses + 2 * context.group_id, convert_pack<Loss>(totals));
}
