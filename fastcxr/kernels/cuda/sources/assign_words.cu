// Nearest word of each descriptor: label[i] = argmax_j (x_i . c_j - |c_j|^2 / 2), after centring and scaling both.
//
// This is a tiled matrix product whose result is never stored. A block keeps TILE_ROWS descriptors in shared memory and
// streams the words past them. A thread holds 8 descriptors x 5 words of scores in registers, so that 13 loads from
// shared memory feed 160 multiply-adds. Descriptors longer than TILE_LENGTH are processed in chunks.
//
// Grid  (row_count / TILE_ROWS)
// In    x (row_count, length) and mean (length).
//       words (padded_word_count, length padded to TILE_LENGTH): (word - mean) * gain, padded with zeros.
//       half_norms (padded_word_count), infinite for padding. The count is a multiple of TILE_WORDS.
// Out   labels (row_count); equal scores go to the lowest j. *invalid_row is lowered to first_row + i for each row i
//       with NaN, infinity or a value whose square could overflow.
constexpr int THREAD_COUNT = 128;
constexpr int MIN_RESIDENT_BLOCKS = 4;
constexpr int TILE_ROWS = 128;
constexpr int TILE_WORDS = 40;
constexpr int TILE_LENGTH = 64;
constexpr int TILE_QUADS = TILE_LENGTH / 4;
constexpr int ROW_LANES = 4;
constexpr int WORD_LANES = WARP_SIZE / ROW_LANES;
constexpr int THREAD_ROWS = WARP_SIZE / ROW_LANES;  // a warp covers WARP_SIZE rows
constexpr int THREAD_WORDS = TILE_WORDS / WORD_LANES;

typedef float4 TileRow[TILE_QUADS + 1];  // the padding puts consecutive rows in different banks

// Copies a chunk of the block's descriptors to `tile`, with zeros beyond the matrix.
// Returns the first row of the tile in which this thread read an invalid value, or TILE_ROWS.
__device__ inline int load_descriptors(const float* __restrict__ x, int row_count, int length, int chunk_start,
                                       const float* __restrict__ mean, float gain, TileRow* tile) {
  const int tile_column = threadIdx.x % TILE_LENGTH, column = chunk_start + tile_column;
  const float origin = column < length ? mean[column] : 0.0f;
  int invalid_row = TILE_ROWS;
#pragma unroll 16
  for (int k = 0; k < TILE_ROWS * TILE_LENGTH / THREAD_COUNT; k++) {
    const int row = k * (THREAD_COUNT / TILE_LENGTH) + threadIdx.x / TILE_LENGTH;
    const float value = row < row_count && column < length ? (x[(size_t)row * length + column] - origin) * gain : 0.0f;
    if (!(fabsf(value) < 1e15f)) invalid_row = min(invalid_row, row);
    ((float*)tile[row])[tile_column] = value;
  }
  return invalid_row;
}

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, MIN_RESIDENT_BLOCKS)
    assign_words(const float* __restrict__ x, int row_count, int length, const float* __restrict__ mean, float gain,
                 const float4* __restrict__ words, const float* __restrict__ half_norms, int padded_word_count,
                 int* __restrict__ labels, long long first_row, long long* invalid_row) {
  __shared__ TileRow descriptor_tile[TILE_ROWS];
  __shared__ TileRow word_tile[TILE_WORDS];
  const int tile_start = blockIdx.x * TILE_ROWS, chunk_count = divide_up(length, TILE_LENGTH);
  // Bits 1 to 3 of the lane select the words, and the others the rows. Neighbouring lanes then share each load.
  const int lane = threadIdx.x % WARP_SIZE, word_lane = lane / 2 % WORD_LANES;
  const int thread_row = threadIdx.x - lane + lane % 2 + lane / 16 * 2;

  float best_scores[THREAD_ROWS];
  int best_words[THREAD_ROWS] = {};
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; i++) best_scores[i] = -get_infinity();

  for (int first_word = 0; first_word < padded_word_count; first_word += TILE_WORDS) {
    float scores[THREAD_ROWS][THREAD_WORDS];
#pragma unroll
    for (int j = 0; j < THREAD_WORDS; j++) {
      const float half_norm = half_norms[first_word + word_lane + j * WORD_LANES];
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; i++) scores[i][j] = -half_norm;
    }

    for (int chunk = 0; chunk < chunk_count; chunk++) {
      __syncthreads();
      if (first_word == 0 || chunk_count > 1) {
        const int row = load_descriptors(x + (size_t)tile_start * length, row_count - tile_start, length,
                                         chunk * TILE_LENGTH, mean, gain, descriptor_tile);
        if (row < TILE_ROWS) atomicMin(invalid_row, first_row + tile_start + row);
      }
#pragma unroll
      for (int k = 0; k < TILE_WORDS * TILE_QUADS / THREAD_COUNT; k++) {
        const int word = (k * THREAD_COUNT + threadIdx.x) / TILE_QUADS, quad = threadIdx.x % TILE_QUADS;
        word_tile[word][quad] = words[((size_t)(first_word + word) * chunk_count + chunk) * TILE_QUADS + quad];
      }
      __syncthreads();

      const int quad_count = min(TILE_QUADS, divide_up(length - chunk * TILE_LENGTH, 4));
#pragma unroll 2
      for (int quad = 0; quad < quad_count; quad++) {
        float4 word_values[THREAD_WORDS];
#pragma unroll
        for (int j = 0; j < THREAD_WORDS; j++) word_values[j] = word_tile[word_lane + j * WORD_LANES][quad];
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
          const float4 values = descriptor_tile[thread_row + i * ROW_LANES][quad];
#pragma unroll
          for (int j = 0; j < THREAD_WORDS; j++) {
            scores[i][j] += values.x * word_values[j].x;
            scores[i][j] += values.y * word_values[j].y;
            scores[i][j] += values.z * word_values[j].z;
            scores[i][j] += values.w * word_values[j].w;
          }
        }
      }
    }

#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++)
#pragma unroll
      for (int j = 0; j < THREAD_WORDS; j++)
        if (scores[i][j] > best_scores[i]) {
          best_scores[i] = scores[i][j];
          best_words[i] = first_word + word_lane + j * WORD_LANES;
        }
  }

#pragma unroll
  for (int i = 0; i < THREAD_ROWS; i++) {
#pragma unroll
    for (int distance = 2; distance < 2 * WORD_LANES; distance *= 2) {
      const float score = __shfl_xor_sync(ALL_LANES, best_scores[i], distance);
      const int word = __shfl_xor_sync(ALL_LANES, best_words[i], distance);
      if (score > best_scores[i] || (score == best_scores[i] && word < best_words[i])) {
        best_scores[i] = score;
        best_words[i] = word;
      }
    }
    const int row = tile_start + thread_row + i * ROW_LANES;
    if (word_lane == 0 && row < row_count) labels[row] = best_words[i];
  }
}
