// VLAD: the signed square root of each word's summed residuals, L2-normalised.
//
// Grid  (1, images)
// In    sums (images, word_count, length) from sum_by_word, in units of `unit`; counts (images, word_count).
// Out   (images, word_count * length)
constexpr int THREAD_COUNT = 256;

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    encode_vlad(const long long* __restrict__ sums, double unit, const long long* __restrict__ counts,
                const float* __restrict__ words, int word_count, int length, float* __restrict__ out) {
  __shared__ double warp_sums[THREAD_COUNT / WARP_SIZE];
  const int feature_count = word_count * length;
  const long long* image_sums = sums + (size_t)blockIdx.y * feature_count;
  const long long* image_counts = counts + (size_t)blockIdx.y * word_count;
  float* features = out + (size_t)blockIdx.y * feature_count;

  double square_sum = 0;
  for (int index = threadIdx.x; index < feature_count; index += THREAD_COUNT) {
    const float residual = (float)(image_sums[index] * unit - image_counts[index / length] * (double)words[index]);
    features[index] = copysignf(sqrtf(fabsf(residual)), residual);
    square_sum += fabsf(residual);
  }
  normalise_row(features, feature_count, square_sum, warp_sums);
}
