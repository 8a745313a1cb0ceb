// Integral image, first pass: tables[y, x] = sum of image[:y, x - 1], and zero for x = 0. scan_rows completes it.
//
// Grid  ((columns + 1) / THREAD_COUNT, images)
// Out   tables (images, rows + 1, columns + 1): int64 for integers, else float64.
constexpr int THREAD_COUNT = 128;

typedef decltype(Value() + 0LL) Promoted;  // long long for every integer type
__device__ inline long long widen(long long value) { return value; }
__device__ inline double widen(double value) { return value; }
typedef decltype(widen(Promoted())) Sum;

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    integral_columns(const Value* __restrict__ images, int rows, int columns, Sum* __restrict__ tables) {
  const int x = blockIdx.x * THREAD_COUNT + threadIdx.x, stride = columns + 1;
  if (x >= stride) return;
  const Value* pixels = images + (size_t)blockIdx.y * rows * columns + max(x - 1, 0);
  Sum* sums = tables + (size_t)blockIdx.y * (rows + 1) * stride + x;
  Sum sum = 0;
  sums[0] = 0;
#pragma unroll 8
  for (int y = 0; y < rows; y++) {
    sum += pixels[y * columns];
    sums[(y + 1) * stride] = x > 0 ? sum : 0;
  }
}
