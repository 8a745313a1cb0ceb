// Upright SURF-64 at one scale, from the integral image. See csrc/surf.pxi for the definition.
//
// A block covers a tile of keypoints in one row of the grid. They share most of their Haar responses, so the block
// pools each sampled column once, vertically, into shared memory. Then 16 threads per keypoint, one for each region,
// pool horizontally and normalise the descriptor together.
//
// Grid    (y_count * x_count / tile_keypoint_count, images)
// In      tables and epsilons from surf_columns, with padding >= 2 * half_side; offsets and weights (20).
//         tile_columns (tile_column_count): the sampled columns, relative to a tile's first keypoint.
//         sample_indices (tile_keypoint_count, 20): the index in tile_columns of each sample.
// Out     keypoint (i along x, j along y) is descriptor first_descriptor + i * y_count + j of its image.
// Shared  4 * (pad_index(tile_column_count) + 1) float4s.
constexpr int THREAD_COUNT = 256;
constexpr int MIN_RESIDENT_BLOCKS = 3;
constexpr int REGION_COUNT = 16;
constexpr int REGION_SAMPLES = 5;

// Returns (u, v, |u|, |v|) of the box around the table entry `centre`.
__device__ inline float4 compute_responses(const unsigned* __restrict__ centre, size_t stride, int half_side) {
  const unsigned* top = centre - half_side * stride;
  const unsigned* bottom = centre + half_side * stride;
  const unsigned left_edge = bottom[-half_side] - top[-half_side];
  const unsigned box = bottom[half_side] - top[half_side] - left_edge;
  const unsigned left_half = bottom[0] - top[0] - left_edge;
  const unsigned upper_half = centre[half_side] - top[half_side] - (centre[-half_side] - top[-half_side]);
  const float u = (float)(int)(box - 2 * left_half), v = (float)(int)(box - 2 * upper_half);
  return make_float4(u, v, fabsf(u), fabsf(v));
}

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, MIN_RESIDENT_BLOCKS)
    surf_descriptors(const unsigned* __restrict__ tables, const float* __restrict__ epsilons, int rows, int columns,
                     int padding, int half_side, const int* __restrict__ offsets, const float* __restrict__ weights,
                     const int* __restrict__ tile_columns, int tile_column_count,
                     const int* __restrict__ sample_indices, int tile_keypoint_count, int first_x, int first_y,
                     int step, int x_count, int y_count, int first_descriptor, int descriptors_per_image,
                     float4* __restrict__ descriptors) {
  extern __shared__ float4 pooled[];  // (region row, column)
  const int pooled_stride = pad_index(tile_column_count) + 1;
  const int y_index = blockIdx.x % y_count, first_keypoint = blockIdx.x / y_count * tile_keypoint_count;
  const int keypoint_count = min(tile_keypoint_count, x_count - first_keypoint);
  const int tile_x = first_x + first_keypoint * step, tile_y = first_y + y_index * step;
  const size_t stride = columns + 2 * padding + 1;
  const unsigned* origin = tables + ((size_t)blockIdx.y * (rows + 2 * padding + 1) + padding) * stride + padding;

  // Further than half_side outside the image, the responses no longer change.
#pragma unroll 1
  for (int task = threadIdx.x; task < 4 * tile_column_count; task += THREAD_COUNT) {
    const int region_row = task / tile_column_count, column = task % tile_column_count;
    const int x = clamp_index(tile_x + tile_columns[column], -half_side, columns + half_side);
    float4 sum = make_float4(0, 0, 0, 0);
#pragma unroll
    for (int k = 0; k < REGION_SAMPLES; k++) {
      const int sample = region_row * REGION_SAMPLES + k;
      const int y = clamp_index(tile_y + offsets[sample], -half_side, rows + half_side);
      add_scaled(sum, weights[sample], compute_responses(origin + (y * (long long)stride + x), stride, half_side));
    }
    pooled[region_row * pooled_stride + pad_index(column)] = sum;
  }
  __syncthreads();

  const int region = threadIdx.x % REGION_COUNT, region_row = region / 4, first_sample = region % 4 * REGION_SAMPLES;
  for (int start = 0; start < keypoint_count; start += THREAD_COUNT / REGION_COUNT) {
    const int thread_keypoint = start + threadIdx.x / REGION_COUNT;
    const int keypoint = min(thread_keypoint, keypoint_count - 1);  // idle threads still take part in shuffles
    float4 sum = make_float4(0, 0, 0, 0);
#pragma unroll
    for (int k = 0; k < REGION_SAMPLES; k++) {
      const int column = sample_indices[keypoint * 4 * REGION_SAMPLES + first_sample + k];
      add_scaled(sum, weights[first_sample + k], pooled[region_row * pooled_stride + pad_index(column)]);
    }
    const float square_sum = sum_lanes(sum.x * sum.x + sum.y * sum.y + sum.z * sum.z + sum.w * sum.w, REGION_COUNT);
    const float gain = 1 / (sqrtf(square_sum) + epsilons[blockIdx.y]);
    const size_t index = (size_t)blockIdx.y * descriptors_per_image + first_descriptor +
                         (first_keypoint + keypoint) * y_count + y_index;
    if (thread_keypoint < keypoint_count)
      descriptors[index * REGION_COUNT + region] = make_float4(sum.x * gain, sum.y * gain, sum.z * gain, sum.w * gain);
  }
}
