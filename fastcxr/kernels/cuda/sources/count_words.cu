// Adds each label to its image's histogram: counts[image, bin_offsets[i] + labels[image, i]] += 1.
//
// Grid  (label_count / THREAD_COUNT, images)
// In    bin_offsets (label_count): the first bin of each descriptor's pyramid cell, or null for a single cell.
// Out   counts (images, bin_count), updated.
constexpr int THREAD_COUNT = 256;

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    count_words(const int* __restrict__ labels, int label_count, const int* __restrict__ bin_offsets, int bin_count,
                long long* counts) {
  const int index = blockIdx.x * THREAD_COUNT + threadIdx.x;
  if (index >= label_count) return;
  const int bin = labels[(size_t)blockIdx.y * label_count + index] + (bin_offsets == nullptr ? 0 : bin_offsets[index]);
  atomicAdd((unsigned long long*)counts + (size_t)blockIdx.y * bin_count + bin, 1ULL);
}
