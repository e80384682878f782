// Implicit GEMM with split-K: one thread group computes one output tile, from operands that loaders gather.
// The result has M rows and N columns, and K is the reduction axis.
//
// The group is SIMD_GROUPS_M by SIMD_GROUPS_N SIMD groups, each with SIMD_ROWS by SIMD_COLUMNS accumulators
// in registers. Each step of the main loop stages TILE_K elements of K in shared memory.
//
// A thread accesses a matrix in numbered *slots*, each WIDTH elements of one row. An *iterator* gives the
// row and column of any slot, so a loader or epilogue can prefetch. Adjacent lanes are adjacent in a row,
// for aligned runs of Iterator::COLUMNS, and all lanes process each slot together.
//
// A *loader* has two phases, so that its loads overlap the previous step's multiplication:
//   Pending start_load(iterator, slot)    issues the loads; out-of-bounds elements are zero
//   finish_load(Pending)                  returns the values, as Pack<float> or PendingLoad<T>
// An *epilogue* writes the result:
//   void apply(iterator, slot, Pack<float, WIDTH>)
#include "dialect/matrix.h"

CONSTANT int TILE_ROWS = SIMD_GROUPS_M * SIMD_ROWS;
CONSTANT int TILE_COLUMNS = SIMD_GROUPS_N * SIMD_COLUMNS;
CONSTANT int TILE_K = TILE_K_BYTES / int(sizeof(Operand));

// One step of an operand in shared memory: MN_SIZE by TILE_K, in the orientation of its loader's matrix.
// Rows are padded to avoid bank conflicts.
template <int MN_SIZE, bool IS_K_BY_MN>
struct Panel {
  static CONSTANT bool ROWS_ARE_K = IS_K_BY_MN;
  static CONSTANT int ROWS = ROWS_ARE_K ? TILE_K : MN_SIZE;
  static CONSTANT int COLUMNS = ROWS_ARE_K ? MN_SIZE : TILE_K;
  static CONSTANT int PITCH = COLUMNS + (ROWS_ARE_K ? 8 : 16 / int(sizeof(Operand)));
  static CONSTANT int FLOATS = ROWS * PITCH * int(sizeof(Operand)) / 4;

  static INLINE int at(int mn, int k) { return ROWS_ARE_K ? k * PITCH + mn : mn * PITCH + k; }
};

using LeftPanel = Panel<TILE_ROWS, LEFT_ROWS_ARE_K != 0>;
using RightPanel = Panel<TILE_COLUMNS, RIGHT_ROWS_ARE_K != 0>;

// The epilogue reuses that memory to stage the accumulators, 16 rows of each SIMD group at a time.
CONSTANT int STAGING_PITCH = SIMD_COLUMNS + (SIMD_COLUMNS < 64 ? 8 : 0);  // padded if it fits
CONSTANT int STAGING_FLOATS = 16 * STAGING_PITCH * (THREADS / SIMD_WIDTH);
CONSTANT int PANEL_FLOATS = LeftPanel::FLOATS + RightPanel::FLOATS;
CONSTANT int SCRATCH_FLOATS = PANEL_FLOATS > STAGING_FLOATS ? PANEL_FLOATS : STAGING_FLOATS;

struct MatrixCoord {
  int row, column;
};

// Iterates over an operand, one panel per step. K may consist of SEGMENTS segments of `segment_size`
// elements, which the steps then interleave.
template <class Layout, int WIDTH, int SEGMENTS>
struct PanelIterator {
  static CONSTANT int COLUMNS = Layout::COLUMNS;
  static CONSTANT int PACKS = Layout::ROWS * COLUMNS / WIDTH;
  static CONSTANT int SLOTS_PER_STEP = (PACKS + THREADS - 1) / THREADS;

  unsigned local_id;
  int first_mn, first_step, segment_size;

  INLINE bool is_idle() { return PACKS < THREADS && local_id >= unsigned(PACKS); }

