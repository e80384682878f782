// Register tile products on Metal. Its specification does not define which lane holds which element: this
// fragment layout is the one that MLX's own kernels rely on, and the kernel self-test verifies it.

CONSTANT int ROW_SHUFFLE_MASK = 8;

INLINE int get_lane_row(int lane) { return (lane >> 2 & 4) | (lane >> 1 & 3); }
INLINE int get_lane_column(int lane) { return (lane >> 1 & 4) | (lane << 1 & 2); }
INLINE int get_operand_column(int lane, int element) { return get_lane_column(lane) + element; }

INLINE simdgroup_float8x8 make_block(float first, float second) {
  simdgroup_float8x8 block;
  block.thread_elements()[0] = first;
  block.thread_elements()[1] = second;
  return block;
}

template <int COLUMNS>
struct LeftOperand {
  simdgroup_float8x8 blocks[COLUMNS / 8];
};

template <int COLUMNS>
INLINE LeftOperand<COLUMNS> make_left_operand(RegisterTile<COLUMNS> tile) {
  LeftOperand<COLUMNS> left;
#pragma unroll
  for (int k = 0; k < COLUMNS / 8; ++k) left.blocks[k] = make_block(tile.at[0][k][0], tile.at[0][k][1]);
  return left;
}

template <bool TRANSPOSED, int COLUMNS, int K>
INLINE void multiply_add_blocks(thread RegisterTile<COLUMNS>& sums, thread LeftOperand<K>& left,
                                threadgroup const float* right, int pitch) {
#pragma unroll
  for (int j = 0; j < COLUMNS / 8; ++j) {
    simdgroup_float8x8 block = make_block(sums.at[0][j][0], sums.at[0][j][1]);
#pragma unroll
    for (int k = 0; k < K / 8; ++k) {
      int offset = 8 * (TRANSPOSED ? j * pitch + k : k * pitch + j);
      simdgroup_multiply_accumulate(block, left.blocks[k], load_block<TRANSPOSED>(right + offset, pitch), block);
    }
    sums.at[0][j][0] = block.thread_elements()[0];
    sums.at[0][j][1] = block.thread_elements()[1];
  }
}

template <int COLUMNS>
INLINE void multiply_add_transposed(thread RegisterTile<PANEL_ROWS>& sums, thread LeftOperand<COLUMNS>& left,
                                    Panel<COLUMNS> panel, int lane) {
  multiply_add_blocks<true>(sums, left, panel.values, Panel<COLUMNS>::PITCH);
}

template <int COLUMNS>
INLINE void multiply_add(thread RegisterTile<COLUMNS>& sums, LeftOperand<PANEL_ROWS> left, Panel<COLUMNS> panel,
                         int lane) {
  multiply_add_blocks<false>(sums, left, panel.values, Panel<COLUMNS>::PITCH);
}
