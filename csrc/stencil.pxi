# One row of a linear filter: weighted sums of inputs at fixed offsets. See Stencil in contract.pxd.
#
# Terms are added in order, so results are OpenCV's to the last bit where both fuse multiply and add.
#
# In    source, readable at every offset from each of its n values.
# Error taps * FLT_EPSILON, relative to the sum of the terms' absolute values.
from contract cimport Stencil
from simd cimport LANES, load, rounded_product, splat, store, vf

cdef enum:
    STENCIL_VECTORS = 8


cdef void apply_stencil(const Stencil* stencil, const float* source, Py_ssize_t n, float* out) noexcept nogil:
    """n is at least 16."""
    cdef Py_ssize_t x = 0
    while x + STENCIL_VECTORS * LANES <= n:
        sum_taps(stencil, source + x, STENCIL_VECTORS, out + x)
        x += STENCIL_VECTORS * LANES
    while x < n:
        x = min(x, n - LANES)
        sum_taps(stencil, source + x, 1, out + x)
        x += LANES


cdef inline void sum_taps(const Stencil* stencil, const float* source, int vectors, float* out) noexcept nogil:
    cdef vf sums[STENCIL_VECTORS]
    cdef vf weight = splat(stencil.weights[0]), parity = splat(stencil.parity)
    cdef Py_ssize_t tap, j, offset = stencil.offsets[0]
    for j in range(vectors):
        sums[j] = rounded_product(weight, load(source + offset + j * LANES))
    for tap in range(1, stencil.taps):
        weight, offset = splat(stencil.weights[tap]), stencil.offsets[tap]
        if stencil.parity:
            for j in range(vectors):
                sums[j] = sums[j] + weight * (load(source + offset + j * LANES)
                                              + parity * load(source - offset + j * LANES))
        else:
            for j in range(vectors):
                sums[j] = sums[j] + weight * load(source + offset + j * LANES)
    for j in range(vectors):
        store(out + j * LANES, sums[j])
