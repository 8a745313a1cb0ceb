/* Vector primitives of LANES floats (1, 4, 8 or 16). It contains no algorithms.
 *
 * The arithmetic operators come from the compiler's vector extension. Loads and stores need no alignment. */
#ifndef FASTCXR_SIMD_H
#define FASTCXR_SIMD_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if LANES == 1
#define PRIMITIVE static inline
#define DOUBLE_LANES 1
typedef float vf;
typedef double vd;
typedef int32_t vi;
typedef uint32_t vu;
#define CONVERT(v, type) ((type)(v))
#define MASK(comparison) (-(vi)(comparison))
#else
#define PRIMITIVE static inline __attribute__((always_inline))
#define DOUBLE_LANES (LANES / 2)
#define VECTOR(type, count) type __attribute__((vector_size((count) * sizeof(type))))
typedef VECTOR(float, LANES) vf;
typedef VECTOR(double, DOUBLE_LANES) vd;
typedef VECTOR(int32_t, LANES) vi;
typedef VECTOR(uint32_t, LANES) vu;
#define CONVERT(v, type) __builtin_convertvector(v, type)
#define MASK(comparison) (comparison)
#endif

#if LANES > 1 && defined(__SSE2__)
#include <immintrin.h>
#if LANES == 4
#define X86(name) _mm_##name
typedef __m128i x86_int;
#elif LANES == 8
#define X86(name) _mm256_##name
typedef __m256i x86_int;
#else
#define X86(name) _mm512_##name
typedef __m512i x86_int;
#endif
#endif

/* Vectors of descriptors in a register tile: AVX-512 has 32 registers, the others 16. */
#define TILE_VECTORS (LANES == 16 ? 4 : 2)

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

/* ---- Memory ---- */

PRIMITIVE vf load(const float *p) { vf v; memcpy(&v, p, sizeof v); return v; }
PRIMITIVE vd load_doubles(const double *p) { vd v; memcpy(&v, p, sizeof v); return v; }
PRIMITIVE vi load_ints(const int32_t *p) { vi v; memcpy(&v, p, sizeof v); return v; }
PRIMITIVE void store(float *p, vf v) { memcpy(p, &v, sizeof v); }
PRIMITIVE void store_doubles(double *p, vd v) { memcpy(p, &v, sizeof v); }
PRIMITIVE void store_ints(int32_t *p, vi v) { memcpy(p, &v, sizeof v); }
PRIMITIVE vf splat(float x) { vf zero = {0}; return x - zero; }
PRIMITIVE vd splat_double(double x) { vd zero = {0}; return x - zero; }
PRIMITIVE vi splat_int(int32_t x) { vi zero = {0}; return x + zero; }
PRIMITIVE vi lane_indices(void) { int32_t n[LANES]; EACH_LANE n[lane] = lane; return load_ints(n); }

/* Plain loads: the gather instructions are slower than these on many processors. */
PRIMITIVE vf gather(const float *p, vi at) {
#if LANES == 1
    return p[at];
#else
    vf v = {0};
    _Pragma("GCC unroll 16") EACH_LANE v[lane] = p[at[lane]];
    return v;
#endif
}

/* Lane i of the result is lane indices[i] of v. */
PRIMITIVE vf permute_lanes(vf v, vi indices) {
#if defined(X86) && LANES == 16
    return _mm512_permutexvar_ps((x86_int)indices, v);
#elif defined(X86) && LANES == 8
    return _mm256_permutevar8x32_ps(v, (x86_int)indices);
#else
    float values[LANES];
    store(values, v);
    return gather(values, indices);
#endif
}

/* ---- Conversion ---- */

PRIMITIVE vi truncate_to_int(vf v) { return CONVERT(v, vi); }
PRIMITIVE vf to_float(vi v) { return CONVERT(v, vf); }
PRIMITIVE vi bits_of(vf v) { vi r; memcpy(&r, &v, sizeof r); return r; }
PRIMITIVE vf from_bits(vi v) { vf r; memcpy(&r, &v, sizeof r); return r; }

