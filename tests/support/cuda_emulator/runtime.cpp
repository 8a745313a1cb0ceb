// Runs a CUDA grid on one host thread: one block at a time, with a fiber for each of its threads.
//
// A warp runs until the next block barrier before the next warp starts. With the order reversed too, a missing barrier
// therefore makes some thread read poisoned or stale memory. Compile this file without sanitizers.
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned WARP_SIZE = 32, MAX_THREADS = 1024, STACK_BYTES = 65536;
constexpr unsigned POISON = 0x7ff7f7f7;  // NaN as a float and as a double, and far out of range as an index

enum State { RUNNABLE, AT_BARRIER, AT_SHUFFLE, FINISHED };
typedef void* Context[5];

struct Fiber {
  Context context;
  State state;
  int line;
  unsigned mask;
  unsigned long long offered_value;
};

Fiber fibers[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
unsigned started_count;
Context scheduler;
unsigned long long exchanged_values[WARP_SIZE];
Launch launch;
void (*call_kernel)(void**);
char* dynamic_shared;
char error[200];

// swapcontext would make a system call at each switch. `noipa` keeps callers from assuming that a switch preserves
// globals and registers.
__attribute__((noipa)) void jump_to(Context target) { __builtin_longjmp(target, 1); }

__attribute__((noipa)) void switch_context(Context current, Context target) {
  if (!__builtin_setjmp(current)) jump_to(target);
}

void suspend_fiber(State state, int line) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  fiber.line = line;
  switch_context(fiber.context, scheduler);
}

void run_fiber() {
  for (;;) {
    suspend_fiber(FINISHED, 0);
    call_kernel(launch.arguments);
  }
}

__attribute__((noipa)) void start_fiber(unsigned thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK_BYTES - 64 * (thread % 64)};  // varied, to spread over cache sets
  makecontext(&context, run_fiber, 0);
  threadIdx = {thread, 0, 0};
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

unsigned apply_order(unsigned index, unsigned count) { return launch.is_reversed ? count - 1 - index : index; }

// Returns whether threads first .. first + count - 1 are all at the same point, and sets `error` otherwise.
bool check_convergence(unsigned first, unsigned count) {
  for (unsigned thread = first; thread < first + count; thread++) {
    if (fibers[thread].state == fibers[first].state && fibers[thread].line == fibers[first].line) continue;
    snprintf(error, sizeof error, "divergent barrier or shuffle: thread %u is at line %d, and thread %u at line %d",
             first, fibers[first].line, thread, fibers[thread].line);
    return false;
  }
  return true;
}

// Runs a warp until it reaches a block barrier or the end of the kernel.
bool run_warp(unsigned first) {
  for (;;) {
    for (unsigned index = 0; index < WARP_SIZE; index++) {
      threadIdx.x = first + apply_order(index, WARP_SIZE);
      switch_context(scheduler, fibers[threadIdx.x].context);
    }
    if (!check_convergence(first, WARP_SIZE)) return false;
    if (fibers[first].state != AT_SHUFFLE) return true;
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
      exchanged_values[lane] = fibers[first + lane].offered_value;
      if (fibers[first + lane].mask == ~0u) continue;
      snprintf(error, sizeof error, "the shuffle at line %d has a partial mask", fibers[first].line);
      return false;
    }
  }
}

bool run_block() {
  const unsigned warp_count = launch.thread_count / WARP_SIZE;
  do {
    for (unsigned index = 0; index < warp_count; index++)
      if (!run_warp(WARP_SIZE * apply_order(index, warp_count))) return false;
    if (!check_convergence(0, launch.thread_count)) return false;
  } while (fibers[0].state != FINISHED);
  return true;
}

void poison_memory(char* start, char* stop) {
  for (; start + sizeof POISON <= stop; start += sizeof POISON) __builtin_memcpy(start, &POISON, sizeof POISON);
}

}  // namespace

const char* run_grid(const Launch& new_launch, void (*new_call_kernel)(void**), char* static_shared_start,
                     char* static_shared_stop) {
  launch = new_launch;
  call_kernel = new_call_kernel;
  gridDim = launch.grid;
  blockDim = {launch.thread_count, 1, 1};
  error[0] = 0;
  for (; started_count < launch.thread_count; started_count++) start_fiber(started_count);
  dynamic_shared = (char*)malloc(launch.dynamic_shared_bytes);  // of the exact size, for AddressSanitizer

  const unsigned block_count = gridDim.x * gridDim.y * gridDim.z;
  for (unsigned index = 0; index < block_count && !error[0]; index++) {
    const unsigned block = apply_order(index, block_count);
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    poison_memory(static_shared_start, static_shared_stop);
    poison_memory(dynamic_shared, dynamic_shared + launch.dynamic_shared_bytes);
    if (!run_block()) started_count = 0;  // some fibers are in the middle of the kernel
  }
  free(dynamic_shared);
  return error;
}

void synchronize_block(int line) { suspend_fiber(AT_BARRIER, line); }

unsigned long long exchange_in_warp(unsigned long long value, unsigned source_lane, unsigned mask, int line) {
  fibers[threadIdx.x].offered_value = value;
  fibers[threadIdx.x].mask = mask;
  suspend_fiber(AT_SHUFFLE, line);
  return exchanged_values[source_lane % WARP_SIZE];
}

void* get_dynamic_shared() { return dynamic_shared; }

}  // namespace emulator
