// HoG, second pass: adds up each block's values from the sums of its cells, and normalises them.
//
// BLOCK_LANES threads share a HoG block. Each rescales only the values that it wrote, so a block may have any length.
//
// Grid  (HoG blocks * BLOCK_LANES / THREAD_COUNT, images)
// In    cell_sums (images, cell_rows, cell_columns, cell_length), from hog_cells.
//       terms (term_count, block_length): offsets from the sums of a block's first cell, or -1 for no term.
// Out   (images, block_columns, block_rows, block_length) if is_column_major, else with the rows first.
constexpr int THREAD_COUNT = 256;
constexpr int BLOCK_LANES = 16;

enum Norm { NO_NORM, L1, L1_SQRT, L2, L2_HYS };  // in the order of NORMS

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    hog_blocks(const float* __restrict__ cell_sums, int cell_rows, int cell_columns, int cell_length,
               const long long* __restrict__ terms, int term_count, int block_rows, int block_columns,
               int block_length, int is_column_major, int norm, float first_epsilon, float second_epsilon,
               float squared_epsilon, float* __restrict__ out) {
  const int block_count = block_rows * block_columns, lane = threadIdx.x % BLOCK_LANES;
  const int thread_block = blockIdx.x * (THREAD_COUNT / BLOCK_LANES) + threadIdx.x / BLOCK_LANES;
  const int length = thread_block < block_count ? block_length : 0;  // idle threads still take part in shuffles
  const int block = min(thread_block, block_count - 1), y = block / block_columns, x = block % block_columns;
  const float* sums = cell_sums + (((size_t)blockIdx.y * cell_rows + y) * cell_columns + x) * cell_length;
  const int out_block = is_column_major ? x * block_rows + y : block;
  float* values = out + ((size_t)blockIdx.y * block_count + out_block) * block_length;
  const bool is_l1 = norm == L1 || norm == L1_SQRT;

  float total = 0;
#pragma unroll 1
  for (int index = lane; index < length; index += BLOCK_LANES) {
    float value = 0;
#pragma unroll 4
    for (int term = 0; term < term_count; term++) {
      const long long offset = terms[term * block_length + index];
      value += offset < 0 ? 0.0f : sums[offset];
    }
    values[index] = value;
    total += is_l1 ? value : value * value;
  }
  if (norm == NO_NORM) return;
  total = sum_lanes(total, BLOCK_LANES);
  const float gain = 1 / ((is_l1 ? total : sqrtf(total + squared_epsilon)) + first_epsilon);

  float clip = get_infinity(), second_gain = 1;
  if (norm == L2_HYS) {
    clip = 0.2f;
    total = 0;
#pragma unroll 1
    for (int index = lane; index < length; index += BLOCK_LANES) {
      const float value = fminf(values[index] * gain, clip);
      total += value * value;
    }
    second_gain = 1 / (sqrtf(sum_lanes(total, BLOCK_LANES) + squared_epsilon) + second_epsilon);
  }
#pragma unroll 1
  for (int index = lane; index < length; index += BLOCK_LANES) {
    const float value = fminf(values[index] * gain, clip) * second_gain;
    values[index] = norm == L1_SQRT ? sqrtf(value) : value;
  }
}