#if defined(X86) && LANES == 16
PRIMITIVE vi load_u8(const uint8_t *p) { return (vi)X86(cvtepu8_epi32)(_mm_loadu_si128((const void *)p)); }
PRIMITIVE vi load_u16(const uint16_t *p) { return (vi)X86(cvtepu16_epi32)(_mm256_loadu_si256((const void *)p)); }
#elif defined(X86) && LANES == 8
PRIMITIVE vi load_u8(const uint8_t *p) { return (vi)X86(cvtepu8_epi32)(_mm_loadu_si64(p)); }
PRIMITIVE vi load_u16(const uint16_t *p) { return (vi)X86(cvtepu16_epi32)(_mm_loadu_si128((const void *)p)); }
#elif defined(X86)
PRIMITIVE vi widen_u16(x86_int v) { return (vi)_mm_unpacklo_epi16(v, _mm_setzero_si128()); }
PRIMITIVE vi load_u16(const uint16_t *p) { return widen_u16(_mm_loadu_si64(p)); }
PRIMITIVE vi load_u8(const uint8_t *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return widen_u16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(word), _mm_setzero_si128()));
}
#else
PRIMITIVE vi load_u8(const uint8_t *p) { int32_t n[LANES]; EACH_LANE n[lane] = p[lane]; return load_ints(n); }
PRIMITIVE vi load_u16(const uint16_t *p) { int32_t n[LANES]; EACH_LANE n[lane] = p[lane]; return load_ints(n); }
#endif

/* DOUBLE_LANES floats as doubles; and LANES doubles, or their differences, rounded to floats. */
#if LANES == 1
PRIMITIVE vd load_widened(const float *p) { return *p; }
PRIMITIVE vf load_f64(const double *p) { return (float)*p; }
PRIMITIVE vf subtract_f64(const double *a, const double *b) { return (float)(*a - *b); }
#else
PRIMITIVE vd load_widened(const float *p) {
#if defined(X86) && LANES == 16
    return _mm512_cvtps_pd(_mm256_loadu_ps(p)); /* GCC would convert by halves */
#elif defined(X86) && LANES == 8
    return _mm256_cvtps_pd(_mm_loadu_ps(p));
#else
    return (vd){p[0], p[1]};
#endif
}
PRIMITIVE vf narrow(vd low, vd high) {
    VECTOR(float, DOUBLE_LANES) a = CONVERT(low, __typeof__(a)), b = CONVERT(high, __typeof__(b));
#if defined(X86) && LANES == 16
    return _mm512_insertf32x8(_mm512_castps256_ps512(a), b, 1); /* GCC would join them lane by lane */
#elif defined(X86) && LANES == 8
    return _mm256_set_m128(b, a);
#else
    return (vf){a[0], a[1], b[0], b[1]};
#endif
}
PRIMITIVE vf load_f64(const double *p) { return narrow(load_doubles(p), load_doubles(p + DOUBLE_LANES)); }
PRIMITIVE vf subtract_f64(const double *a, const double *b) {
    return narrow(load_doubles(a) - load_doubles(b), load_doubles(a + DOUBLE_LANES) - load_doubles(b + DOUBLE_LANES));
}
#endif

/* out[i] = wide[i] + base + v[i], in 64 bits. */
PRIMITIVE void store_wide_sums(int64_t *out, const int64_t *wide, int64_t base, vi v) {
#if defined(X86) && LANES >= 8
    typedef VECTOR(int64_t, DOUBLE_LANES) vl;
#if LANES == 16
    __m256i halves[2] = {_mm512_castsi512_si256((x86_int)v), _mm512_extracti64x4_epi64((x86_int)v, 1)};
#else
    __m128i halves[2] = {_mm256_castsi256_si128((x86_int)v), _mm256_extracti128_si256((x86_int)v, 1)};
#endif
    for (int half = 0; half < 2; half++) {
        vl sums = (vl)load_doubles((const double *)wide + half * DOUBLE_LANES) + base;
        store_doubles((double *)out + half * DOUBLE_LANES, (vd)(sums + (vl)X86(cvtepi32_epi64)(halves[half])));
    }
#else
    int32_t n[LANES];
    int64_t sums[LANES];
    store_ints(n, v);
    EACH_LANE sums[lane] = wide[lane] + base + n[lane];
    memcpy(out, sums, sizeof sums);
#endif
}

/* ---- Masks: all ones in a lane where the comparison holds ---- */

PRIMITIVE vi less(vf a, vf b) { return MASK(a < b); }
PRIMITIVE vi equal(vf a, vf b) { return MASK(a == b); }
PRIMITIVE vi less_ints(vi a, vi b) { return MASK(a < b); }
PRIMITIVE vi equal_ints(vi a, vi b) { return MASK(a == b); }
PRIMITIVE vi choose_ints(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }
PRIMITIVE vf choose(vi mask, vf yes, vf no) { return from_bits(choose_ints(mask, bits_of(yes), bits_of(no))); }

