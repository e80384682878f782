// The query gradient, and the `RowStatistics` that the key gradient kernel reads.
// With FOR_MASK, the gradient of an additive mask instead, accumulated with atomics.
#include "attention.h"

CONSTANT int SCRATCH_FLOATS = COMMON_FLOATS;

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* query, GLOBAL const T* key, GLOBAL const T* value,
                GLOBAL const Mask* mask, GLOBAL const unsigned* seeds, GLOBAL const T* output,
                GLOBAL const float* saved, GLOBAL const T* cotangent, GLOBAL T* gradient,
                GLOBAL float* statistics_or_mask_gradient) {
  TilePosition tile = TilePosition::create(context, sizes, sizes.query_count.value, true);
  Scorer scorer = Scorer::create(sizes, mask, tile.head);
  PanelLoaders loaders = PanelLoaders::create(context, key, value);
  int key_head = tile.head / sizes.heads_per_key, key_count = count_visible_keys(tile, sizes);

  float deltas[ROW_BLOCKS] = {};
  TilePosition sliced = tile;
#pragma unroll
  for (sliced.slice = 0; sliced.slice < SLICES; ++sliced.slice) {
    RegisterTile<VALUE_COLUMNS> output_tile = sliced.read<VALUE_COLUMNS, VALUE_SIZE>(output);
    RegisterTile<VALUE_COLUMNS> cotangent_tile = sliced.read<VALUE_COLUMNS, VALUE_SIZE>(cotangent);
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS; ++i) {
#pragma unroll
      for (int n = 0; n < VALUE_COLUMNS / 4; ++n) {
        deltas[i] += output_tile.at[i][n / 2][n % 2] * cotangent_tile.at[i][n / 2][n % 2];
      }
    }
  }
  LeftOperand<VALUE_COLUMNS> cotangents = make_left_operand(tile.read<VALUE_COLUMNS, VALUE_SIZE>(cotangent));

  RowStatistics row_statistics[ROW_BLOCKS];
#pragma unroll
  for (int i = 0; i < ROW_BLOCKS; ++i) {
    Pack<float, 2> saved_pair = load<2>(saved, 2 * tile.get_global_row(i));
    RowStatistics statistics = {saved_pair.at[0], saved_pair.at[1], reduce_row_sum(deltas[i], tile.lane),
                                HAS_DROPOUT ? load_seed(seeds, tile.get_global_row(i)) : 0.0f};
    row_statistics[i] = statistics;
    if (!FOR_MASK && tile.is_writer(i)) {
      Pack<float, 4> fields = {{statistics.row_max, statistics.inverse_sum, statistics.delta, statistics.seed}};
      store(statistics_or_mask_gradient + 4 * tile.get_global_row(i), fields);
    }
  }

  loaders.prefetch(key_head, 0, sizes.key_count.value);
  LeftOperand<KEY_COLUMNS> queries = make_left_operand(tile.read<KEY_COLUMNS, KEY_SIZE>(query));

  RegisterTile<KEY_COLUMNS> accumulators = {};
  for (int panel_start = 0; panel_start < key_count; panel_start += PANEL_ROWS) {
    group_barrier();
    loaders.commit();
    group_barrier();
    if (panel_start + PANEL_ROWS < key_count) {
      loaders.prefetch(key_head, panel_start + PANEL_ROWS, sizes.key_count.value);
    }
    if (can_skip_panel(tile, panel_start, tile.first_row + REGISTER_TILE_ROWS - 1)) continue;

    Scores scores = tile.compute_dots(context, queries, loaders.key_sized.panel);
    Scores weight_gradients = tile.compute_dots(context, cotangents, loaders.value_sized.panel);
    scorer.compute_scores<false>(scores, tile, panel_start);
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS; ++i) {
#pragma unroll
      for (int n = 0; n < PANEL_ROWS / 4; ++n) {
        int key_index = panel_start + tile.get_column(n);
        float centered_gradient =
            weight_gradients.at[i][n / 2][n % 2] * scorer.get_keep_factor(row_statistics[i].seed, key_index) -
            row_statistics[i].delta;
        float score_gradient = row_statistics[i].compute_weight(scores.at[i][n / 2][n % 2]) * centered_gradient;
        scores.at[i][n / 2][n % 2] = score_gradient;
        if (FOR_MASK && tile.slice == 0 && scorer.is_visible(tile.get_row(i), key_index)) {
          atomic_add(statistics_or_mask_gradient + scorer.get_mask_index(tile.get_row(i), key_index), score_gradient);
        }
      }
    }
    if (!FOR_MASK) {
      multiply_add(accumulators, make_left_operand(scores), tile.get_slice(loaders.key_sized.panel), tile.lane);
    }
  }
#pragma unroll
  for (int i = 0; !FOR_MASK && i < ROW_BLOCKS; ++i) tile.write<KEY_SIZE>(gradient, accumulators, i, sizes.scale);
}
