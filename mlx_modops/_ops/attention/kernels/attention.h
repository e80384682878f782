// FlashAttention: the score matrix is never materialized. Each SIMD group holds a register tile of queries (or of
// keys), while the other operand streams through shared memory one panel at a time.
// Arrays are (batch * heads, rows, size). KEY_SIZE and VALUE_SIZE are zero-padded to a multiple of 16. A head too wide
// for one SIMD group's registers is split into two SLICES, for two SIMD groups with the same rows.
#include "rng.h"
#include "load.h"
#include "register_tile.h"

CONSTANT int KEY_COLUMNS = ((KEY_SIZE - 1) / (16 * SLICES) + 1) * 16;
CONSTANT int VALUE_COLUMNS = ((VALUE_SIZE - 1) / (16 * SLICES) + 1) * 16;
CONSTANT int TILE_ROWS = THREADS / SIMD_WIDTH / SLICES * REGISTER_TILE_ROWS;
CONSTANT int PANELS_FLOATS = Panel<KEY_COLUMNS>::FLOATS + Panel<VALUE_COLUMNS>::FLOATS;
CONSTANT int COMMON_FLOATS = PANELS_FLOATS + (SLICES - 1) * THREADS / SIMD_WIDTH * REGISTER_TILE_ROWS * PANEL_ROWS;

using Scores = RegisterTile<PANEL_ROWS>;

// The position of a SIMD group's register tile: rows from `first_row` of one head's `row_count`.
struct TilePosition {
  int head, group_first_row, first_row, row_count, lane, slice;

  // Tiles with the most work are scheduled first: with a causal mask, the last queries and the first keys.
  static INLINE TilePosition create(ThreadContext context, Sizes sizes, int row_count, bool is_reversed) {
    int tile_index = context.group_id % sizes.tile_count;
    int group_first_row = (is_reversed ? sizes.tile_count.value - 1 - tile_index : tile_index) * TILE_ROWS;
    int simd_group = int(unsigned(context.local_id) / SIMD_WIDTH), lane = int(unsigned(context.local_id) % SIMD_WIDTH);
    int first_row = group_first_row + simd_group / SLICES * REGISTER_TILE_ROWS;
    return {context.group_id / sizes.tile_count,   group_first_row, first_row, row_count, lane,
            int(unsigned(simd_group) % SLICES)};
  }

  INLINE int get_row(int i) { return first_row + 8 * i + get_lane_row(lane); }
  INLINE bool has_row(int i) { return get_row(i) < row_count; }

  // The row index across all heads. An out-of-range row is clamped to the head's last.
  INLINE int get_global_row(int i) { return head * row_count + min(get_row(i), row_count - 1); }

  // The panel row, which is the score column, of the lane's element `n` in each row of the scores.
  INLINE int get_column(int n) { return n / 2 * 8 + get_lane_column(lane) + n % 2; }

