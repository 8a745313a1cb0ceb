// The subset of CUDA C++ that the kernels use, for a host compiler. It avoids standard headers, which compile slowly.
#include "runtime.h"

#define __global__
#define __device__
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("emulated_shared")))

typedef decltype(sizeof 0) size_t;

struct alignas(16) float4 {
  float x, y, z, w;
};
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

extern "C" {
double atan2(double, double) noexcept;
float ceilf(float) noexcept;
float copysignf(float, float) noexcept;
float fabsf(float) noexcept;
float floorf(float) noexcept;
double fmax(double, double) noexcept;
float fmaxf(float, float) noexcept;
double fmin(double, double) noexcept;
float fminf(float, float) noexcept;
int ilogb(double) noexcept;
double ldexp(double, int) noexcept;
double sqrt(double) noexcept;
float sqrtf(float) noexcept;
}

// CUDA compares mixed signed and unsigned arguments as unsigned. Here they do not compile.
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return b > a ? b : a; }

inline float __uint_as_float(unsigned bits) {
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }

// There is no floating-point atomicAdd, whose result would depend on scheduling.
inline void atomicAdd(unsigned long long* address, unsigned long long value) { *address += value; }
inline void atomicMin(long long* address, long long value) { *address = min(*address, value); }

namespace emulator {

template <class T> T read_lane(T value, unsigned source_lane, unsigned mask, int line) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = exchange_in_warp(bits, source_lane, mask, line);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned get_earlier_lane(unsigned distance) {
  return threadIdx.x % 32 < distance ? threadIdx.x : threadIdx.x - distance;
}

template <class... Parameters> struct Signature {
  static const char* describe() { return __PRETTY_FUNCTION__; }

  template <int... INDICES> struct Indices {};
  template <int... INDICES> static void call(void (*kernel)(Parameters...), void** arguments, Indices<INDICES...>) {
    kernel(*(Parameters*)arguments[INDICES]...);
  }
  static void call(void (*kernel)(Parameters...), void** arguments) {
    call(kernel, arguments, Indices<__integer_pack(int(sizeof...(Parameters)))...>());
  }
};
template <class... Parameters> Signature<Parameters...> get_signature(void (*)(Parameters...)) { return {}; }

}  // namespace emulator

#define __syncthreads() emulator::synchronize_block(__LINE__)
#define __shfl_sync(mask, value, lane) emulator::read_lane(value, lane, mask, __LINE__)
#define __shfl_xor_sync(mask, value, bits) emulator::read_lane(value, threadIdx.x ^ (bits), mask, __LINE__)
#define __shfl_up_sync(mask, value, distance) \
  emulator::read_lane(value, emulator::get_earlier_lane(distance), mask, __LINE__)

// The linker defines these if the kernel has static shared memory.
extern char __start_emulated_shared[] __attribute__((weak)), __stop_emulated_shared[] __attribute__((weak));

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define EXPORT_KERNEL(kernel)                                                                            \
  EXPORTED const char* describe_signature() { return emulator::get_signature(kernel).describe(); }       \
  EXPORTED int get_max_thread_count() { return THREAD_COUNT; }                                           \
  EXPORTED int get_static_shared_bytes() { return __stop_emulated_shared - __start_emulated_shared; }    \
  EXPORTED const char* launch_kernel(const emulator::Launch* launch) {                                   \
    auto call_kernel = [](void** arguments) { emulator::get_signature(kernel).call(kernel, arguments); }; \
    return emulator::run_grid(*launch, call_kernel, __start_emulated_shared, __stop_emulated_shared);    \
  }
