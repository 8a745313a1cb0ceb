// Min-max scaling in place: pixel = (pixel - min) / (max - min), or zero in a constant image.
//
// Grid  (pixel_count / TILE_PIXELS, images)
// In    ranges (images, 2), from value_range.
constexpr int THREAD_COUNT = 256;
constexpr int TILE_PIXELS = 1024;

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    stretch(float* __restrict__ images, int pixel_count, const double* __restrict__ ranges) {
  constexpr int THREAD_PIXELS = TILE_PIXELS / THREAD_COUNT;
  const double low = ranges[2 * blockIdx.y], high = ranges[2 * blockIdx.y + 1];
  const float origin = (float)low, span = high > low ? (float)(high - low) : 1.0f;
  float* image = images + (size_t)blockIdx.y * pixel_count;
  const int first = blockIdx.x * TILE_PIXELS + threadIdx.x;

  float pixels[THREAD_PIXELS];  // all are loaded before the first store, so that the loads overlap
#pragma unroll
  for (int k = 0; k < THREAD_PIXELS; k++)
    pixels[k] = first + k * THREAD_COUNT < pixel_count ? image[first + k * THREAD_COUNT] : 0.0f;
#pragma unroll
  for (int k = 0; k < THREAD_PIXELS; k++)
    if (first + k * THREAD_COUNT < pixel_count) image[first + k * THREAD_COUNT] = (pixels[k] - origin) / span;
}
