# Cython treats each vector type as its scalar type, so it passes the arithmetic operators through to C.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t


cdef extern from "simd.h" nogil:
    enum:
        LANES
        DOUBLE_LANES
        TILE_VECTORS
        FAST_PAIR_PRODUCTS
        BYTE_GROUP
        BYTE_GROUPS
    ctypedef float vf
    ctypedef double vd
    ctypedef int vi
    ctypedef unsigned char vb
    ctypedef struct four_floats:
        float value[4]

    vf load(const float*)
    vd load_doubles(const double*)
    vi load_ints(const int32_t*)
    void store(float*, vf)
    void store_doubles(double*, vd)
    void store_ints(int32_t*, vi)
    void store_wide_sums(int64_t* out, const int64_t* wide, int64_t base, vi v)
    vf splat(float)
    vd splat_double(double)
    vi splat_int(int32_t)
    vi lane_indices()
    vf gather(const float*, vi)
    vf permute_lanes(vf, vi)

    vi truncate_to_int(vf)
    vf to_float(vi)
    vi bits_of(vf)
    vf from_bits(vi)
    vi load_u8(const uint8_t*)
    vi load_u16(const uint16_t*)
    vd load_widened(const float*)
    vf load_f64(const double*)
    vf subtract_f64(const double*, const double*)

    vi less(vf, vf)
    vi equal(vf, vf)
    vi less_ints(vi, vi)
    vi equal_ints(vi, vi)
    int store_selected(int32_t*, vi, vi)
    vi choose_ints(vi, vi, vi)
    vf choose(vi, vf, vf)
    uint32_t mask_bits(vi)

    vf vabs(vf)
    vf copy_sign(vf size, vf of)
    vd vabs_doubles(vd)
    vf vmin(vf, vf)
    vf vmax(vf, vf)
    vf vsqrt(vf)
    vd choose_if_less(vd a, vd b, vd yes, vd no)
    vd vmin_doubles(vd, vd)
    vd vmax_doubles(vd, vd)
    vd vsqrt_doubles(vd)

    vf in_register(vf)
    vd doubles_in_register(vd)
    vf rounded_product(vf, vf)
    vi shift_up(vi, int)
    vi shift_down(vi, int)
    vi wrapping_add(vi, vi)
    vi wrapping_subtract(vi, vi)
    vi round_to_int(vf)
    vi pack_pairs(vi, vi)
    vi add_pair_products(vi, vi, vi)
    vi add_quad_products(vi, vi, vi)
    vi widen_quad_sums(vi)

    float sum_lanes(vf)
    double sum_doubles(vd)
    vi running_sum(vi)
    vi last_lane(vi)
    vd running_sum_doubles(vd)
    vd last_double(vd)
    void transpose(const float*, Py_ssize_t, float*, Py_ssize_t)
    void store_fours(float*, Py_ssize_t, vf)
    void store_transposed_fours(float*, Py_ssize_t, const vf*)
    void add_outer_products(float**, const float*, const float*, four_floats)

    vb load_bytes(const uint8_t*)
    vb add_bytes(vb, vb)
    vb mask_bytes(vb, vb)
    vb choose_bytes(vb, vb, vb)
    vb less_equal_bytes(vb, vb)
    vb min_bytes(vb, vb)
    vb max_bytes(vb, vb)
    vb saturating_subtract_bytes(vb, vb)
    vb mean_bytes(vb, vb)
    vb load_groups(const uint8_t*, Py_ssize_t)
    vb slide_bytes(vb, vb)
    void load_columns(const uint8_t*, Py_ssize_t, Py_ssize_t, vb*)
    void store_columns(uint8_t*, Py_ssize_t, Py_ssize_t, const vb*)

    void prefetch(const void*)
