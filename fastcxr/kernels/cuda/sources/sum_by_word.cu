// Adds each descriptor to the sum of its word, for the k-means update and for VLAD. A warp takes a descriptor.
//
// The sums are in fixed point, as on the CPU. They are exact, so the order of the atomic additions has no effect, and
// a descriptor whose label has changed can be subtracted from its previous word.
//
// Grid  (row_count * WARP_SIZE / THREAD_COUNT, images)
// In    x (images, row_count, length); labels (images, row_count); gains (length), powers of two.
//       previous_labels: like labels, with -1 for a row that is in no sum yet; or null if no row is.
// Out   sums (images, word_count, length), updated.
constexpr int THREAD_COUNT = 256;

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    sum_by_word(const float* __restrict__ x, int row_count, int length, const int* __restrict__ labels,
                const int* __restrict__ previous_labels, const double* __restrict__ gains, int word_count,
                long long* sums) {
  const int image_row = blockIdx.x * (THREAD_COUNT / WARP_SIZE) + threadIdx.x / WARP_SIZE;
  if (image_row >= row_count) return;
  const size_t row = (size_t)blockIdx.y * row_count + image_row;
  const int label = labels[row], previous_label = previous_labels == nullptr ? -1 : previous_labels[row];
  if (label == previous_label) return;

  unsigned long long* image_sums = (unsigned long long*)sums + (size_t)blockIdx.y * word_count * length;
  for (int column = threadIdx.x % WARP_SIZE; column < length; column += WARP_SIZE) {
    const long long term = (long long)(x[row * length + column] * gains[column]);
    atomicAdd(image_sums + (size_t)label * length + column, (unsigned long long)term);
    if (previous_label >= 0)
      atomicAdd(image_sums + (size_t)previous_label * length + column, (unsigned long long)-term);
  }
}
