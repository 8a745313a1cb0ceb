// Local binary patterns: bit p = (sum over the point's bilinear taps of weight * (pixel - centre)) >= 0.
//
// Pixels outside the image are 0. Products are rounded before they are added, so the codes equal those of the CPU.
// A thread encodes THREAD_ROWS pixels of one column, which share the loads of the taps.
//
// Grid  (columns * (rows / THREAD_ROWS) / THREAD_COUNT, images)
// In    tap_starts (point_count + 1), taps (tap, 2) as (row, column) offsets, and weights (tap).
// Out   codes of the images' shape, of code_bytes each.
constexpr int THREAD_COUNT = 256;
constexpr int THREAD_ROWS = 4;

enum Method { PLAIN_CODES, MIN_ROTATION, UNIFORM, UNIFORM_WITH_ROTATION };  // in the order of METHODS

// The points of one pixel so far. `bits` holds only the first 32.
struct Pattern {
  unsigned bits;
  int one_count, change_count, rise_index;
  bool last_bit;

  __device__ void append_bit(int point, bool bit) {
    if (point < 32) bits |= (unsigned)bit << point;
    one_count += bit;
    if (point > 0 && bit != last_bit) {
      change_count++;
      if (bit) rise_index = point;
    }
    last_bit = bit;
  }

  // Changes on a circle come in pairs, so the one between the last point and the first need not be counted.
  __device__ unsigned compute_code(int method, int point_count) const {
    if (method == UNIFORM) return change_count > 2 ? point_count + 1 : one_count;
    if (method == UNIFORM_WITH_ROTATION) {
      const int all_ones_code = point_count * (point_count - 1) + 1;
      if (change_count > 2) return all_ones_code + 1;
      if (change_count == 0) return one_count == 0 ? 0 : all_ones_code;
      return 1 + (one_count - 1) * point_count + (rise_index == 0 ? 0 : point_count - rise_index);
    }
    unsigned code = bits, rotated = bits;
#pragma unroll 1
    for (int shift = 1; method == MIN_ROTATION && shift < point_count; shift++) {
      rotated = rotated >> 1 | (rotated & 1) << (point_count - 1);
      code = rotated < code ? rotated : code;
    }
    return code;
  }
};

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    lbp(const Value* __restrict__ images, int rows, int columns, const int* __restrict__ tap_starts,
        const int* __restrict__ taps, const float* __restrict__ weights, int point_count, int method, int code_bytes,
        void* __restrict__ codes) {
  const int task = blockIdx.x * THREAD_COUNT + threadIdx.x, top = task / columns * THREAD_ROWS, x = task % columns;
  if (top >= rows) return;
  const size_t image_start = (size_t)blockIdx.y * rows * columns;
  const Value* image = images + image_start;

  Value centres[THREAD_ROWS];
#pragma unroll
  for (int k = 0; k < THREAD_ROWS; k++) centres[k] = image[min(top + k, rows - 1) * columns + x];

  Pattern patterns[THREAD_ROWS] = {};
#pragma unroll 1
  for (int point = 0; point < point_count; point++) {
    float differences[THREAD_ROWS] = {};
#pragma unroll 1
    for (int tap = tap_starts[point]; tap < tap_starts[point + 1]; tap++) {
      const int tap_top = top + taps[2 * tap], tap_x = x + taps[2 * tap + 1];
      const float weight = weights[tap];
#pragma unroll
      for (int k = 0; k < THREAD_ROWS; k++) {
        const bool is_inside = (unsigned)tap_x < (unsigned)columns && (unsigned)(tap_top + k) < (unsigned)rows;
        const Value pixel = is_inside ? image[(tap_top + k) * columns + tap_x] : Value();
        differences[k] = __fadd_rn(differences[k], __fmul_rn(weight, (float)subtract_pixels(pixel, centres[k])));
      }
    }
#pragma unroll
    for (int k = 0; k < THREAD_ROWS; k++) patterns[k].append_bit(point, differences[k] >= 0);
  }

#pragma unroll
  for (int k = 0; k < THREAD_ROWS; k++) {
    if (top + k >= rows) continue;
    const unsigned code = patterns[k].compute_code(method, point_count);
    const size_t index = image_start + (top + k) * columns + x;
    if (code_bytes == 1) ((unsigned char*)codes)[index] = (unsigned char)code;
    if (code_bytes == 2) ((unsigned short*)codes)[index] = (unsigned short)code;
    if (code_bytes == 4) ((unsigned*)codes)[index] = code;
  }
}
