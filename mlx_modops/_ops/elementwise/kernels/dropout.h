// Dropout, which is also its own gradient. Each block of SAMPLES_PER_SEED random samples uses one seed.
// With BY_CHANNEL, the array is (samples, ..., channels), and each channel has one random sample.
// With IS_TRANSPOSED, it is (samples, pixels, channels), and the RNG counter runs over pixels fastest.
#include "rng.h"
#include "pointwise.h"

struct DropoutFunctor {
  Sizes sizes;
  GLOBAL const unsigned* seeds;

  INLINE int get_rng_counter(int index) {
    int sample = index / sizes.sample_size, channel = index % sizes.channels;
    if (BY_CHANNEL) return sample * sizes.channels.value + channel;
    if (!IS_TRANSPOSED) return index;
    return sample * sizes.sample_size.value + channel * sizes.pixels.value + index % sizes.sample_size / sizes.channels;
  }

  INLINE float apply(int index, float value, float) {
    unsigned counter = get_rng_counter(index);
    return value * get_dropout_factor(sizes, load_seed(seeds, counter / SAMPLES_PER_SEED),
                                      int(counter % SAMPLES_PER_SEED));
  }
};

INLINE void run(ThreadContext context, Sizes sizes, StridedArray<T> input, GLOBAL const unsigned* seeds,
                GLOBAL T* result) {
  map_elements(context, sizes, DropoutFunctor{sizes, seeds}, input, input, result);
}
