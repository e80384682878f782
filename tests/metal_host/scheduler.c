// Runs a kernel's threads on the host as coroutines, one threadgroup at a time. A thread yields only
// at a barrier, so a missing barrier causes a wrong result.

#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

enum { SIMD_WIDTH = 32, MAX_THREADS = 1024, STACK_BYTES = 1 << 17 };
enum { MAX_SHARED_BYTES = 32768, REDZONE_BYTES = 1024, POISON = 0xFF };
enum State { READY, AT_SIMD_BARRIER, AT_GROUP_BARRIER, DONE };

typedef void (*Entry)(void** buffers, unsigned groups_per_row, unsigned group_id, unsigned local_id);

static struct {
  jmp_buf context;  // `swapcontext` would make a system call at every switch
  enum State state;
  void* barrier;  // the return address of the barrier call
  unsigned shuffle_count, shuffle_slots[2];
} threads[MAX_THREADS];

// The extra 17 cache lines map the tops of the stacks to different cache sets.
static char stacks[MAX_THREADS][STACK_BYTES + 17 * 64];
static _Alignas(16) unsigned char shared[REDZONE_BYTES + MAX_SHARED_BYTES + REDZONE_BYTES];
static unsigned shared_bytes, started_count;

static jmp_buf scheduler;
static Entry entry;
static void** buffers;
static unsigned groups_per_row, group_id, local_id;
static const char* error;

static void suspend_thread(enum State state, void* barrier) {
  threads[local_id].state = state;
  threads[local_id].barrier = barrier;
  if (!_setjmp(threads[local_id].context)) _longjmp(scheduler, 1);
}

int host_lane(void) { return local_id % SIMD_WIDTH; }
void* host_shared(void) { return shared + REDZONE_BYTES; }
void host_group_barrier(void) { suspend_thread(AT_GROUP_BARRIER, __builtin_return_address(0)); }
void host_simd_barrier(void) { suspend_thread(AT_SIMD_BARRIER, __builtin_return_address(0)); }

// The slots are double-buffered, so one barrier per shuffle is enough.
unsigned host_shuffle(unsigned value, int lane) {
  if (lane >= SIMD_WIDTH) error = "shuffled from a lane that does not exist";
  unsigned slot = threads[local_id].shuffle_count++ % 2;
  threads[local_id].shuffle_slots[slot] = value;
  suspend_thread(AT_SIMD_BARRIER, __builtin_return_address(0));
  return threads[local_id - host_lane() + lane % SIMD_WIDTH].shuffle_slots[slot];
}

// Clang calls this to round to bfloat, and kernels are linked without its runtime. A float
// returns in the same register; returning __bf16 would compile into a call to this function.
float __truncsfbf2(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  unsigned rounded = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  float result;
  memcpy(&result, &rounded, sizeof result);
  return result;
}

static void run_thread_loop(void) {
  for (;;) {
    suspend_thread(DONE, 0);
    entry(buffers, groups_per_row, group_id, local_id);
  }
}

static void start_thread(void) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = (stack_t){.ss_sp = stacks[local_id], .ss_size = sizeof stacks[local_id]};
  makecontext(&context, run_thread_loop, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume_thread(void) {
  if (!_setjmp(scheduler)) _longjmp(threads[local_id].context, 1);
}

// Wakes `count` threads if all of them are in `state`, at one barrier.
static int release_barrier(unsigned first, unsigned count, enum State state) {
  for (unsigned i = first; i < first + count; ++i) {
    if (threads[i].state != state || threads[i].barrier != threads[first].barrier) return 0;
  }
  for (unsigned i = first; i < first + count; ++i) threads[i].state = READY;
  return 1;
}

// Returns whether every thread finished. Odd-numbered groups schedule their threads in reverse order.
static int run_group(unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    threads[i].state = READY;
    threads[i].shuffle_count = 0;
  }
  for (int has_progress = 1; has_progress;) {
    for (unsigned index = 0; index < count; ++index) {
      local_id = group_id % 2 ? count - 1 - index : index;
      if (threads[local_id].state == READY) resume_thread();
    }
    has_progress = release_barrier(0, count, AT_GROUP_BARRIER);
    for (unsigned first = 0; first + SIMD_WIDTH <= count; first += SIMD_WIDTH) {
      has_progress |= release_barrier(first, SIMD_WIDTH, AT_SIMD_BARRIER);
    }
  }
  return release_barrier(0, count, DONE);
}

static int are_redzones_intact(void) {
  unsigned char common = POISON;
  for (unsigned i = 0; i < REDZONE_BYTES; ++i) common &= shared[i] & shared[REDZONE_BYTES + shared_bytes + i];
  return common == POISON;
}

// Runs a grid of `grid_width` by `grid_height` groups, each with `bytes` of threadgroup memory that are
// initialized to NaN. Returns an error message, or null.
const char* host_dispatch(Entry kernel, void** arguments, unsigned grid_width, unsigned grid_height,
                          unsigned group_size, unsigned bytes) {
  entry = kernel;
  buffers = arguments;
  groups_per_row = grid_width;
  shared_bytes = bytes;
  error = 0;
  for (; started_count < group_size; ++started_count) {
    local_id = started_count;
    start_thread();
  }
  for (group_id = 0; group_id < grid_width * grid_height; ++group_id) {
    memset(shared, POISON, REDZONE_BYTES + bytes + REDZONE_BYTES);
    if (!run_group(group_size)) {
      started_count = 0;
      return "deadlock at a barrier";
    }
    if (!are_redzones_intact()) error = "wrote out of bounds in threadgroup memory";
  }
  return error;
}