/* Bit i of the result tells whether lane i of the mask is set. */
#if defined(X86) && LANES == 16
PRIMITIVE uint32_t mask_bits(vi mask) { return _mm512_movepi32_mask((x86_int)mask); }
#elif defined(X86)
PRIMITIVE uint32_t mask_bits(vi mask) { return X86(movemask_ps)((vf)mask); }
#else
PRIMITIVE uint32_t mask_bits(vi mask) {
    int32_t n[LANES];
    uint32_t bits = 0;
    store_ints(n, mask);
    EACH_LANE bits |= n[lane] & (1u << lane);
    return bits;
}
#endif

#if defined(X86) && LANES == 8
/* For each mask, the indices of its set lanes, four bits each. */
#define LANE_OF(m, lane) (((m) >> (lane) & 1u) * (lane) << 4 * __builtin_popcount((m) & ((1 << (lane)) - 1)))
#define LANES_OF(m) LANE_OF(m, 1) | LANE_OF(m, 2) | LANE_OF(m, 3) | LANE_OF(m, 4) | LANE_OF(m, 5) | LANE_OF(m, 6) | LANE_OF(m, 7)
#define MASKS_4(m) LANES_OF(m), LANES_OF(m + 1), LANES_OF(m + 2), LANES_OF(m + 3)
#define MASKS_16(m) MASKS_4(m), MASKS_4(m + 4), MASKS_4(m + 8), MASKS_4(m + 12)
#define MASKS_64(m) MASKS_16(m), MASKS_16(m + 16), MASKS_16(m + 32), MASKS_16(m + 48)
static const int32_t selected_lanes[256] = {MASKS_64(0), MASKS_64(64), MASKS_64(128), MASKS_64(192)};
#endif

/* Writes the lanes that the mask selects, in order, and returns how many. May write up to LANES values. */
PRIMITIVE int store_selected(int32_t *p, vi v, vi mask) {
#if defined(X86) && LANES == 16
    store_ints(p, (vi)_mm512_maskz_compress_epi32(mask_bits(mask), (x86_int)v));
    return __builtin_popcount(mask_bits(mask));
#elif defined(X86) && LANES == 8
    uint32_t bits = mask_bits(mask);
    store_ints(p, (vi)_mm256_permutevar8x32_epi32((x86_int)v, (x86_int)(splat_int(selected_lanes[bits]) >> 4 * lane_indices())));
    return __builtin_popcount(bits);
#else
    int32_t values[LANES], selected[LANES];
    int n = 0;
    store_ints(values, v), store_ints(selected, mask);
    EACH_LANE p[n] = values[lane], n -= selected[lane];
    return n;
#endif
}

/* ---- Arithmetic. Given a NaN, vmin and vmax return their second argument. ---- */

PRIMITIVE vf vabs(vf v) { return from_bits(bits_of(v) & INT32_MAX); }
PRIMITIVE vf copy_sign(vf size, vf of) { return from_bits(bits_of(size) | (bits_of(of) & INT32_MIN)); }
#if LANES == 1
PRIMITIVE vd vabs_doubles(vd v) { return fabs(v); }
#else
PRIMITIVE vd vabs_doubles(vd v) { return (vd)((VECTOR(int64_t, DOUBLE_LANES))v & INT64_MAX); }
#endif
#ifdef X86
PRIMITIVE vf vmin(vf a, vf b) { return X86(min_ps)(a, b); }
PRIMITIVE vf vmax(vf a, vf b) { return X86(max_ps)(a, b); }
PRIMITIVE vf vsqrt(vf v) { return X86(sqrt_ps)(v); }
#else
PRIMITIVE vf vmin(vf a, vf b) { return choose(less(a, b), a, b); }
PRIMITIVE vf vmax(vf a, vf b) { return choose(less(b, a), a, b); }
PRIMITIVE vf vsqrt(vf v) { float f[LANES]; store(f, v); EACH_LANE f[lane] = sqrtf(f[lane]); return load(f); }
#endif

/* The same for doubles. choose_if_less gives `yes` in the lanes where a < b, and `no` in the others. */
#if LANES == 1
PRIMITIVE vd choose_if_less(vd a, vd b, vd yes, vd no) { return a < b ? yes : no; }
#elif defined(X86) && LANES == 16
PRIMITIVE vd choose_if_less(vd a, vd b, vd yes, vd no) { return _mm512_mask_blend_pd(_mm512_cmp_pd_mask(a, b, _CMP_LT_OQ), no, yes); }
#else
PRIMITIVE vd choose_if_less(vd a, vd b, vd yes, vd no) {
    typedef VECTOR(int64_t, DOUBLE_LANES) vl;
    vl mask = (vl)(a < b);
    return (vd)((mask & (vl)yes) | (~mask & (vl)no));
}
#endif
#ifdef X86
PRIMITIVE vd vmin_doubles(vd a, vd b) { return X86(min_pd)(a, b); }
PRIMITIVE vd vmax_doubles(vd a, vd b) { return X86(max_pd)(a, b); }
PRIMITIVE vd vsqrt_doubles(vd v) { return X86(sqrt_pd)(v); }
#else
PRIMITIVE vd vmin_doubles(vd a, vd b) { return choose_if_less(a, b, a, b); }
PRIMITIVE vd vmax_doubles(vd a, vd b) { return choose_if_less(b, a, a, b); }
PRIMITIVE vd vsqrt_doubles(vd v) {
    double values[DOUBLE_LANES];
    store_doubles(values, v);
    for (int lane = 0; lane < DOUBLE_LANES; lane++) values[lane] = sqrt(values[lane]);
    return load_doubles(values);
}
#endif

