# Min-max scaling in one scan and one pass, bit-identical to `resize` with `stretch` at the image's size.
#
#   out = (pixel / white - min) / (max - min),  or zeros for a constant image
#
# Returns the largest absolute value before stretching, or infinity, and then no output, if a pixel is not finite.
from contract cimport FLOAT32, UINT8, UINT16, Image
from libc.math cimport INFINITY
from libc.stdint cimport uint8_t, uint16_t


cdef double stretch(const Image* image, float* out) noexcept nogil:
    if image.type == UINT8:
        return stretch_pixels(image, <const uint8_t*>image.pixels, out)
    if image.type == UINT16:
        return stretch_pixels(image, <const uint16_t*>image.pixels, out)
    if image.type == FLOAT32:
        return stretch_pixels(image, <const float*>image.pixels, out)
    return stretch_pixels(image, <const double*>image.pixels, out)


cdef inline float scale_to_unit_range(pixel value) noexcept nogil:
    if pixel is uint8_t:
        # The first product is exact, so the sum rounds as the quotient by 255 does, and the divider stays free.
        return value * <float>(257 / 65536.0) + value * <float>(1 / (255 * 65536.0))
    elif pixel is uint16_t:
        return value / <float>65535
    else:
        return <float>value


cdef double stretch_pixels(const Image* image, const pixel* pixels, float* out) noexcept nogil:
    cdef Py_ssize_t i, n = image.rows * image.columns
    cdef pixel low = pixels[0], high = pixels[0]
    cdef double min_value, max_value
    if pixel is uint8_t or pixel is uint16_t:
        for i in range(n):
            low = min(low, pixels[i])
            high = max(high, pixels[i])
        min_value, max_value = scale_to_unit_range(low), scale_to_unit_range(high)
    elif not find_value_range(image, &min_value, &max_value):
        return INFINITY
    cdef float origin = min_value, span = max_value - min_value if max_value > min_value else 1
    for i in range(n):
        out[i] = (scale_to_unit_range(<pixel>pixels[i]) - origin) / span
    return max(-min_value, max_value)
