// Padding along three axes or, if IS_ADJOINT, its gradient, which sums the copies of each position.
// Both are gathers. A thread handles PACKS_PER_THREAD packs of WIDTH channels.
#include "coordinate.h"

CONSTANT int SCRATCH_FLOATS = 1;
CONSTANT int FILL = 0, REFLECT = 1, REPLICATE = 2, CIRCULAR = 3;

struct Range {
  int first, end;
};

// One axis, before and after padding. `low` may be negative.
struct AxisPadding {
  int length, padded_length, low;

  static INLINE AxisPadding create(Size in, Size out, Size low) {
    return {IS_ADJOINT ? out.value : in.value, IS_ADJOINT ? in.value : out.value, low.value};
  }

  // The source of `position`; if IS_ADJOINT, its copy in the interior. It may be out of bounds.
  INLINE unsigned get_source(int position) {
    if (IS_ADJOINT) return position + low;
    int index = position - low, last = length - 1;
    if (MODE == REFLECT) return index < 0 ? -index : index > last ? last - (index - last) : index;
    if (MODE == REPLICATE) return max(0, min(index, last));
    if (MODE == CIRCULAR) return index < 0 ? index + length : index > last ? index - length : index;
    return index;
  }

  // The copies of `position` in a region: 0 is the interior, 1 the low and 2 the high padding.
  INLINE Range get_copies(int position, int region) {
    int last = length - 1;
    unsigned interior = unsigned(position) + low, copy = interior;
    if (region > 0 && MODE == REPLICATE) {
      if (region == 1) return {0, position == 0 ? min(low, padded_length) : 0};
      return {position == last ? max(0, int(interior + 1)) : padded_length, padded_length};
    }
    if (region > 0 && MODE == REFLECT) {
      if (position == (region == 1 ? 0 : last)) return {0, 0};
      copy = region == 1 ? interior - 2u * position : interior + 2u * (last - position);
    }
    if (region > 0 && MODE == CIRCULAR) copy = region == 1 ? interior - length : interior + length;
    return copy < unsigned(padded_length) ? Range{int(copy), int(copy) + 1} : Range{0, 0};
  }

  // Whether the padding holds any copy of `position`.
  INLINE bool has_copies(int position) {
    Range before = get_copies(position, 1), after = get_copies(position, 2);
    return before.first < before.end || after.first < after.end;
  }
};

struct PaddingGather {
  Sizes sizes;
  AxisPadding z_axis, y_axis, x_axis;
  GLOBAL const T* input;

  INLINE Coordinate get_coordinate(int pack_index) {
    return unravel_index(pack_index / sizes.packs, sizes.out_depth, sizes.out_height, sizes.out_width);
  }

  INLINE PendingLoad<T, WIDTH> load_input(int pack_index, unsigned z, unsigned y, unsigned x, float fill_value) {
    unsigned depth = sizes.depth.value, height = sizes.height.value, width = sizes.width.value;
    unsigned pixel = ((get_coordinate(pack_index).batch * depth + z) * height + y) * width + x;
    unsigned index = (pixel * sizes.packs.value + pack_index % sizes.packs) * WIDTH;
    return load_masked<WIDTH>(z < depth && y < height && x < width, input, index, fill_value);
  }

  INLINE Pack<T, WIDTH> sum_copies(int pack_index) {
    Coordinate pixel = get_coordinate(pack_index);
    Pack<float, WIDTH> sums = fill_pack<float, WIDTH>(0.0f);
#pragma unroll 1
    for (int region_z = 0; region_z < 3; ++region_z) {
      for (int z = z_axis.get_copies(pixel.z, region_z).first; z < z_axis.get_copies(pixel.z, region_z).end;
           ++z) {
#pragma unroll 1
        for (int region_y = 0; region_y < 3; ++region_y) {
          for (int y = y_axis.get_copies(pixel.y, region_y).first;
               y < y_axis.get_copies(pixel.y, region_y).end; ++y) {
            accumulate_row(sums, pack_index, z, y);
          }
        }
      }
    }
    return convert_pack<T>(sums);
  }

  INLINE void accumulate_row(LOCAL Pack<float, WIDTH>& sums, int pack_index, int z, int y) {
#pragma unroll
    for (int region = 0; region < 3; ++region) {
      Range range = x_axis.get_copies(get_coordinate(pack_index).x, region);
      for (int x = range.first; x < range.end; ++x) {
        Pack<T, WIDTH> values = load_input(pack_index, z, y, x, 0.0f).unpack();
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) sums.at[i] += float(values.at[i]);
      }
    }
  }
};

INLINE void run(ThreadContext context, Sizes sizes, GLOBAL const T* input, GLOBAL const float* fill, GLOBAL T* output) {
  PaddingGather padding = {sizes, AxisPadding::create(sizes.depth, sizes.out_depth, sizes.low_z),
                           AxisPadding::create(sizes.height, sizes.out_height, sizes.low_y),
                           AxisPadding::create(sizes.width, sizes.out_width, sizes.low_x), input};
  unsigned first = unsigned(context.group_id) * (PACKS_PER_THREAD * THREADS) + context.local_id;
  unsigned pack_count = sizes.pack_count.value, reduction_mask = 0;

  PendingLoad<T, WIDTH> packs[PACKS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < PACKS_PER_THREAD; ++i) {
    int pack_index = int(min(first + i * THREADS, pack_count - 1));
    Coordinate pixel = padding.get_coordinate(pack_index);
    packs[i] =
        padding.load_input(pack_index, padding.z_axis.get_source(pixel.z),
                           padding.y_axis.get_source(pixel.y), padding.x_axis.get_source(pixel.x), fill[0]);
    if (IS_ADJOINT && MODE != FILL &&
        (padding.z_axis.has_copies(pixel.z) || padding.y_axis.has_copies(pixel.y) ||
         padding.x_axis.has_copies(pixel.x))) {
      reduction_mask |= 1u << i;
    }
  }
#pragma unroll
  for (int i = 0; i < PACKS_PER_THREAD; ++i) {
    unsigned pack_index = first + i * THREADS;
    if (pack_index < pack_count && !(reduction_mask >> i & 1)) {
      store(output + pack_index * WIDTH, packs[i].unpack());
    }
  }
#pragma unroll 1
  for (unsigned pack_index = first; reduction_mask != 0 && pack_index < pack_count;
       pack_index += THREADS, reduction_mask >>= 1) {
    if (reduction_mask & 1) store(output + pack_index * WIDTH, padding.sum_copies(int(pack_index)));
  }
}