/* The value, with its origin hidden from the compiler. It is not loaded again for each use, nor fused into a sum. */
#if defined(X86)
#define HIDE(v) __asm__("" : "+v"(v))
#elif defined(__aarch64__) && defined(__GNUC__)
#define HIDE(v) __asm__("" : "+w"(v))
#elif defined(__GNUC__)
#define HIDE(v) __asm__("" : "+m"(v))
#else
#define HIDE(v)
#endif
PRIMITIVE vf in_register(vf v) { HIDE(v); return v; }
PRIMITIVE vd doubles_in_register(vd v) { HIDE(v); return v; }

/* A product that is rounded before it is added to, so the sum has the same bits with and without FMA. */
PRIMITIVE vf rounded_product(vf a, vf b) { return in_register(a * b); }

/* Sums that wrap around, which signed integers may not. */
PRIMITIVE vi wrapping_add(vi a, vi b) { return (vi)((vu)a + (vu)b); }
PRIMITIVE vi shift_up(vi v, int by) { return (vi)((vu)v << by); }
PRIMITIVE vi shift_down(vi v, int by) { return (vi)((vu)v >> by); }
PRIMITIVE vi wrapping_subtract(vi a, vi b) { return (vi)((vu)a - (vu)b); }

/* To the nearest integer; for values within 2^31 on x86, and with the same result elsewhere. */
#ifdef X86
PRIMITIVE vi round_to_int(vf v) { return (vi)X86(cvtps_epi32)(v); }
#else
PRIMITIVE vi round_to_int(vf v) { float f[LANES]; store(f, v); EACH_LANE f[lane] = rintf(f[lane]); return CONVERT(load(f), vi); }
#endif

/* Each lane holds two int16. Adds the two products to sums; twice the arithmetic of a float multiply-add. */
PRIMITIVE vi pack_pairs(vi low, vi high) { return (vi)(((vu)low & 0xffff) | (vu)high << 16); }
#if defined(X86) && LANES == 16
#define FAST_PAIR_PRODUCTS 1
PRIMITIVE vi add_pair_products(vi sums, vi a, vi b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); /* GCC copies registers around the intrinsic */
    return sums;
}
#elif defined(X86)
#define FAST_PAIR_PRODUCTS 1
PRIMITIVE vi add_pair_products(vi sums, vi a, vi b) {
    sums += (vi)X86(madd_epi16)((x86_int)a, (x86_int)b);
    __asm__("" : "+x"(sums)); /* keeps GCC from holding all products at once, which spills the sums */
    return sums;
}
#else
#define FAST_PAIR_PRODUCTS 0
PRIMITIVE vi add_pair_products(vi sums, vi a, vi b) {
    return sums + ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
#endif

/* Each lane holds four bytes, unsigned in `a` and signed in `b`. Adds their products to sums, which only
 * widen_quad_sums can read: it may hold two wrapping int16, of the low and the high two bytes. Exact if each two
 * products, and each final half, fit in int16. */
#if defined(X86) && LANES == 16 && defined(__AVX512VNNI__)
PRIMITIVE vi add_quad_products(vi sums, vi a, vi b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
PRIMITIVE vi widen_quad_sums(vi sums) { return sums; }
#elif defined(X86) && LANES >= 8
PRIMITIVE vi add_quad_products(vi sums, vi a, vi b) {
    vi products = (vi)X86(maddubs_epi16)((x86_int)a, (x86_int)b);
    __asm__("vpaddw %1, %0, %0" : "+v"(sums) : "v"(products)); /* GCC spills the sums around the intrinsic */
    return sums;
}
PRIMITIVE vi widen_quad_sums(vi sums) { return (vi)X86(madd_epi16)((x86_int)sums, (x86_int)splat_int(0x10001)); }
#elif LANES > 1
PRIMITIVE vi add_quad_products(vi sums, vi a, vi b) {
    typedef VECTOR(uint16_t, 2 * LANES) u16;
    typedef VECTOR(int16_t, 2 * LANES) i16;
    u16 low = (u16)((i16)((u16)b << 8) >> 8), high = (u16)((i16)b >> 8);
    return (vi)((u16)sums + ((u16)a & 0xff) * low + ((u16)a >> 8) * high);
}
PRIMITIVE vi widen_quad_sums(vi sums) { return (shift_up(sums, 16) >> 16) + (sums >> 16); }
#else
PRIMITIVE vi add_quad_products(vi sums, vi a, vi b) {
    for (int bit = 0; bit < 32; bit += 8) sums += (uint8_t)((vu)a >> bit) * (int8_t)((vu)b >> bit);
    return sums;
}
PRIMITIVE vi widen_quad_sums(vi sums) { return sums; }
#endif

/* ---- Shuffles ---- */

#if LANES == 1
PRIMITIVE float sum_lanes(vf v) { return v; }
PRIMITIVE double sum_doubles(vd v) { return v; }
PRIMITIVE vi running_sum(vi v) { return v; }
PRIMITIVE vi last_lane(vi v) { return v; }
PRIMITIVE vd running_sum_doubles(vd v) { return v; }
PRIMITIVE vd last_double(vd v) { return v; }
PRIMITIVE void transpose(const float *in, ptrdiff_t in_stride, float *out, ptrdiff_t out_stride) {
    (void)in_stride, (void)out_stride;
    *out = *in;
}
#else
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vi){__VA_ARGS__})
#endif
#define FOUR(f, from, arg) f(from, arg), f(from + 1, arg), f(from + 2, arg), f(from + 3, arg)
#if LANES == 4
#define INDICES(f, arg) FOUR(f, 0, arg)
#elif LANES == 8
#define INDICES(f, arg) FOUR(f, 0, arg), FOUR(f, 4, arg)
#else
#define INDICES(f, arg) FOUR(f, 0, arg), FOUR(f, 4, arg), FOUR(f, 8, arg), FOUR(f, 12, arg)
#endif

