// Applies a functor elementwise to one strided array or, with IS_BINARY, to two. Each thread computes one pack of the
// row-major result, which is (samples, pixels, channels).

CONSTANT int SCRATCH_FLOATS = 1;

INLINE bool is_dense(Sizes sizes, StridedArray<T> source) {
  return source.is_dense(sizes.channels.value, sizes.sample_size.value, sizes.element_count.value);
}

// The element at row-major `index`.
INLINE T load_element(Sizes sizes, StridedArray<T> source, int index) {
  return *source.get_address(index / sizes.sample_size, index % sizes.sample_size / sizes.channels,
                             index % sizes.channels);
}

INLINE Pack<T, WIDTH> load_pack(Sizes sizes, StridedArray<T> source, bool predicate, int index) {
  if (!predicate || is_dense(sizes, source)) return load_masked<WIDTH>(predicate, source.array, index, 0.0f).unpack();
  int channel = index % sizes.channels;
  if (channel + WIDTH <= sizes.channels.value) {
    return source.load_channels<WIDTH>(index / sizes.sample_size, index % sizes.sample_size / sizes.channels, channel)
        .unpack();
  }
  Pack<T, WIDTH> pack;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) pack.at[i] = load_element(sizes, source, index + i);
  return pack;
}

// Transposes the pack indices of each block, so that COALESCE_WIDTH consecutive threads load the same channels of
// different pixels. The last, partial block keeps its order.
INLINE int transpose_pack_index(Sizes sizes, int pack) {
  int block_offset = pack % sizes.block_packs, block_start = pack - block_offset;
  if (sizes.element_count.value / WIDTH - block_start < sizes.block_packs.value) return pack;
  return block_start + block_offset % COALESCE_WIDTH * (sizes.block_packs.value / COALESCE_WIDTH) +
         block_offset / COALESCE_WIDTH;
}

template <class Functor>
INLINE void map_pack(Functor functor, int index, Pack<T, WIDTH> first_pack, Pack<T, WIDTH> second_pack,
                     GLOBAL T* result) {
  Pack<float, WIDTH> values = convert_pack<float>(first_pack), second_values = convert_pack<float>(second_pack);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) values.at[i] = functor.apply(index + i, values.at[i], second_values.at[i]);
  store(result + index, convert_pack<T>(values));
}

// `functor.apply(index, first, second)` computes one element of the result.
template <class Functor>
INLINE void map_elements(ThreadContext context, Sizes sizes, Functor functor, StridedArray<T> first,
                         StridedArray<T> second, GLOBAL T* result) {
  int index = context.global_id * WIDTH;
  if (sizes.element_count.value - index < WIDTH) {
#pragma unroll 1
    for (; index < sizes.element_count.value; ++index) {
      float second_value = IS_BINARY ? float(load_element(sizes, second, index)) : 0.0f;
      result[index] = T(functor.apply(index, float(load_element(sizes, first, index)), second_value));
    }
  } else if (is_dense(sizes, first) && (!IS_BINARY || is_dense(sizes, second))) {
    PendingLoad<T, WIDTH> first_pack = load_masked<WIDTH>(true, first.array, index, 0.0f);
    PendingLoad<T, WIDTH> second_pack = load_masked<WIDTH>(IS_BINARY, second.array, index, 0.0f);
    map_pack(functor, index, first_pack.unpack(), second_pack.unpack(), result);
  } else {
    index = transpose_pack_index(sizes, context.global_id) * WIDTH;
    Pack<T, WIDTH> first_pack = load_pack(sizes, first, true, index);
    map_pack(functor, index, first_pack, load_pack(sizes, second, IS_BINARY, index), result);
  }
}
