// SURF's integral image, first pass, with `padding` replicated pixels on each side. scan_rows completes it.
//
// The sums are 32-bit integers that wrap around. A Haar response fits, so it is exact however large the image. As in
// csrc/inputs.pxi, floats become fixed point, with the most bits for which a box of this half_side does not overflow.
//
// Grid  ((columns + 2 * padding + 1) / THREAD_COUNT, images)
// In    ranges (images, 2) from value_range, or null for integers.
// Out   tables (images, rows + 2 * padding + 1, columns + 2 * padding + 1), with zeros in the first row and column.
//       epsilons (images): FLOAT_EPSILON of the white level, in the units of the table.
constexpr int THREAD_COUNT = 128;

__device__ inline unsigned to_fixed_point(unsigned char pixel, double, double) { return pixel; }
__device__ inline unsigned to_fixed_point(unsigned short pixel, double, double) { return pixel; }
__device__ inline unsigned to_fixed_point(float pixel, double origin, double gain) {
  return (unsigned)((pixel - (float)origin) * (float)gain + 0.5f);
}
__device__ inline unsigned to_fixed_point(double pixel, double origin, double gain) {
  return (unsigned)((pixel - origin) * gain + 0.5);
}

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    surf_columns(const Value* __restrict__ images, int rows, int columns, float white,
                 const double* __restrict__ ranges, int half_side, int padding, unsigned* __restrict__ tables,
                 float* __restrict__ epsilons) {
  const int x = blockIdx.x * THREAD_COUNT + threadIdx.x;
  const int stride = columns + 2 * padding + 1, padded_rows = rows + 2 * padding;
  if (x >= stride) return;

  double origin = 0, gain = 1;
  if (ranges != nullptr) {
    origin = ranges[2 * blockIdx.y];
    const double span = fmax(ranges[2 * blockIdx.y + 1] - origin, 1e-20);
    gain = ldexp(1.0, ilogb(((1 << 30) - 4096) / (span * half_side * half_side)));
  }
  if (x == 0) epsilons[blockIdx.y] = (float)(FLOAT_EPSILON * gain * white);

  const Value* pixels = images + (size_t)blockIdx.y * rows * columns + clamp_index(x - 1 - padding, 0, columns - 1);
  unsigned* sums = tables + (size_t)blockIdx.y * (padded_rows + 1) * stride + x;
  unsigned sum = 0;
  sums[0] = 0;
#pragma unroll 8
  for (int y = 0; y < padded_rows; y++) {
    sum += to_fixed_point(pixels[clamp_index(y - padding, 0, rows - 1) * columns], origin, gain);
    sums[(size_t)(y + 1) * stride] = x > 0 ? sum : 0;
  }
}