  // Tile and group sizes are powers of two, so these sums never carry from column to row.
  INLINE MatrixCoord get_panel_coord(unsigned pass) {
    constexpr unsigned ROW_PACKS = COLUMNS / WIDTH;
    unsigned row = local_id / ROW_PACKS;
    // Swizzle: two rows of four packs are stored at once, and avoid bank conflicts if four rows apart.
    if (ROW_PACKS == 4) row = (row & ~7u) | (row & 1) << 2 | (row & 6) >> 1;
    return {int(row + pass * THREADS / ROW_PACKS),
            int(local_id % ROW_PACKS + pass * THREADS % ROW_PACKS) * WIDTH};
  }

  INLINE MatrixCoord at(unsigned slot) {
    unsigned step = first_step + slot / SLOTS_PER_STEP;
    int k = int(step % SEGMENTS * segment_size + step / SEGMENTS * TILE_K);
    MatrixCoord coord = get_panel_coord(slot % SLOTS_PER_STEP);
    return {coord.row + (Layout::ROWS_ARE_K ? k : first_mn),
            coord.column + (Layout::ROWS_ARE_K ? first_mn : k)};
  }
};

// Iterates over a SIMD group's accumulators in row-major order.
template <int WIDTH>
struct AccumulatorIterator {
  static CONSTANT int COLUMNS = SIMD_COLUMNS;
  static CONSTANT int ROWS_PER_SLOT = SIMD_WIDTH * WIDTH / COLUMNS;

  unsigned local_id;
  int top, left;

  INLINE MatrixCoord get_local_coord(unsigned slot) {
    unsigned first = local_id % SIMD_WIDTH * WIDTH;
    return {int(first / COLUMNS + slot * ROWS_PER_SLOT), int(first % COLUMNS)};
  }

  INLINE MatrixCoord at(unsigned slot) {
    return {top + get_local_coord(slot).row, left + get_local_coord(slot).column};
  }
};

// One thread's part of the copy of a panel: from the loader, through registers, to shared memory.
template <class Loader, class Layout, int SEGMENTS>
struct PanelCopy {
  using Iterator = PanelIterator<Layout, Loader::WIDTH, SEGMENTS>;

  Loader loader;
  Iterator iterator;
  typename Loader::Pending pending[Iterator::SLOTS_PER_STEP];
  Operands<Loader::WIDTH> operands[Iterator::SLOTS_PER_STEP];

  INLINE void start_load(unsigned step) {
    if (iterator.is_idle()) return;
#pragma unroll
    for (int pass = 0; pass < Iterator::SLOTS_PER_STEP; ++pass) {
      pending[pass] = loader.start_load(iterator, step * Iterator::SLOTS_PER_STEP + pass);
    }
  }

  INLINE void finish_load() {
    if (iterator.is_idle()) return;
#pragma unroll
    for (int pass = 0; pass < Iterator::SLOTS_PER_STEP; ++pass) {
      operands[pass] = convert_to_operands(loader.finish_load(pending[pass]));
    }
  }

  INLINE void store_panel(SHARED Operand* panel) {
    if (iterator.is_idle()) return;
#pragma unroll
    for (int pass = 0; pass < Iterator::SLOTS_PER_STEP; ++pass) {
      MatrixCoord coord = iterator.get_panel_coord(pass);
      store_operands(panel + coord.row * Layout::PITCH + coord.column, operands[pass]);
    }
  }
};

// A thread group's output tile: its origin, its index in the batch of matrices, and its split-K index.
struct Tile {
  int top, left, matrix, split;
};

INLINE Tile get_output_tile(ThreadContext context, Sizes sizes) {
  int row_block = context.group_id / sizes.tiles_n;
  int split_row = row_block / sizes.batch_size;
  return {split_row % sizes.tiles_m * TILE_ROWS, context.group_id % sizes.tiles_n * TILE_COLUMNS,
          row_block % sizes.batch_size, split_row / sizes.tiles_m};
}

