// The forward pass, by online softmax: the accumulators are rescaled whenever the row maximum increases.
// Each query saves its row maximum and 1 / row sum separately, because a log-sum-exp would lose the row sum beside a
// large additive mask.
#include "attention.h"

CONSTANT int SCRATCH_FLOATS = COMMON_FLOATS;

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* query, GLOBAL const T* key, GLOBAL const T* value,
                GLOBAL const Mask* mask, GLOBAL const unsigned* seeds, GLOBAL T* output, GLOBAL float* saved) {
  TilePosition tile = TilePosition::create(context, sizes, sizes.query_count.value, true);
  Scorer scorer = Scorer::create(sizes, mask, tile.head);
  PanelLoaders loaders = PanelLoaders::create(context, key, value);
  int key_head = tile.head / sizes.heads_per_key, key_count = count_visible_keys(tile, sizes);
  loaders.prefetch(key_head, 0, sizes.key_count.value);

  LeftOperand<KEY_COLUMNS> queries = make_left_operand(tile.read<KEY_COLUMNS, KEY_SIZE>(query));
  RegisterTile<VALUE_COLUMNS> accumulators = {};
  float row_max[ROW_BLOCKS], exp_sum[ROW_BLOCKS] = {}, seed[ROW_BLOCKS];
#pragma unroll
  for (int i = 0; i < ROW_BLOCKS; ++i) {
    row_max[i] = LOWEST;
    seed[i] = HAS_DROPOUT ? load_seed(seeds, tile.get_global_row(i)) : 0.0f;
  }

  for (int panel_start = 0; panel_start < key_count; panel_start += PANEL_ROWS) {
    group_barrier();
    loaders.commit();
    group_barrier();
    if (panel_start + PANEL_ROWS < key_count) {
      loaders.prefetch(key_head, panel_start + PANEL_ROWS, sizes.key_count.value);
    }
    if (can_skip_panel(tile, panel_start, tile.first_row + REGISTER_TILE_ROWS - 1)) continue;

    Scores scores = tile.compute_dots(context, queries, loaders.key_sized.panel);
    scorer.compute_scores<false>(scores, tile, panel_start);
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS; ++i) {
      float new_max = row_max[i];
#pragma unroll
      for (int n = 0; n < PANEL_ROWS / 4; ++n) new_max = fmax(new_max, scores.at[i][n / 2][n % 2]);
      new_max = reduce_row_max(new_max, tile.lane);
      float rescale = compute_relative_weight(row_max[i], new_max);
      row_max[i] = new_max;
      exp_sum[i] *= rescale;
#pragma unroll
      for (int n = 0; n < VALUE_COLUMNS / 4; ++n) accumulators.at[i][n / 2][n % 2] *= rescale;
#pragma unroll
      for (int n = 0; n < PANEL_ROWS / 4; ++n) {
        float weight = compute_relative_weight(scores.at[i][n / 2][n % 2], new_max);
        exp_sum[i] += weight;
        scores.at[i][n / 2][n % 2] = weight * scorer.get_keep_factor(seed[i], panel_start + tile.get_column(n));
      }
    }
    multiply_add(accumulators, make_left_operand(scores), tile.get_slice(loaders.value_sized.panel), tile.lane);
  }

#pragma unroll
  for (int i = 0; i < ROW_BLOCKS; ++i) {
    float total_exp_sum = reduce_row_sum(exp_sum[i], tile.lane);
    float inverse_sum = total_exp_sum == 0.0f ? 0.0f : 1.0f / total_exp_sum;  // a fully masked query gives zeros
    tile.write<VALUE_SIZE>(output, accumulators, i, inverse_sum);
    if (tile.is_writer(i)) {
      store(saved + 2 * tile.get_global_row(i), Pack<float, 2>{{row_max[i], inverse_sum}});
    }
  }
}
