// Anti-aliased affine resampling, with the two triangle filters of csrc/warp.pxi.
//
// Output (u, v) is centred on column a u + b v + c. Each column x near it is filtered around the row
// slope * x + spacing * v + intercept, and the results are filtered horizontally. A thread does both for one output.
// That reads each pixel twice as often as two passes would, but from the cache, and needs no intermediate image.
//
// Grid  (output pixels / THREAD_COUNT, images)
// In    maps (images, MAP_LENGTH): a, b, c, slope, spacing, intercept, and whether u is the output's row.
constexpr int THREAD_COUNT = 256;
constexpr int MAP_LENGTH = 7;

// The taps of a triangle filter that lie inside the image. A centre beyond the image moves to its edge.
struct Window {
  int first, last, nearest;
  float radius, fraction;

  __device__ Window(double centre, float filter_radius, int length) : radius(filter_radius) {
    centre = fmin(fmax(centre, 0.0), length - 1.0);
    nearest = (int)(centre + 0.5);
    fraction = (float)(centre - nearest);
    first = max(nearest + (int)ceilf(fraction - radius), 0);
    last = min(nearest + (int)floorf(fraction + radius), length - 1);
  }

  __device__ float compute_weight(int index) const { return fmaxf(radius - fabsf(index - nearest - fraction), 0.0f); }
};

__device__ inline float compute_radius(double spacing) { return fminf(fmaxf(fabsf((float)spacing), 1.0f), 1e6f); }

__device__ inline float filter_column(const Value* __restrict__ column, int stride, Window window) {
  const Value centre = column[window.nearest * stride];
  float sum = 0, weight_sum = 0;
#pragma unroll 2
  for (int y = window.first; y <= window.last; y++) {
    const float weight = window.compute_weight(y);
    sum += weight * (float)subtract_pixels(column[y * stride], centre);
    weight_sum += weight;
  }
  return (float)centre + __fdividef(sum, weight_sum);
}

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    warp_affine(const Value* __restrict__ images, int rows, int columns, float white, const double* __restrict__ maps,
                int out_rows, int out_columns, float* __restrict__ out) {
  const int index = blockIdx.x * THREAD_COUNT + threadIdx.x;
  if (index >= out_rows * out_columns) return;
  const Value* image = images + (size_t)blockIdx.y * rows * columns;
  const double* map = maps + blockIdx.y * MAP_LENGTH;
  const double a = map[0], b = map[1], c = map[2], slope = map[3], spacing = map[4], intercept = map[5];
  const bool is_transposed = map[6] != 0;
  const int out_y = index / out_columns, out_x = index % out_columns;
  const int u = is_transposed ? out_y : out_x, v = is_transposed ? out_x : out_y;

  const Window window(a * u + b * v + c, compute_radius(a), columns);
  const double line_start = spacing * v + intercept;
  const float y_radius = compute_radius(spacing);
  const float centre =
      filter_column(image + window.nearest, columns, Window(line_start + slope * window.nearest, y_radius, rows));
  float sum = 0, weight_sum = 0;
#pragma unroll 1
  for (int x = window.first; x <= window.last; x++) {
    const float weight = window.compute_weight(x);
    sum += weight * (filter_column(image + x, columns, Window(line_start + slope * x, y_radius, rows)) - centre);
    weight_sum += weight;
  }
  out[(size_t)blockIdx.y * out_rows * out_columns + index] = (centre + sum / weight_sum) / white;
}
