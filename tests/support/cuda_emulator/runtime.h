// The interface between an emulated kernel and the scheduler in runtime.cpp.
#pragma once

struct Dimensions {
  unsigned x, y, z;
};
extern Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Launch {
  Dimensions grid;
  unsigned thread_count;
  unsigned dynamic_shared_bytes;
  int is_reversed;  // the order of blocks, warps and lanes
  void** arguments;
};

// Returns an error message, or "". Static shared memory is [static_shared_start, static_shared_stop).
const char* run_grid(const Launch& launch, void (*call_kernel)(void**), char* static_shared_start,
                     char* static_shared_stop);

// `line` identifies the call site, which must be the same for all threads of the block or warp.
void synchronize_block(int line);
unsigned long long exchange_in_warp(unsigned long long value, unsigned source_lane, unsigned mask, int line);

void* get_dynamic_shared();

}  // namespace emulator