#define PARTNER(i, bit) ((i) ^ (bit) % LANES)
PRIMITIVE float sum_lanes(vf v) {
    if (LANES > 8) v += SHUFFLE(v, v, INDICES(PARTNER, 8));
    if (LANES > 4) v += SHUFFLE(v, v, INDICES(PARTNER, 4));
    v += SHUFFLE(v, v, INDICES(PARTNER, 2));
    return v[0] + v[1];
}
PRIMITIVE double sum_doubles(vd v) {
    if (LANES > 8) v += (vd)SHUFFLE((vi)v, (vi)v, INDICES(PARTNER, 8));
    if (LANES > 4) v += (vd)SHUFFLE((vi)v, (vi)v, INDICES(PARTNER, 4));
    return v[0] + v[1];
}

/* Lane i becomes the wrapping sum of lanes 0..i. */
#define EARLIER(i, by) (LANES + (i) - (by) % LANES)
#define FIXED(i, lane) (lane)
#if defined(X86) && LANES == 8 /* shuffles within a half are the cheap ones */
PRIMITIVE vi running_sum(vi v) {
    v = wrapping_add(v, (vi)_mm256_slli_epi64((x86_int)v, 32));
    v = wrapping_add(v, (vi)_mm256_shuffle_ps(splat(0), (vf)v, 0x50));
    x86_int totals = _mm256_shuffle_epi32((x86_int)v, 0xff);
    return wrapping_add(v, (vi)_mm256_permute2x128_si256(totals, totals, 0x08));
}
#else
PRIMITIVE vi running_sum(vi v) {
    vi zero = {0};
    v = wrapping_add(v, SHUFFLE(zero, v, INDICES(EARLIER, 1)));
    v = wrapping_add(v, SHUFFLE(zero, v, INDICES(EARLIER, 2)));
    if (LANES > 4) v = wrapping_add(v, SHUFFLE(zero, v, INDICES(EARLIER, 4)));
    if (LANES > 8) v = wrapping_add(v, SHUFFLE(zero, v, INDICES(EARLIER, 8)));
    return v;
}
#endif
PRIMITIVE vi last_lane(vi v) { return SHUFFLE(v, v, INDICES(FIXED, LANES - 1)); }

/* The same for doubles, each moved as two lanes. */
#define LAST_PAIR(i, first) ((first) + (i) % 2)
PRIMITIVE vd running_sum_doubles(vd v) {
    vi zero = {0};
    v += (vd)SHUFFLE(zero, (vi)v, INDICES(EARLIER, 2));
    if (LANES > 4) v += (vd)SHUFFLE(zero, (vi)v, INDICES(EARLIER, 4));
    if (LANES > 8) v += (vd)SHUFFLE(zero, (vi)v, INDICES(EARLIER, 8));
    return v;
}
PRIMITIVE vd last_double(vd v) { return (vd)SHUFFLE((vi)v, (vi)v, INDICES(LAST_PAIR, LANES - 2)); }

