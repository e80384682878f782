// Splits the argmax of a window across SPLIT_COUNT threads.
#include "argmax.h"

CONSTANT int ITEMS_PER_GROUP = THREADS / SPLIT_COUNT;
CONSTANT int SCRATCH_FLOATS = SPLIT_COUNT > 1 ? 2 * THREADS * WIDTH : 1;

// A thread's output pack (`item`) and its partition of the window. Excess threads repeat the last item.
struct WindowSplit {
  int item, split_index;
  bool is_writer;

  static INLINE WindowSplit create(ThreadContext context, Size item_count) {
    if (SPLIT_COUNT == 1) return {context.global_id, 0, true};
    int unclamped_item = context.group_id * ITEMS_PER_GROUP + context.local_id % ITEMS_PER_GROUP;
    int split_index = context.local_id / ITEMS_PER_GROUP;
    bool is_writer = split_index == 0 && unclamped_item < item_count.value;
    return {min(unclamped_item, item_count.value - 1), split_index, is_writer};
  }

  INLINE void merge(ThreadContext context, LOCAL RunningArgmax& running_argmax) {
    reduce_argmax(context, context.local_id % ITEMS_PER_GROUP, ITEMS_PER_GROUP, split_index, SPLIT_COUNT,
                  running_argmax);
  }
};
