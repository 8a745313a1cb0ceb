// The L2-normalised spatial pyramid of word counts. With max_level 0, that is the plain histogram.
//
// Grid  (1, images)
// In    counts (images, 2^max_level, 2^max_level, word_count), of the finest cells; level_weights (max_level + 1).
// Out   (images, feature_count): for each level from the coarsest, (cell row, cell column, word).
constexpr int THREAD_COUNT = 256;

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    encode_histogram(const long long* __restrict__ counts, int word_count, int max_level,
                     const float* __restrict__ level_weights, int feature_count, float* __restrict__ out) {
  __shared__ double warp_sums[THREAD_COUNT / WARP_SIZE];
  const int side = 1 << max_level;
  const long long* image_counts = counts + (size_t)blockIdx.y * side * side * word_count;
  float* features = out + (size_t)blockIdx.y * feature_count;

  double square_sum = 0;
  for (int index = threadIdx.x; index < feature_count; index += THREAD_COUNT) {
    int cell = index / word_count, level = 0;
    for (; cell >= 1 << 2 * level; level++) cell -= 1 << 2 * level;
    const int pool_side = side >> level, top = (cell >> level) * pool_side, left = cell % (1 << level) * pool_side;
    long long count = 0;
    for (int y = top; y < top + pool_side; y++)
      for (int x = left; x < left + pool_side; x++)
        count += image_counts[(y * side + x) * word_count + index % word_count];
    const float value = (float)count * level_weights[level];
    features[index] = value;
    square_sum += (double)value * value;
  }
  normalise_row(features, feature_count, square_sum, warp_sums);
}
