// The GEMM epilogue of one convolution group: adds the bias, and stores at most STORE_WIDTH channels at a
// time. Rows are pixels, and columns are the group's CHANNELS. The output provides
//   int get_pixel(row)                         -1 for a row that is out of bounds
//   void store_output(index, Pack<float, N>)
#include "gemm.h"

template <class Output, int CHANNELS, int STORE_WIDTH>
struct BiasEpilogue {
  static CONSTANT int WIDTH = 4;
  static CONSTANT int VECTOR_WIDTH = STORE_WIDTH < WIDTH ? STORE_WIDTH : WIDTH;

  Output output;
  int group;
  bool has_bias;
  GLOBAL const T* bias;

  template <class Iterator>
  INLINE void apply(Iterator iterator, unsigned slot, Pack<float, WIDTH> values) {
    MatrixCoord coord = iterator.at(slot);
    int pixel = output.get_pixel(coord.row);
#pragma unroll
    for (int first = 0; first < WIDTH; first += VECTOR_WIDTH) {
      if (pixel < 0 || coord.column + first >= CHANNELS) return;
      int channel = group * CHANNELS + coord.column + first;
      auto biases = load_masked<VECTOR_WIDTH>(has_bias, bias, channel, 0.0f).unpack();
      Pack<float, VECTOR_WIDTH> sums;
#pragma unroll
      for (int i = 0; i < VECTOR_WIDTH; ++i) sums.at[i] = values.at[first + i] + float(biases.at[i]);
      output.store_output(pixel * (GROUPS * CHANNELS) + channel, sums);
    }
  }
};