/* Transposes a LANES x LANES tile. Zips within groups of four lanes, then swaps whole groups: the cheap shuffles. */
#define ZIP_IN_FOUR(i, from) (((i) & ~3) + (from) + (i) % 4 / 2 + (i) % 2 * LANES)
#define KEEP_LOW(i, bit) ((i) & (bit) ? LANES + (i) - (bit) : (i))
#define KEEP_HIGH(i, bit) ((i) & (bit) ? LANES + (i) : (i) + (bit))
#define BUTTERFLY(bit, low, low_arg, high, high_arg) \
    _Pragma("GCC unroll 16") EACH_LANE if (!(lane & (bit))) { \
        vf a = row[lane], b = row[lane + (bit)]; \
        row[lane] = SHUFFLE(a, b, INDICES(low, low_arg)); \
        row[lane + (bit)] = SHUFFLE(a, b, INDICES(high, high_arg)); \
    }
PRIMITIVE void transpose(const float *in, ptrdiff_t in_stride, float *out, ptrdiff_t out_stride) {
    vf row[LANES];
    _Pragma("GCC unroll 16") EACH_LANE row[lane] = load(in + lane * in_stride);
    BUTTERFLY(2, ZIP_IN_FOUR, 0, ZIP_IN_FOUR, 2)
    BUTTERFLY(1, ZIP_IN_FOUR, 0, ZIP_IN_FOUR, 2)
#if LANES >= 8
    BUTTERFLY(4, KEEP_LOW, 4, KEEP_HIGH, 4)
#endif
#if LANES >= 16
    BUTTERFLY(8, KEEP_LOW, 8, KEEP_HIGH, 8)
#endif
    _Pragma("GCC unroll 16") EACH_LANE store(out + lane * out_stride, row[lane]);
}
#endif

/* sums[k][j] += first[k] * four[j] and sums[k][4 + j] += second[k] * four[j], for k < 4 and j < 4. */
typedef struct { float value[4]; } four_floats;
PRIMITIVE void add_outer_products(float **sums, const float *first, const float *second, four_floats four) {
#if defined(X86) && LANES >= 8
    __m256 both = _mm256_loadu2_m128(second, first), twice = _mm256_loadu2_m128(four.value, four.value);
#define ADD_PRODUCT(k) \
    _mm256_storeu_ps(sums[k], _mm256_fmadd_ps(_mm256_permute_ps(both, 0x55 * k), twice, _mm256_loadu_ps(sums[k])))
#elif LANES == 4
    vi a = bits_of(load(first)), b = bits_of(load(second)); /* SSE2 shuffles integers without a copy */
#define ADD_SPREAD(p, v, k) store(p, load(p) + from_bits(SHUFFLE(v, v, k, k, k, k)) * load(four.value))
#define ADD_PRODUCT(k) ADD_SPREAD(sums[k], a, k), ADD_SPREAD(sums[k] + 4, b, k)
#else
#define ADD_PRODUCT(k) for (int j = 0; j < 4; j++) sums[k][j] += first[k] * four.value[j], sums[k][4 + j] += second[k] * four.value[j]
#endif
    ADD_PRODUCT(0); ADD_PRODUCT(1); ADD_PRODUCT(2); ADD_PRODUCT(3);
}

/* ---- Bytes. A vector holds BYTE_GROUPS groups of BYTE_GROUP lanes, and no shuffle crosses a group. ---- */

