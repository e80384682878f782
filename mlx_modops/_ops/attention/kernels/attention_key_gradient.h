// The key gradient (FOR_KEYS), the value gradient (FOR_VALUES) or both. A key tile iterates over all queries of all
// heads in its grouped-query attention group, so no atomics are needed.
#include "attention.h"

CONSTANT int SCRATCH_FLOATS = COMMON_FLOATS + 4 * PANEL_ROWS;

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* query, GLOBAL const T* key, GLOBAL const T* value,
                GLOBAL const Mask* mask, GLOBAL const float* row_statistics, GLOBAL const T* cotangent,
                GLOBAL T* key_gradient, GLOBAL T* value_gradient) {
  TilePosition tile = TilePosition::create(context, sizes, sizes.key_count.value, false);
  PanelLoaders loaders = PanelLoaders::create(context, query, cotangent);
  SHARED float* panel_statistics = context.scratch + COMMON_FLOATS;
  LeftOperand<KEY_COLUMNS> keys = make_left_operand(tile.read<KEY_COLUMNS, KEY_SIZE>(key));
  LeftOperand<VALUE_COLUMNS> values = make_left_operand(tile.read<VALUE_COLUMNS, VALUE_SIZE>(value));
  RegisterTile<KEY_COLUMNS> key_sums = {};
  RegisterTile<VALUE_COLUMNS> value_sums = {};

  int query_count = sizes.query_count.value, first_query = IS_CAUSAL ? tile.group_first_row : 0;
  for (int head = tile.head * sizes.heads_per_key.value; head < (tile.head + 1) * sizes.heads_per_key.value; ++head) {
    Scorer scorer = Scorer::create(sizes, mask, head);
    PendingLoad<float, 4> pending_statistics;
    // The first iteration only prefetches.
    for (int panel_start = first_query - PANEL_ROWS; panel_start < query_count; panel_start += PANEL_ROWS) {
      if (panel_start >= first_query) {
        group_barrier();
        loaders.commit();
        if (context.local_id < PANEL_ROWS) store(panel_statistics + 4 * context.local_id, pending_statistics.unpack());
        group_barrier();
      }
      int next_start = panel_start + PANEL_ROWS;
      loaders.prefetch(head, next_start, query_count);
      bool has_statistics = context.local_id < min(PANEL_ROWS, query_count - next_start);
      pending_statistics = load_masked<4>(has_statistics, row_statistics,
                                          4 * (unsigned(head) * query_count + next_start + context.local_id), 0.0f);
      if (panel_start < first_query || can_skip_panel(tile, tile.first_row, next_start - 1)) continue;

      Scores scores = tile.compute_dots(context, keys, loaders.key_sized.panel);
      Scores score_gradients = {};
      if (FOR_KEYS) score_gradients = tile.compute_dots(context, values, loaders.value_sized.panel);
      scorer.compute_scores<true>(scores, tile, panel_start);
#pragma unroll
      for (int n = 0; n < PANEL_ROWS / 4; ++n) {
        Pack<float, 4> fields = load_shared<4>(panel_statistics + 4 * tile.get_column(n));
        RowStatistics statistics = {fields.at[0], fields.at[1], fields.at[2], fields.at[3]};
#pragma unroll
        for (int i = 0; i < ROW_BLOCKS; ++i) {
          float weight = statistics.compute_weight(scores.at[i][n / 2][n % 2]);
          float dropout_factor = scorer.get_keep_factor(statistics.seed, tile.get_row(i));
          scores.at[i][n / 2][n % 2] = weight * dropout_factor;
          score_gradients.at[i][n / 2][n % 2] =
              weight * (score_gradients.at[i][n / 2][n % 2] * dropout_factor - statistics.delta);
        }
      }
      if (FOR_VALUES) {
        multiply_add(value_sums, make_left_operand(scores), tile.get_slice(loaders.value_sized.panel), tile.lane);
      }
      if (FOR_KEYS) {
        multiply_add(key_sums, make_left_operand(score_gradients), tile.get_slice(loaders.key_sized.panel), tile.lane);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < ROW_BLOCKS; ++i) {
    if (FOR_KEYS) tile.write<KEY_SIZE>(key_gradient, key_sums, i, sizes.scale);
    if (FOR_VALUES) tile.write<VALUE_SIZE>(value_gradient, value_sums, i, 1.0f);
  }
}