  // Loads the tile in the column order of `multiply_add_transposed`.
  template <int COLUMNS, int SIZE>
  INLINE RegisterTile<COLUMNS> read(GLOBAL const T* array) {
    RegisterTile<COLUMNS> values;
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS; ++i) {
      GLOBAL const T* source = array + get_global_row(i) * SIZE;
#pragma unroll
      for (int n = 0; n < COLUMNS / 4; ++n) {
        int column = slice * COLUMNS + n / 2 * 8 + get_operand_column(lane, n % 2);
        values.at[i][n / 2][n % 2] =
            (SLICES - 1) * COLUMNS + n / 2 * 8 + 8 <= SIZE || column < SIZE ? float(source[column]) : 0.0f;
      }
    }
    return values;
  }

  template <int SIZE, int COLUMNS>
  INLINE void write(GLOBAL T* array, LOCAL RegisterTile<COLUMNS>& values, int i, float factor) {
    GLOBAL T* destination = array + get_global_row(i) * SIZE;
#pragma unroll
    for (int n = 0; n < COLUMNS / 4; n += 2) {
      int column = slice * COLUMNS + get_column(n);
      if (!has_row(i) || column >= SIZE) continue;
      Pack<T, 2> pair = {{T(values.at[i][n / 2][0] * factor), T(values.at[i][n / 2][1] * factor)}};
      if (SIZE % 2 == 0) {
        store(destination + column, pair);
      } else {
        destination[column] = pair.at[0];
        if (column + 1 < SIZE) destination[column + 1] = pair.at[1];
      }
    }
  }

  // Whether this lane writes the statistics of its row.
  INLINE bool is_writer(int i) { return has_row(i) && get_lane_column(lane) == 0 && slice == 0; }

  template <int COLUMNS>
  INLINE Panel<COLUMNS> get_slice(Panel<COLUMNS> panel) {
    return {panel.values + slice * COLUMNS};
  }

  // left * transpose(panel). With two slices, it sums both through shared memory, and has barriers.
  template <int COLUMNS>
  INLINE Scores compute_dots(ThreadContext context, LOCAL LeftOperand<COLUMNS>& left, Panel<COLUMNS> panel) {
    Scores sums = {};
    multiply_add_transposed(sums, left, get_slice(panel), lane);
    if (SLICES == 1) return sums;
    constexpr int PAIR_COUNT = ROW_BLOCKS * PANEL_ROWS / 8;
    SHARED float* exchange = context.scratch + PANELS_FLOATS;
    group_barrier();
#pragma unroll
    for (int n = 0; n < PAIR_COUNT; ++n) {
      LOCAL float* pair = sums.at[n % ROW_BLOCKS][n / ROW_BLOCKS];
      store(exchange + 2 * (n * THREADS + context.local_id), Pack<float, 2>{{pair[0], pair[1]}});
    }
    group_barrier();
#pragma unroll
    for (int n = 0; n < PAIR_COUNT; ++n) {
      Pack<float, 2> other = load_shared<2>(exchange + 2 * (n * THREADS + (context.local_id ^ SIMD_WIDTH)));
      sums.at[n % ROW_BLOCKS][n / ROW_BLOCKS][0] += other.at[0];
      sums.at[n % ROW_BLOCKS][n / ROW_BLOCKS][1] += other.at[1];
    }
    return sums;
  }
};

// Prefetches a thread's packs of a panel into registers, then stores them in shared memory, zero-padded.
template <int COLUMNS, int SIZE>
struct PanelLoader {
  static CONSTANT int ROW_PACKS = SLICES * COLUMNS / WIDTH;
  static CONSTANT int SLOTS = (PANEL_ROWS * ROW_PACKS + THREADS - 1) / THREADS;

  Panel<COLUMNS> panel;
  GLOBAL const T* array;
  unsigned thread_index;
  PendingLoad<T, WIDTH> pending[SLOTS];

  INLINE int get_row(int slot) { return int((thread_index + slot * THREADS) / ROW_PACKS); }
  INLINE int get_column(int slot) { return int((thread_index + slot * THREADS) % ROW_PACKS * WIDTH); }
  INLINE bool is_in_panel(int slot) {
    return (slot + 1) * THREADS <= PANEL_ROWS * ROW_PACKS || get_row(slot) < PANEL_ROWS;
  }

  INLINE void prefetch(unsigned first_row, int row_count) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      bool is_in_bounds =
          is_in_panel(slot) && get_row(slot) < row_count && (SIZE == SLICES * COLUMNS || get_column(slot) < SIZE);
      pending[slot] = load_masked<WIDTH>(is_in_bounds, array, (first_row + get_row(slot)) * SIZE + get_column(slot),
                                         0.0f);
    }
  }

  INLINE void commit() {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      int offset = get_row(slot) * Panel<COLUMNS>::PITCH + get_column(slot);
      if (is_in_panel(slot)) store_operands(panel.values + offset, convert_to_operands(pending[slot]));
    }
  }
};

// Loads keys and values, or queries and cotangents, whose sizes are KEY_SIZE and VALUE_SIZE.
struct PanelLoaders {
  PanelLoader<KEY_COLUMNS, KEY_SIZE> key_sized;
  PanelLoader<VALUE_COLUMNS, VALUE_SIZE> value_sized;

  static INLINE PanelLoaders create(ThreadContext context, GLOBAL const T* key_sized, GLOBAL const T* value_sized) {
    SHARED Operand* first = reinterpret_cast<SHARED Operand*>(context.scratch);
    SHARED Operand* second = first + PANEL_ROWS * Panel<KEY_COLUMNS>::PITCH;
    return {{{first}, key_sized, unsigned(context.local_id), {}},
            {{second}, value_sized, unsigned(context.local_id), {}}};
  }