#if LANES == 1 && defined(_M_X64) /* MSVC has no vector operators, but bytes need none */
#include <emmintrin.h>
#define X86_BYTES(name) _mm_##name
#define BYTE_GROUP 16
#define BYTE_GROUPS 1
#define RAW(v) (v)
#define BYTES(v) (v)
typedef __m128i vb;
PRIMITIVE vb add_bytes(vb a, vb b) { return _mm_add_epi8(a, b); }
PRIMITIVE vb mask_bytes(vb mask, vb v) { return _mm_and_si128(mask, v); }
PRIMITIVE vb odd_sums(vb a, vb b) { return mask_bytes(_mm_xor_si128(a, b), _mm_set1_epi8(1)); }
PRIMITIVE vb less_equal_bytes(vb a, vb b) { return _mm_cmpeq_epi8(a, _mm_min_epu8(a, b)); }
PRIMITIVE vb choose_bytes(vb mask, vb yes, vb no) { return _mm_or_si128(mask_bytes(mask, yes), _mm_andnot_si128(mask, no)); }
#else
#if LANES == 1
#define BYTE_GROUP 1
#define BYTE_GROUPS 1
typedef uint8_t vb;
#else
#define BYTE_GROUP 16
#define BYTE_GROUPS (LANES / 4)
typedef VECTOR(uint8_t, 4 * LANES) vb;
#endif
#ifdef X86
#define X86_BYTES X86
#define RAW(v) ((x86_int)(v))
#endif
#define BYTES(v) ((vb)(v))
PRIMITIVE vb add_bytes(vb a, vb b) { return BYTES(a + b); }
PRIMITIVE vb mask_bytes(vb mask, vb v) { return mask & v; }
PRIMITIVE vb odd_sums(vb a, vb b) { return (a ^ b) & 1; }
PRIMITIVE vb less_equal_bytes(vb a, vb b) { return BYTES(MASK(a <= b)); }
#if defined(X86) && LANES == 8
PRIMITIVE vb choose_bytes(vb mask, vb yes, vb no) { return BYTES(X86(blendv_epi8)(RAW(no), RAW(yes), RAW(mask))); }
#else
PRIMITIVE vb choose_bytes(vb mask, vb yes, vb no) { return BYTES((mask & yes) | (~mask & no)); }
#endif
#endif

PRIMITIVE vb load_bytes(const uint8_t *p) { vb v; memcpy(&v, p, sizeof v); return v; }

/* Saturating subtraction is max(a - b, 0), and the mean is rounded down. */
#ifdef X86_BYTES
PRIMITIVE vb min_bytes(vb a, vb b) { return BYTES(X86_BYTES(min_epu8)(RAW(a), RAW(b))); }
PRIMITIVE vb max_bytes(vb a, vb b) { return BYTES(X86_BYTES(max_epu8)(RAW(a), RAW(b))); }
PRIMITIVE vb saturating_subtract_bytes(vb a, vb b) { return BYTES(X86_BYTES(subs_epu8)(RAW(a), RAW(b))); }
PRIMITIVE vb mean_bytes(vb a, vb b) {
    return BYTES(X86_BYTES(sub_epi8)(X86_BYTES(avg_epu8)(RAW(a), RAW(b)), RAW(odd_sums(a, b))));
}
#else
PRIMITIVE vb min_bytes(vb a, vb b) { return choose_bytes(less_equal_bytes(a, b), a, b); }
PRIMITIVE vb max_bytes(vb a, vb b) { return choose_bytes(less_equal_bytes(a, b), b, a); }
PRIMITIVE vb saturating_subtract_bytes(vb a, vb b) { return BYTES(a - min_bytes(a, b)); }
PRIMITIVE vb mean_bytes(vb a, vb b) { return BYTES((a & b) + ((a ^ b) >> 1)); }
#endif

/* Group g is the bytes at p + g * stride. */
#if BYTE_GROUPS == 1
PRIMITIVE vb load_groups(const uint8_t *p, ptrdiff_t stride) { return load_bytes(p); }
PRIMITIVE void store_groups(uint8_t *p, ptrdiff_t stride, vb v) { memcpy(p, &v, sizeof v); }
#else
#define GROUP_AT(g) ((__m128i *)(p + (g) * stride))
PRIMITIVE vb load_groups(const uint8_t *p, ptrdiff_t stride) {
    __m256i low = _mm256_set_m128i(_mm_loadu_si128(GROUP_AT(1)), _mm_loadu_si128(GROUP_AT(0)));
#if BYTE_GROUPS == 2
    return BYTES(low);
#else
    __m512i three = _mm512_inserti32x4(_mm512_castsi256_si512(low), _mm_loadu_si128(GROUP_AT(2)), 2);
    return BYTES(_mm512_inserti32x4(three, _mm_loadu_si128(GROUP_AT(3)), 3));
#endif
}
PRIMITIVE void store_groups(uint8_t *p, ptrdiff_t stride, vb v) {
#if BYTE_GROUPS == 2
    _mm_storeu_si128(GROUP_AT(0), _mm256_castsi256_si128(RAW(v)));
    _mm_storeu_si128(GROUP_AT(1), _mm256_extracti128_si256(RAW(v), 1));
#else
    _mm_storeu_si128(GROUP_AT(0), _mm512_castsi512_si128(RAW(v)));
    _mm_storeu_si128(GROUP_AT(1), _mm512_extracti32x4_epi32(RAW(v), 1));
    _mm_storeu_si128(GROUP_AT(2), _mm512_extracti32x4_epi32(RAW(v), 2));
    _mm_storeu_si128(GROUP_AT(3), _mm512_extracti32x4_epi32(RAW(v), 3));
#endif
}
#endif

