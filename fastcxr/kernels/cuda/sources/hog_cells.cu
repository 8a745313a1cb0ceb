// HoG, first pass: from pixels to the weighted histograms of each cell. See csrc/hog.pxi for the slots.
//
//   cell_sums[cell, i, j, bin] = sum over the cell's pixels (p, q) of y_weights[p, i] * x_weights[q, j] * vote[bin]
//
// A block covers a few consecutive cells, 4 vertical slots and up to TILE_BINS bins. Each thread walks down one pixel
// column, and adds its votes to a private histogram in shared memory, so no atomics are needed and no banks conflict.
// The block then pools each cell's columns under the horizontal slots. A wider cell takes several rounds.
//
// Grid    (cells / tile_cell_count, images, y groups * bin tiles)
// In      y_weights (y groups, cell_height) and x_weights (x groups, cell_width), where a group is 4 slots.
//         arctangent (8): the odd polynomial for atan(r) / pi.
// Out     cell_sums (images, cells in row-major order, y groups, x_slot_count, bin_count), as float4s of 4 y slots.
// Shared  (min(bin_count, TILE_BINS) + 1) * THREAD_COUNT float4s.
constexpr int THREAD_COUNT = 128;
constexpr int TILE_BINS = 18;

typedef decltype(subtract_pixels(Value(), Value())) Gradient;

// A pixel's contributions to `bin` and to the next bin, modulo bin_count.
struct Vote {
  int bin;
  float lower, upper;
};

// Past the border, repeating the edge gives a one-sided difference, and mirroring gives zero.
__device__ inline int get_previous_index(int index, int length, bool is_one_sided) {
  return index > 0 ? index - 1 : is_one_sided ? 0 : min(1, length - 1);
}

__device__ inline int get_next_index(int index, int length, bool is_one_sided) {
  return index + 1 < length ? index + 1 : is_one_sided ? index : max(index - 1, 0);
}

// A pixel and its two neighbours in one row.
struct Triple {
  Value left, centre, right;
};

__device__ inline Triple load_triple(const Value* __restrict__ row, unsigned left, unsigned x, unsigned right) {
  return Triple{row[left], row[x], row[right]};
}

// Within 2 ulp, and without the slow path that sqrtf takes for the common zero gradient.
__device__ inline float compute_magnitude(float gx, float gy) {
  const float square = gx * gx + gy * gy;
  return square * rsqrtf(fmaxf(square, 1e-37f));
}

// Returns atan2(gy, gx) as a fraction of the period, in [0, 1].
__device__ inline float compute_orientation(float gx, float gy, const float* coefficients, bool is_signed) {
  const float abs_x = fabsf(gx), abs_y = fabsf(gy);
  const float ratio = __fdividef(fminf(abs_x, abs_y), fmaxf(fmaxf(abs_x, abs_y), 1e-37f));
  float polynomial = coefficients[7];
#pragma unroll
  for (int k = 6; k >= 0; k--) polynomial = polynomial * (ratio * ratio) + coefficients[k];
  float half_turns = abs_x < abs_y ? 0.5f - polynomial * ratio : polynomial * ratio;
  if ((gx < 0) != (gy < 0)) half_turns = 1 - half_turns;
  return is_signed ? 0.5f * half_turns + (gy < 0 ? 0.5f : 0.0f) : half_turns;
}

__device__ inline Vote interpolate_vote(float position, float magnitude, int bin_count) {
  const int upper_bin = (int)(position + 0.5f);
  const float upper = magnitude * (position + 0.5f - upper_bin);
  return Vote{upper_bin == 0 ? bin_count - 1 : upper_bin - 1, magnitude - upper, upper};
}

// As in scikit-image, an angle that rounds up to a whole period is in no bin; that gives bin_count.
__device__ __noinline__ int find_exact_bin(double gx, double gy, int bin_count, bool is_signed) {
  const double period = is_signed ? 360 : 180, bin_width = period / bin_count;
  double degrees = __dmul_rn(atan2(gy, gx), 180 / 3.14159265358979323846);
  if (degrees >= period) degrees -= period;
  if (degrees < 0) degrees += period;
  int bin = 0;
#pragma unroll 1
  while (bin < bin_count && degrees >= (bin + 1) * bin_width) bin++;
  return bin;
}

__device__ inline Vote find_nearest_vote(float position, float magnitude, Gradient gx, Gradient gy, int bin_count,
                                         bool is_signed) {
  const float margin = 1e-6f * bin_count;
  const int bin = (int)(position + margin);
  // Multiples of 45 degrees are common, and if near an edge they are on it: the margin has put them in its bin.
  const bool is_octant_edge = gx == 0 || gy == 0 || gx == gy || gx == -gy;
  if (is_octant_edge || position + margin - bin >= 2 * margin) return Vote{bin < bin_count ? bin : 0, magnitude, 0};
  const int exact_bin = find_exact_bin(gx, gy, bin_count, is_signed);
  return exact_bin < bin_count ? Vote{exact_bin, magnitude, 0} : Vote{0, 0, 0};
}

// A vote for another block's bins goes to a spare bin, which costs less than a branch.
__device__ inline void add_vote(float4* histogram, unsigned local_bin_count, unsigned bin, float vote,
                                float4 slot_weights) {
  float4* address = histogram + min(bin, local_bin_count) * THREAD_COUNT;
  float4 sum = *address;
  add_scaled(sum, vote, slot_weights);
  *address = sum;
}

