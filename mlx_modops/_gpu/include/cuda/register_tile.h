// Register tile products on CUDA's tensor cores.

static_assert(__CUDA_ARCH__ >= 800, "attention needs the matrix instructions of an Ampere GPU");

CONSTANT int ROW_SHUFFLE_MASK = 2;
CONSTANT bool IS_FLOAT32 = sizeof(Operand) == 4;
CONSTANT int FRAGMENT_K = IS_FLOAT32 ? 8 : 16;

INLINE int get_lane_row(int lane) { return lane / 4; }
INLINE int get_lane_column(int lane) { return lane % 4 * 2; }

// A TF32 `mma` expects a lane's two values four columns apart. Any order of K is valid, so the left operand of
// `multiply_add_transposed` is loaded in that order, and `multiply_add` permutes the panel's rows instead.
INLINE int get_operand_column(int lane, int element) {
  return IS_FLOAT32 ? lane % 4 + 4 * element : get_lane_column(lane) + element;
}

template <int COLUMNS>
struct LeftOperand {
  Fragment fragments[COLUMNS / FRAGMENT_K];
};

INLINE unsigned pack_word(float, const float (&pair)[2], int element) {
  return __float_as_uint(float(convert_to_operand(pair[element])));
}

INLINE unsigned pack_word(Half, const float (&pair)[2], int) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair[1]), "f"(pair[0]));
  return word;
}

INLINE unsigned pack_word(BFloat, const float (&pair)[2], int) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair[1]), "f"(pair[0]));
  return word;
}

template <int COLUMNS>
INLINE LeftOperand<COLUMNS> make_left_operand(RegisterTile<COLUMNS> tile) {
  LeftOperand<COLUMNS> left;
#pragma unroll
  for (int k = 0; k < COLUMNS / FRAGMENT_K; ++k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      left.fragments[k].words[i] = pack_word(T(), tile.at[i % 2][IS_FLOAT32 ? k : 2 * k + i / 2], i / 2);
    }
  }
  return left;
}

// The low bits that `mma` truncates from a float32 operand, as a float.
INLINE unsigned get_residual(unsigned word) {
  return __float_as_uint(__uint_as_float(word) - __uint_as_float(word & 0xffffe000u));
}

// If TF32 is not allowed, two more products restore the operands' low bits (3xTF32).
template <int COLUMNS>
INLINE void multiply_add_block(RegisterTile<COLUMNS>& sums, int j, Fragment left, unsigned b0, unsigned b1) {
  float tile[4] = {sums.at[0][j][0], sums.at[0][j][1], sums.at[1][j][0], sums.at[1][j][1]};
  if constexpr (!USES_MMA) {
    Fragment residual;
#pragma unroll
    for (int i = 0; i < 4; ++i) residual.words[i] = get_residual(left.words[i]);
    // `mma` truncates its accumulator, so the three products start from zero and are added afterwards.
    float product[4] = {};
    mma(T(), product, residual, b0, b1);
    mma(T(), product, left, get_residual(b0), get_residual(b1));
    mma(T(), product, left, b0, b1);
#pragma unroll
    for (int i = 0; i < 4; ++i) tile[i] += product[i];
  } else {
    mma(T(), tile, left, b0, b1);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums.at[i / 2][j][i % 2] = tile[i];
}

template <int PITCH, bool IS_K_BY_MN>
struct PanelLayout {
  static constexpr bool ROWS_ARE_K = IS_K_BY_MN;
  static INLINE int at(int mn, int k) { return ROWS_ARE_K ? k * PITCH + mn : mn * PITCH + k; }
};

template <class Layout, int COLUMNS, int K>
INLINE void multiply_add_blocks(RegisterTile<COLUMNS>& sums, const LeftOperand<K>& left, const Operand* panel,
                                int lane) {
#pragma unroll
  for (int k = 0; k < K / FRAGMENT_K; ++k) {
#pragma unroll
    for (int j = 0; j < COLUMNS / 16; ++j) {
      const Operand* source = panel + Layout::at(16 * j, FRAGMENT_K * k);
      Fragment right;
      if constexpr (IS_FLOAT32 && Layout::ROWS_ARE_K) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          int offset = Layout::at(i / 2 * 8 + get_lane_row(lane), get_lane_column(lane) + i % 2);
          right.words[i] = __float_as_uint(source[offset]);
        }
      } else {
        right = load_fragment<Layout, false>(source, lane);
      }
      multiply_add_block(sums, 2 * j, left.fragments[k], right.words[0], right.words[1]);
      multiply_add_block(sums, 2 * j + 1, left.fragments[k], right.words[2], right.words[3]);
    }
  }
}

template <int COLUMNS>
INLINE void multiply_add_transposed(RegisterTile<PANEL_ROWS>& sums, const LeftOperand<COLUMNS>& left,
                                    Panel<COLUMNS> panel, int lane) {
  multiply_add_blocks<PanelLayout<Panel<COLUMNS>::PITCH, false>>(sums, left, panel.values, lane);
}

template <int COLUMNS>
INLINE void multiply_add(RegisterTile<COLUMNS>& sums, LeftOperand<PANEL_ROWS> left, Panel<COLUMNS> panel, int lane) {
  multiply_add_blocks<PanelLayout<Panel<COLUMNS>::PITCH, true>>(sums, left, panel.values, lane);
}
