// The minimum and maximum of each chunk of each item. NaN counts as positive infinity.
//
// Grid  (chunks, items)
// In    values (items, value_count)
// Out   ranges (items, chunks, 2), to which the kernel can be applied again to merge the chunks.
constexpr int THREAD_COUNT = 512;
constexpr int CHUNK_LENGTH = 262144;

__device__ inline void widen_range(Value& low, Value& high, Value other_low, Value other_high) {
  low = other_low < low ? other_low : low;
  high = other_high > high ? other_high : high;
}

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    value_range(const Value* __restrict__ values, long long value_count, double* __restrict__ ranges) {
  __shared__ Value warp_ranges[THREAD_COUNT / WARP_SIZE][2];
  const long long start = (long long)blockIdx.x * CHUNK_LENGTH;
  const int length = value_count - start < CHUNK_LENGTH ? (int)(value_count - start) : CHUNK_LENGTH;
  const Value* chunk = values + blockIdx.y * value_count + start;

  Value low = get_infinity(), high = -get_infinity();
#pragma unroll 8
  for (int index = threadIdx.x; index < length; index += THREAD_COUNT) {
    const Value value = chunk[index];
    widen_range(low, high, value, value == value ? value : (Value)get_infinity());
  }
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
    const Value other_low = __shfl_xor_sync(ALL_LANES, low, distance);
    const Value other_high = __shfl_xor_sync(ALL_LANES, high, distance);
    widen_range(low, high, other_low, other_high);
  }
  if (threadIdx.x % WARP_SIZE == 0) {
    warp_ranges[threadIdx.x / WARP_SIZE][0] = low;
    warp_ranges[threadIdx.x / WARP_SIZE][1] = high;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < THREAD_COUNT / WARP_SIZE; warp++)
    widen_range(low, high, warp_ranges[warp][0], warp_ranges[warp][1]);
  double* range = ranges + 2 * ((size_t)blockIdx.y * gridDim.x + blockIdx.x);
  range[0] = low;
  range[1] = high;
}
