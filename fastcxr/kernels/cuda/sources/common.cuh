// Prepended to every kernel, after the typedef of `Value` that selects its variant.
//
// A file holds one kernel of the file's name, for blocks of up to THREAD_COUNT threads. Arrays are C-contiguous, and
// blockIdx.y is the index of the image. Offsets within an image fit in an int; other offsets are size_t.
// Launch bounds always state the minimum of resident blocks, or the compiler spills registers to fit more.
// Only integers are added atomically, and floats are summed in a fixed order, so no result depends on scheduling.

constexpr int WARP_SIZE = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float FLOAT_EPSILON = 1.1920929e-7f;

__device__ inline float get_infinity() { return __uint_as_float(0x7f800000u); }

__device__ inline int divide_up(int total, int size) { return (total + size - 1) / size; }

__device__ inline int clamp_index(int index, int low, int high) { return min(max(index, low), high); }

// One unused float4 after every eight spreads strides of 4 and 8 over all banks of shared memory.
__device__ inline int pad_index(int index) { return index + (index >> 3); }

// Returns 2^23 + value by a bitwise operation, which has a higher throughput than a conversion.
__device__ inline float add_bias(unsigned value) { return __uint_as_float(0x4b000000u | value); }

// Exact for integers. Doubles are subtracted before any rounding, so a small step on a large offset survives.
__device__ inline float subtract_pixels(unsigned char a, unsigned char b) { return add_bias(a) - add_bias(b); }
__device__ inline float subtract_pixels(unsigned short a, unsigned short b) { return add_bias(a) - add_bias(b); }
__device__ inline float subtract_pixels(float a, float b) { return a - b; }
__device__ inline double subtract_pixels(double a, double b) { return a - b; }

// sum += weight * values
__device__ inline void add_scaled(float4& sum, float weight, float4 values) {
  sum.x += weight * values.x;
  sum.y += weight * values.y;
  sum.z += weight * values.z;
  sum.w += weight * values.w;
}

// Returns the sum over each aligned group of `lane_count` lanes, a power of two. The whole warp must call it.
template <class T>
__device__ inline T sum_lanes(T value, int lane_count = WARP_SIZE) {
#pragma unroll
  for (int distance = lane_count / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// Divides `values` by their L2 norm. Each thread passes the sum of squares of the values that it wrote, which are
// those at threadIdx.x + k * blockDim.x. `warp_sums` is shared memory for one value per warp.
__device__ inline void normalise_row(float* values, size_t count, double square_sum, double* warp_sums) {
  square_sum = sum_lanes(square_sum);
  if (threadIdx.x % WARP_SIZE == 0) warp_sums[threadIdx.x / WARP_SIZE] = square_sum;
  __syncthreads();
  double total = 0;
#pragma unroll 1
  for (unsigned warp = 0; warp < blockDim.x / WARP_SIZE; warp++) total += warp_sums[warp];
  const float norm = (float)sqrt(total) + FLOAT_EPSILON;
#pragma unroll 1
  for (size_t index = threadIdx.x; index < count; index += blockDim.x) values[index] /= norm;
}