  // Starts loading the panels at row `panel_start`. Rows past `row_count` are zeros.
  INLINE void prefetch(int head, int panel_start, int row_count) {
    key_sized.prefetch(unsigned(head) * row_count + panel_start, row_count - panel_start);
    value_sized.prefetch(unsigned(head) * row_count + panel_start, row_count - panel_start);
  }

  INLINE void commit() {
    key_sized.commit();
    value_sized.commit();
  }
};

// Scaling, masking and dropout of the scores of one head.
struct Scorer {
  Sizes sizes;
  GLOBAL const Mask* mask;
  int mask_offset;

  static INLINE Scorer create(Sizes sizes, GLOBAL const Mask* mask, int head) {
    int offset = head / sizes.head_count * sizes.mask_sample_stride.value +
                 head % sizes.head_count * sizes.mask_head_stride.value;
    return {sizes, mask, offset};
  }

  INLINE int get_mask_index(int query, int key) {
    return mask_offset + min(query, sizes.query_count.value - 1) * sizes.mask_query_stride.value +
           min(key, sizes.key_count.value - 1) * sizes.mask_key_stride.value;
  }

  INLINE bool is_visible(int query, int key) {
    return query < sizes.query_count.value && key < sizes.key_count.value && (!IS_CAUSAL || key <= query);
  }

  // Converts dot products to scores. These are scaled by LOG2_E for exp2, unless an additive mask might overflow.
  template <bool ROWS_ARE_KEYS>
  INLINE void compute_scores(LOCAL Scores& scores, TilePosition tile, int panel_start) {
    float scale = HAS_ADDITIVE_MASK ? sizes.scale : sizes.scale * LOG2_E;
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS; ++i) {
#pragma unroll
      for (int n = 0; n < PANEL_ROWS / 4; ++n) {
        int row = tile.get_row(i), column = panel_start + tile.get_column(n);
        float bias =
            HAS_MASK ? float(mask[ROWS_ARE_KEYS ? get_mask_index(column, row) : get_mask_index(row, column)]) : 0.0f;
        if (HAS_MASK && !HAS_ADDITIVE_MASK) bias = bias != 0.0f ? 0.0f : -infinity();
        // An explicit fma, so that the forward and backward passes round each score identically.
        scores.at[i][n / 2][n % 2] = fma(scores.at[i][n / 2][n % 2], scale, bias);
      }
    }
    bool is_fully_visible = ROWS_ARE_KEYS ? is_visible(panel_start, tile.first_row + REGISTER_TILE_ROWS - 1) &&
                                                panel_start + PANEL_ROWS <= sizes.query_count.value
                                          : is_visible(tile.first_row, panel_start + PANEL_ROWS - 1);
    if (is_fully_visible) return;
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS; ++i) {
#pragma unroll
      for (int n = 0; n < PANEL_ROWS / 4; ++n) {
        int row = tile.get_row(i), column = panel_start + tile.get_column(n);
        bool is_unmasked = ROWS_ARE_KEYS ? is_visible(column, row) : is_visible(row, column);
        if (!is_unmasked) scores.at[i][n / 2][n % 2] = -infinity();
      }
    }
  }

  INLINE float get_keep_factor(float seed, int key) { return HAS_DROPOUT ? get_dropout_factor(sizes, seed, key)
                                                                         : 1.0f; }
};

INLINE float compute_relative_weight(float score, float row_max) {
  return fast_exp2(HAS_ADDITIVE_MASK ? (score - row_max) * LOG2_E : score - row_max);
}

// The number of keys that the thread group's query tile can attend to.
INLINE int count_visible_keys(TilePosition tile, Sizes sizes) {
  return IS_CAUSAL ? min(sizes.key_count.value, min(tile.group_first_row + TILE_ROWS, tile.row_count))
                   : sizes.key_count.value;
}

// Whether a register tile can skip a fully masked panel. With two slices, it must reach the barriers.
INLINE bool can_skip_panel(TilePosition tile, int first_key, int last_query) {
  return SLICES == 1 && (tile.first_row >= tile.row_count || (IS_CAUSAL && first_key > last_query));
}

// The per-query statistics of the backward pass.
struct RowStatistics {
  float row_max, inverse_sum;
  float delta;  // dot(output, cotangent), D in the FlashAttention paper
  float seed;

  INLINE float compute_weight(float score) { return compute_relative_weight(score, row_max) * inverse_sum; }
};
