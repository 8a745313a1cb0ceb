// Replaces each row of `tables` by its running sums. A warp takes a row, and scans 32 values at a time by shuffles.
//
// Grid  (row_count * WARP_SIZE / THREAD_COUNT)
constexpr int THREAD_COUNT = 128;
constexpr int RUN_COUNT = 4;  // runs of 32 values whose loads overlap

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    scan_rows(Value* __restrict__ tables, int row_count, int columns) {
  const int row = blockIdx.x * (THREAD_COUNT / WARP_SIZE) + threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  if (row >= row_count) return;
  Value* values = tables + (size_t)row * columns;
  Value carry = 0;
  for (int start = 0; start < columns; start += RUN_COUNT * WARP_SIZE) {
    Value runs[RUN_COUNT];
#pragma unroll
    for (int run = 0; run < RUN_COUNT; run++) {
      const int x = start + run * WARP_SIZE + lane;
      runs[run] = x < columns ? values[x] : 0;
    }
#pragma unroll
    for (int run = 0; run < RUN_COUNT; run++) {
      Value sum = runs[run];
#pragma unroll
      for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        const Value earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane >= distance) sum += earlier;
      }
      const int x = start + run * WARP_SIZE + lane;
      if (x < columns) values[x] = carry + sum;
      carry += __shfl_sync(ALL_LANES, sum, WARP_SIZE - 1);
    }
  }
}
