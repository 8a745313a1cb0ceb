// Projection on a few directions: out[i, j] = x[i] . directions[j].
//
// A block takes TILE_SIDE rows and TILE_SIDE directions, and its threads stride along them, so x is read in coalesced
// runs. Blocks of the same rows are adjacent in the grid, so further directions read x from the cache.
//
// Grid  ((row_count / TILE_SIDE) * (direction_count / TILE_SIDE)), with any whole number of warps per block.
// In    x (row_count, length), directions (direction_count, length). NaN and infinity reach the output.
constexpr int THREAD_COUNT = 256;
constexpr int TILE_SIDE = 4;

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    project(const Value* __restrict__ x, int row_count, int length, const Value* __restrict__ directions,
            int direction_count, Value* __restrict__ out) {
  __shared__ Value warp_sums[THREAD_COUNT / WARP_SIZE][TILE_SIDE][TILE_SIDE];
  const int tiles_per_row = divide_up(direction_count, TILE_SIDE);
  const int first_row = blockIdx.x / tiles_per_row * TILE_SIDE;
  const int first_direction = blockIdx.x % tiles_per_row * TILE_SIDE;

  Value sums[TILE_SIDE][TILE_SIDE] = {};
#pragma unroll 2
  for (int column = threadIdx.x; column < length; column += blockDim.x) {
    Value values[TILE_SIDE], weights[TILE_SIDE];
#pragma unroll
    for (int k = 0; k < TILE_SIDE; k++) {
      values[k] = x[(size_t)min(first_row + k, row_count - 1) * length + column];
      weights[k] = directions[(size_t)min(first_direction + k, direction_count - 1) * length + column];
    }
#pragma unroll
    for (int i = 0; i < TILE_SIDE; i++)
#pragma unroll
      for (int j = 0; j < TILE_SIDE; j++) sums[i][j] += values[i] * weights[j];
  }

#pragma unroll
  for (int i = 0; i < TILE_SIDE; i++)
#pragma unroll
    for (int j = 0; j < TILE_SIDE; j++) {
      const Value sum = sum_lanes(sums[i][j]);
      if (threadIdx.x % WARP_SIZE == 0) warp_sums[threadIdx.x / WARP_SIZE][i][j] = sum;
    }
  __syncthreads();

  const int i = threadIdx.x / TILE_SIDE, j = threadIdx.x % TILE_SIDE;
  if (i >= TILE_SIDE || first_row + i >= row_count || first_direction + j >= direction_count) return;
  Value total = 0;
#pragma unroll 1
  for (unsigned warp = 0; warp < blockDim.x / WARP_SIZE; warp++) total += warp_sums[warp][i][j];
  out[(size_t)(first_row + i) * direction_count + first_direction + j] = total;
}