// Pools `width` columns of one bin under 4 horizontal slots. Starting at `column`, which differs between neighbouring
// threads, avoids bank conflicts.
__device__ inline void pool_columns(const float4* columns, const float4* __restrict__ weights, int width, int column,
                                    float4* sums) {
#pragma unroll 2
  for (int step = 0; step < width; step++) {
    const float4 values = columns[column], slot_weights = weights[column];
    add_scaled(sums[0], slot_weights.x, values);
    add_scaled(sums[1], slot_weights.y, values);
    add_scaled(sums[2], slot_weights.z, values);
    add_scaled(sums[3], slot_weights.w, values);
    column = column + 1 < width ? column + 1 : 0;
  }
}

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    hog_cells(const Value* __restrict__ images, int rows, int columns, int cell_height, int cell_width,
              int tile_cell_count, const float4* __restrict__ y_weights, int y_group_count,
              const float4* __restrict__ x_weights, int x_slot_count, const float* __restrict__ arctangent,
              int bin_count, int is_signed, int is_nearest_bin, int is_one_sided, float4* __restrict__ cell_sums) {
  extern __shared__ float4 histograms[];  // (bin, thread)
  const int cells_per_row = columns / cell_width, cell_count = rows / cell_height * cells_per_row;
  const int first_cell = blockIdx.x * tile_cell_count;
  const int local_cell_count = min(tile_cell_count, cell_count - first_cell);
  const int y_group = blockIdx.z % y_group_count, first_bin = blockIdx.z / y_group_count * TILE_BINS;
  const int local_bin_count = min(TILE_BINS, bin_count - first_bin);
  const int round_width = min(cell_width, THREAD_COUNT);
  const Value* image = images + (size_t)blockIdx.y * rows * columns;

  for (int round_start = 0; round_start < cell_width; round_start += round_width) {
    const int width = min(round_width, cell_width - round_start);
    const int thread_cell = threadIdx.x / round_width, thread_column = threadIdx.x % round_width;
    if (round_start > 0) __syncthreads();

    if (thread_cell < local_cell_count && thread_column < width) {
      float coefficients[8];
#pragma unroll
      for (int k = 0; k < 8; k++) coefficients[k] = arctangent[k];
      float4* histogram = histograms + threadIdx.x;
#pragma unroll 1
      for (int bin = 0; bin < local_bin_count; bin++) histogram[bin * THREAD_COUNT] = make_float4(0, 0, 0, 0);

      const int top = (first_cell + thread_cell) / cells_per_row * cell_height;
      const int x = (first_cell + thread_cell) % cells_per_row * cell_width + round_start + thread_column;
      const int left = get_previous_index(x, columns, is_one_sided), right = get_next_index(x, columns, is_one_sided);
      const int border_row = get_next_index(rows - 1, rows, is_one_sided);
      Value above = image[get_previous_index(top, rows, is_one_sided) * columns + x];
      Triple middle = load_triple(image + top * columns, left, x, right);
      Triple below = load_triple(image + get_next_index(top, rows, is_one_sided) * columns, left, x, right);
      const float4* row_weights = y_weights + y_group * cell_height;
#pragma unroll 1
      for (int y = top; y < top + cell_height; y++) {
        const Gradient exact_gx = subtract_pixels(middle.right, middle.left);
        const Gradient exact_gy = subtract_pixels(below.centre, above);
        const float4 slot_weights = *row_weights++;
        above = middle.centre;
        middle = below;
        // This row is first used in the next iteration, which hides its latency.
        below = load_triple(image + (unsigned)((y + 2 < rows ? y + 2 : border_row) * columns), left, x, right);

        const float gx = (float)exact_gx, gy = (float)exact_gy, magnitude = compute_magnitude(gx, gy);
        const float position = compute_orientation(gx, gy, coefficients, is_signed) * bin_count;
        const Vote vote = is_nearest_bin
                              ? find_nearest_vote(position, magnitude, exact_gx, exact_gy, bin_count, is_signed)
                              : interpolate_vote(position, magnitude, bin_count);
        const int upper_bin = vote.bin + 1 < bin_count ? vote.bin + 1 : 0;
        add_vote(histogram, local_bin_count, vote.bin - first_bin, vote.lower, slot_weights);
        add_vote(histogram, local_bin_count, upper_bin - first_bin, vote.upper, slot_weights);
      }
    }
    __syncthreads();

    for (int task = threadIdx.x; task < local_cell_count * local_bin_count; task += THREAD_COUNT) {
      const int cell = task / local_bin_count, bin = task % local_bin_count;
      const size_t group_index = ((size_t)blockIdx.y * cell_count + first_cell + cell) * y_group_count + y_group;
      float4* out = cell_sums + group_index * x_slot_count * bin_count + first_bin + bin;
      for (int first_slot = 0; first_slot < x_slot_count; first_slot += 4) {
        float4 sums[4];
#pragma unroll
        for (int k = 0; k < 4; k++) {
          const bool has_sum = round_start > 0 && first_slot + k < x_slot_count;
          sums[k] = has_sum ? out[(first_slot + k) * bin_count] : make_float4(0, 0, 0, 0);
        }
        pool_columns(histograms + bin * THREAD_COUNT + cell * round_width,
                     x_weights + first_slot / 4 * cell_width + round_start, width, bin % width, sums);
#pragma unroll
        for (int k = 0; k < 4; k++)
          if (first_slot + k < x_slot_count) out[(first_slot + k) * bin_count] = sums[k];
      }
    }
  }
}
