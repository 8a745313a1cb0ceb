// Separable resampling: out = F_y . image . F_x^T / white.
//
// A block makes a tile of 4 output rows. It filters the tile's input columns vertically into shared memory, where a
// float4 holds one column of all 4 rows, and then horizontally. As on the CPU, a filter adds weighted differences to
// its centre sample, so a flat region stays exactly flat.
//
// Grid    (column tiles * row tiles, images)
// In      *_first, *_centre (outputs) and *_weights (taps, outputs), from `compute_triangle_taps`.
//         is_aligned: every row of every image starts at a multiple of 4 pixels in memory.
// Shared  pad_index(the input columns of a tile, extended to multiples of 4) float4s.
constexpr int THREAD_COUNT = 256;
constexpr int MIN_RESIDENT_BLOCKS = sizeof(Value) <= 2 ? 3 : 1;
constexpr int TILE_ROWS = 4;

// Adjacent pixels that one instruction loads.
template <int LENGTH>
struct alignas(LENGTH * sizeof(Value) < 16 ? LENGTH * sizeof(Value) : 16) PixelRun {
  Value pixels[LENGTH];
};

struct AxisFilter {
  const int *first, *centre;
  const float* weights;
  int tap_count, output_count;
};

// Filters the columns left .. right - 1 for the output rows from `top`. A thread takes RUN_LENGTH columns at a time.
template <int RUN_LENGTH>
__device__ inline void filter_vertically(const Value* __restrict__ image, int columns, int left, int right, int top,
                                         AxisFilter filter, float4* filtered) {
  typedef PixelRun<RUN_LENGTH> Run;
#pragma unroll 1
  for (int x = left + RUN_LENGTH * threadIdx.x; x < right; x += RUN_LENGTH * THREAD_COUNT) {
    int ys[TILE_ROWS], offsets[TILE_ROWS];
    Run centres[TILE_ROWS];
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row++) {
      ys[row] = min(top + row, filter.output_count - 1);
      offsets[row] = filter.first[ys[row]] * columns + x;
      centres[row] = *(const Run*)(image + filter.centre[ys[row]] * columns + x);
    }
    float sums[TILE_ROWS][RUN_LENGTH] = {};
#pragma unroll 1
    for (int tap = 0; tap < filter.tap_count; tap++)
#pragma unroll
      for (int row = 0; row < TILE_ROWS; row++) {
        const Run run = *(const Run*)(image + (offsets[row] + tap * columns));
        const float weight = filter.weights[tap * filter.output_count + ys[row]];
#pragma unroll
        for (int k = 0; k < RUN_LENGTH; k++)
          sums[row][k] += weight * (float)subtract_pixels(run.pixels[k], centres[row].pixels[k]);
      }
#pragma unroll
    for (int k = 0; k < RUN_LENGTH; k++)
      filtered[pad_index(x - left + k)] =
          make_float4((float)centres[0].pixels[k] + sums[0][k], (float)centres[1].pixels[k] + sums[1][k],
                      (float)centres[2].pixels[k] + sums[2][k], (float)centres[3].pixels[k] + sums[3][k]);
  }
}

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, MIN_RESIDENT_BLOCKS)
    resize(const Value* __restrict__ images, int rows, int columns, int is_aligned, float white,
           const int* __restrict__ y_first, const int* __restrict__ y_centre, const float* __restrict__ y_weights,
           int y_tap_count, const int* __restrict__ x_first, const int* __restrict__ x_centre,
           const float* __restrict__ x_weights, int x_tap_count, int tile_columns, int out_rows, int out_columns,
           float* __restrict__ out) {
  extern __shared__ float4 filtered[];
  const int tiles_per_row = divide_up(out_columns, tile_columns);
  const int top = blockIdx.x / tiles_per_row * TILE_ROWS;
  const int out_start = blockIdx.x % tiles_per_row * tile_columns;
  const int out_stop = min(out_start + tile_columns, out_columns);
  const int left = x_first[out_start] / 4 * 4, right = x_first[out_stop - 1] + x_tap_count;
  const Value* image = images + (size_t)blockIdx.y * rows * columns;

  const AxisFilter y_filter = {y_first, y_centre, y_weights, y_tap_count, out_rows};
  if (is_aligned)
    filter_vertically<4>(image, columns, left, right, top, y_filter, filtered);
  else
    filter_vertically<1>(image, columns, left, right, top, y_filter, filtered);
  __syncthreads();

  float* out_tile = out + ((size_t)blockIdx.y * out_rows + top) * out_columns;
#pragma unroll 1
  for (int x = out_start + threadIdx.x; x < out_stop; x += THREAD_COUNT) {
    const float4 centre = filtered[pad_index(x_centre[x] - left)];
    const int first = x_first[x] - left;
    float4 sum = make_float4(0, 0, 0, 0);
#pragma unroll 2
    for (int tap = 0; tap < x_tap_count; tap++) {
      const float4 column = filtered[pad_index(first + tap)];
      add_scaled(sum, x_weights[tap * out_columns + x],
                 make_float4(column.x - centre.x, column.y - centre.y, column.z - centre.z, column.w - centre.w));
    }
    const float results[TILE_ROWS] = {centre.x + sum.x, centre.y + sum.y, centre.z + sum.z, centre.w + sum.w};
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row++)
      if (top + row < out_rows) out_tile[row * out_columns + x] = results[row] / white;
  }
}