template <class Epilogue>
INLINE void run_epilogue(ThreadContext context, LOCAL Accumulators& accumulators, int top, int left,
                         Epilogue epilogue) {
  using Iterator = AccumulatorIterator<Epilogue::WIDTH>;
  constexpr int SLOTS_PER_BLOCK = 16 / Iterator::ROWS_PER_SLOT;
  Iterator iterator = {unsigned(context.local_id), top, left};
  SHARED float* rows = context.scratch + iterator.local_id / SIMD_WIDTH * 16 * STAGING_PITCH;
#pragma unroll
  for (int row_block = 0; row_block < SIMD_ROWS / 16; ++row_block) {
    store_row_block(accumulators, row_block, rows, STAGING_PITCH, int(iterator.local_id % SIMD_WIDTH));
    simd_barrier();
#pragma unroll 1
    for (int slot = 0; slot < SLOTS_PER_BLOCK; ++slot) {
      MatrixCoord coord = iterator.get_local_coord(slot);
      epilogue.apply(iterator, row_block * SLOTS_PER_BLOCK + slot,
                     load_shared<Epilogue::WIDTH>(rows + coord.row * STAGING_PITCH + coord.column));
    }
    simd_barrier();
  }
}

// The software-pipelined main loop over the tile's split of K, which has `reduction_size` elements.
template <int SEGMENTS, class LeftLoader, class RightLoader, class Epilogue>
INLINE void run_gemm(ThreadContext context, Sizes sizes, Tile tile, int reduction_size, LeftLoader left,
                     RightLoader right, Epilogue epilogue) {
  unsigned local_id = unsigned(context.local_id);
  int simd_top = int(local_id / SIMD_WIDTH / SIMD_GROUPS_N) * SIMD_ROWS;
  int simd_left = int(local_id / SIMD_WIDTH % SIMD_GROUPS_N) * SIMD_COLUMNS;
  SHARED Operand* left_panel = reinterpret_cast<SHARED Operand*>(context.scratch);
  SHARED Operand* right_panel = left_panel + LeftPanel::ROWS * LeftPanel::PITCH;

  int total_steps = (reduction_size - 1) / TILE_K + 1;
  int steps_per_split = (total_steps - 1) / sizes.splits + 1;
  int first_step = tile.split * steps_per_split;
  int step_count = min(steps_per_split, total_steps - first_step);
  int segment_size = reduction_size / SEGMENTS;
  PanelCopy<LeftLoader, LeftPanel, SEGMENTS> left_copy = {left, {local_id, tile.top, first_step, segment_size}};
  PanelCopy<RightLoader, RightPanel, SEGMENTS> right_copy = {right, {local_id, tile.left, first_step, segment_size}};
  SHARED const Operand* a = left_panel + LeftPanel::at(simd_top, 0);
  SHARED const Operand* b = right_panel + RightPanel::at(simd_left, 0);

  Accumulators accumulators;
  clear_accumulators(accumulators);
  if (step_count > 0) {
    left_copy.start_load(0);
    right_copy.start_load(0);
    left_copy.finish_load();
    right_copy.finish_load();
    for (int step = 1;; ++step) {
      left_copy.store_panel(left_panel);
      right_copy.store_panel(right_panel);
      group_barrier();
      if (step == step_count) break;
      // No branch separates the loads from the multiplication, so the compiler can interleave them.
      left_copy.start_load(step);
      right_copy.start_load(step);
      multiply_accumulate<TILE_K, LeftPanel, RightPanel>(accumulators, a, b, int(local_id % SIMD_WIDTH));
      left_copy.finish_load();
      right_copy.finish_load();
      group_barrier();
    }
    multiply_accumulate<TILE_K, LeftPanel, RightPanel>(accumulators, a, b, int(local_id % SIMD_WIDTH));
    group_barrier();
  }
  run_epilogue(context, accumulators, tile.top + simd_top, tile.left + simd_left, epilogue);
}

// The loader of a row-major matrix in device memory: `rows` by COLUMNS, with leading dimension PITCH.
template <int COLUMNS, int PITCH, int LOAD_WIDTH>
struct MatrixLoader {
  static CONSTANT int WIDTH = LOAD_WIDTH;
  using Pending = PendingLoad<T, WIDTH>;

  GLOBAL const T* elements;
  int rows;

  template <class Iterator>
  INLINE Pending start_load(Iterator iterator, unsigned slot) {
    MatrixCoord coord = iterator.at(slot);
    bool is_in_bounds = coord.row < rows && coord.column < COLUMNS;
    return load_masked<WIDTH>(is_in_bounds, elements, unsigned(coord.row) * PITCH + coord.column, 0.0f);
  }

  INLINE Pending finish_load(Pending pending) { return pending; }
};