/* Each four lanes of v, which for LANES == 1 are one, go to p + g * stride. */
PRIMITIVE void store_fours(float *p, ptrdiff_t stride, vf v) {
#if LANES == 1
    *p = v;
#else
    store_groups((uint8_t *)p, stride * sizeof(float), (vb)v);
#endif
}

/* p[i * stride + j] is lane i of rows[j], for j < 4. */
PRIMITIVE void store_transposed_fours(float *p, ptrdiff_t stride, const vf *rows) {
#if LANES == 1
    memcpy(p, rows, 4 * sizeof(float));
#else
#define ZIP_FLOATS(a, b, from) SHUFFLE(a, b, INDICES(ZIP_IN_FOUR, from))
#define STORE_PAIR(from) { \
        vf even = ZIP_FLOATS(rows[0], rows[2], from), odd = ZIP_FLOATS(rows[1], rows[3], from); \
        store_fours(p + (from) * stride, 4 * stride, ZIP_FLOATS(even, odd, 0)); \
        store_fours(p + (from + 1) * stride, 4 * stride, ZIP_FLOATS(even, odd, 2)); \
    }
    STORE_PAIR(0) STORE_PAIR(2)
#endif
}

/* Sliding: in each group, every lane takes the next one's value, and the last takes the first of `entering`. */
#if BYTE_GROUP == 1
#define ZIP_BYTES(a, b, half, from) a
PRIMITIVE vb slide_bytes(vb v, vb entering) { return entering; }
#elif defined(X86_BYTES)
#define ZIP_BYTES(a, b, half, from) BYTES(X86_BYTES(unpack##half##_epi8)(RAW(a), RAW(b)))
PRIMITIVE vb slide_bytes(vb v, vb entering) {
#if BYTE_GROUPS == 1 /* SSE2 has no shuffle of two sources */
    return BYTES(_mm_or_si128(_mm_srli_si128(RAW(v), 1), _mm_slli_si128(RAW(entering), 15)));
#else
    return BYTES(X86(alignr_epi8)(RAW(entering), RAW(v), 1));
#endif
}
#else
#ifdef __clang__
#define SHUFFLE_BYTES SHUFFLE
#else
#define SHUFFLE_BYTES(a, b, ...) __builtin_shuffle(a, b, (vb){__VA_ARGS__})
#endif
#define SIXTEEN(f, arg) FOUR(f, 0, arg), FOUR(f, 4, arg), FOUR(f, 8, arg), FOUR(f, 12, arg)
#define LATER(i, by) ((i) + (by))
#define ZIP_SIXTEEN(i, from) ((from) + (i) / 2 + (i) % 2 * 16)
#define ZIP_BYTES(a, b, half, from) SHUFFLE_BYTES(a, b, SIXTEEN(ZIP_SIXTEEN, from))
PRIMITIVE vb slide_bytes(vb v, vb entering) { return SHUFFLE_BYTES(v, entering, SIXTEEN(LATER, 1)); }
#endif

#ifdef __GNUC__
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define UNROLLED
#endif
#define EACH_IN_GROUP UNROLLED for (int i = 0; i < BYTE_GROUP; i++)
PRIMITIVE void transpose_bytes(vb *rows) {
    UNROLLED for (int bit = BYTE_GROUP / 2; bit; bit >>= 1) EACH_IN_GROUP if (!(i & bit)) {
        vb a = rows[i], b = rows[i + bit];
        rows[i] = ZIP_BYTES(a, b, lo, 0), rows[i + bit] = ZIP_BYTES(a, b, hi, 8);
    }
}

/* Lane i of group g of columns[j] is p[i * row_stride + g * group_stride + j]. */
PRIMITIVE void load_columns(const uint8_t *p, ptrdiff_t row_stride, ptrdiff_t group_stride, vb *columns) {
    vb rows[BYTE_GROUP];
    EACH_IN_GROUP rows[i] = load_groups(p, group_stride), p += row_stride;
    transpose_bytes(rows);
    EACH_IN_GROUP columns[i] = rows[i];
}
PRIMITIVE void store_columns(uint8_t *p, ptrdiff_t row_stride, ptrdiff_t group_stride, const vb *columns) {
    vb rows[BYTE_GROUP];
    EACH_IN_GROUP rows[i] = columns[i];
    transpose_bytes(rows);
    EACH_IN_GROUP store_groups(p, group_stride, rows[i]), p += row_stride;
}

PRIMITIVE void prefetch(const void *p) {
#if LANES == 1
    (void)p;
#else
    __builtin_prefetch(p);
#endif
}

#endif
