// The squared distance of each descriptor to its word. A warp takes a descriptor.
//
// Grid  (row_count * WARP_SIZE / THREAD_COUNT)
constexpr int THREAD_COUNT = 256;

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    word_distances(const float* __restrict__ x, int row_count, int length, const float* __restrict__ words,
                   const int* __restrict__ labels, float* __restrict__ distances) {
  const int row = blockIdx.x * (THREAD_COUNT / WARP_SIZE) + threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  if (row >= row_count) return;
  const float* descriptor = x + (size_t)row * length;
  const float* word = words + (size_t)labels[row] * length;
  float sum = 0;
  for (int column = lane; column < length; column += WARP_SIZE) {
    const float difference = descriptor[column] - word[column];
    sum += difference * difference;
  }
  sum = sum_lanes(sum);
  if (lane == 0) distances[row] = sum;
}
