# The values of `AlignedFeatures`. fastcxr/features/aligned.py gives their layout.
#
# Level 0 of the pyramid is the view, and each further level halves its side length. The brightness map is level 3
# resized to 16 x 16, and gain = 1 / (1e-3 + its standard deviation within the lung box). The maps are, in order:
#   edges       sqrt(gain * HoG) of levels 0 to 2
#   patterns    sqrt(LBP histogram) of levels 1 and 2
#   blobs       log(1e-6 + gain^2 * pooled energy) of the positive, then the negative, band-pass of levels 1 to 3
#   brightness  gain * (brightness - its mean within the lung box)
cimport cython
from contract cimport FLOAT32, Filter, HogPlan, Image, Kernels
from libc.math cimport fabsf, log, logf, sqrt, sqrtf
from libc.stdint cimport int32_t

cdef enum:
    PYRAMID_LEVELS = 5
    EDGE_LEVELS = 3
    BRIGHTNESS_SIDE = 16
    # The lung box within the brightness map.
    LUNG_MARGIN_ROWS = 2
    LUNG_MARGIN_COLUMNS = 1
    OUTLINE_FEATURE_STEP = 2  # every second point of the outline is a feature

cdef struct PyramidFilters:  # of one level, for both axes
    const Filter* halve  # to the next level
    const Filter* enlarge  # from the next level
    const Filter* pool  # to the grid of the blobs


@cython.final
cdef class FoldedFeature(NativeFeature):
    """The means and halved absolute differences of mirrored values of `maps`, then the outline and its aspect."""
    cdef NativeFeature maps
    cdef const int32_t[:, ::1] symmetry_indices  # rows: left inputs, right inputs, means, differences

    def __init__(self, NativeFeature maps, symmetry_indices):
        self.maps, self.symmetry_indices, self.shape, self.needs_lungs = maps, symmetry_indices, maps.shape, True
        self.length = maps.length + 2 * POINTS // OUTLINE_FEATURE_STEP + 1

    cdef size_t get_scratch_size(self, const Kernels* kernels, const Image* view) noexcept nogil:
        return pad_size(self.maps.length * sizeof(float)) + self.maps.get_scratch_size(kernels, view)

    cdef void write_values(self, const Kernels* kernels, const Image* view, const LungGeometry* lungs, float* out,
                           void* scratch) noexcept nogil:
        cdef Py_ssize_t map_length = self.maps.length, i
        cdef float* maps = <float*>allocate_from(&scratch, map_length * sizeof(float))
        cdef double outline[2 * POINTS]
        cdef double frame_size[2]
        cdef float left, right
        self.maps.write_values(kernels, view, lungs, maps, scratch)
        for i in range(map_length // 2):
            left, right = maps[self.symmetry_indices[0, i]], maps[self.symmetry_indices[1, i]]
            out[self.symmetry_indices[2, i]] = (left + right) * <float>0.5
            out[self.symmetry_indices[3, i]] = fabsf(left - right) * <float>0.5
        compute_aligned_outline(lungs, outline)
        for i in range(POINTS // OUTLINE_FEATURE_STEP):
            out[map_length + 2 * i] = outline[2 * OUTLINE_FEATURE_STEP * i]
            out[map_length + 2 * i + 1] = outline[2 * OUTLINE_FEATURE_STEP * i + 1]
        compute_frame_size(lungs, frame_size)
        out[self.length - 1] = log((frame_size[0] + 1e-9) / (frame_size[1] + 1e-9))


@cython.final
cdef class AlignedMaps(NativeFeature):
    cdef PyramidFilters filters[PYRAMID_LEVELS - 1]
    cdef const Filter* brightness_filter
    cdef const HogPlan* hog_plans[EDGE_LEVELS]
    cdef Py_ssize_t hog_lengths[EDGE_LEVELS]
    cdef LbpFeature patterns
    cdef list references  # keeps the pointers alive

    def __init__(self, Py_ssize_t side_length, list edges, LbpFeature patterns, get_filter):
        cdef AxisFilter halve, enlarge, pool, brightness = get_filter(side_length >> 3, BRIGHTNESS_SIDE)
        cdef HogFeature hog
        cdef Py_ssize_t level, side
        self.references, self.brightness_filter = [edges, brightness], &brightness.filter
        for level in range(PYRAMID_LEVELS - 1):
            side = side_length >> level
            halve, enlarge = get_filter(side, side // 2), get_filter(side // 2, side)
            pool = get_filter(side, patterns.grid_rows)
            self.references += halve, enlarge, pool
            self.filters[level] = PyramidFilters(&halve.filter, &enlarge.filter, &pool.filter)
        for level in range(EDGE_LEVELS):
            hog = edges[level]
            self.hog_plans[level], self.hog_lengths[level] = &hog.hog.plan, hog.length
            self.length += hog.length
        self.patterns, self.shape = patterns, (side_length, side_length)
        self.length += 2 * patterns.length + 6 * patterns.grid_rows * patterns.grid_rows
        self.length += BRIGHTNESS_SIDE * BRIGHTNESS_SIDE

    cdef size_t get_scratch_size(self, const Kernels* kernels, const Image* view) noexcept nogil:
        cdef size_t shared_size = max(kernels.get_resize_scratch_size(view),
                                      self.patterns.get_scratch_size(kernels, view))
        cdef Py_ssize_t level
        for level in range(EDGE_LEVELS):
            shared_size = max(shared_size, kernels.get_hog_scratch_size(self.hog_plans[level], view.columns >> level))
        # The smaller levels take a third of the view's size, and two energy images of level 1 take half.
        return get_float_image_size(view) + shared_size

    cdef void write_values(self, const Kernels* kernels, const Image* view, const LungGeometry* lungs, float* out,
                           void* scratch) noexcept nogil:
        cdef Image pyramid[PYRAMID_LEVELS]
        cdef float brightness[BRIGHTNESS_SIDE * BRIGHTNESS_SIDE]
        cdef float mean, gain
        cdef Py_ssize_t level, side, i
        pyramid[0] = view[0]
        for level in range(1, PYRAMID_LEVELS):
            side = view.rows >> level
            pyramid[level] = Image(allocate_from(&scratch, side * side * sizeof(float)), FLOAT32, side, side)
        for level in range(PYRAMID_LEVELS - 1):
            resize_square(kernels, &pyramid[level], self.filters[level].halve, <float*>pyramid[level + 1].pixels,
                          scratch)
        resize_square(kernels, &pyramid[3], self.brightness_filter, brightness, scratch)
        gain = 1 / (compute_lung_contrast(brightness, &mean) + <float>1e-3)

        for level in range(EDGE_LEVELS):
            compute_whole_hog(kernels, self.hog_plans[level], &pyramid[level], out, scratch)
            out = apply_scaled_root(out, self.hog_lengths[level], gain)
        for level in range(1, 3):
            self.patterns.write_values(kernels, &pyramid[level], NULL, out, scratch)
            out = apply_scaled_root(out, self.patterns.length, 1)
        for level in range(1, 4):
            out = compute_blob_maps(kernels, &pyramid[level], &self.filters[level], gain, out, scratch)
        for i in range(BRIGHTNESS_SIDE * BRIGHTNESS_SIDE):
            out[i] = gain * (brightness[i] - mean)


cdef inline void resize_square(const Kernels* kernels, const Image* image, const Filter* axis_filter, float* out,
                               void* scratch) noexcept nogil:
    kernels.resize(image, axis_filter, axis_filter, 1, 0, axis_filter.size, out, scratch)


cdef float compute_lung_contrast(const float* brightness, float* mean) noexcept nogil:
    """Return the standard deviation of the brightness map within the lung box, and write its mean."""
    cdef double count = 0, total = 0, squared_total = 0, value
    cdef Py_ssize_t y, x
    for y in range(LUNG_MARGIN_ROWS, BRIGHTNESS_SIDE - LUNG_MARGIN_ROWS):
        for x in range(LUNG_MARGIN_COLUMNS, BRIGHTNESS_SIDE - LUNG_MARGIN_COLUMNS):
            value = brightness[y * BRIGHTNESS_SIDE + x]
            count, total, squared_total = count + 1, total + value, squared_total + value * value
    mean[0] = total / count
    return sqrt(max(squared_total / count - (total / count) * (total / count), 0.0))


cdef float* apply_scaled_root(float* values, Py_ssize_t count, float gain) noexcept nogil:
    """values <- sqrt(gain * values). Returns their end."""
    cdef Py_ssize_t i
    for i in range(count):
        values[i] = sqrtf(gain * values[i])
    return values + count


cdef float* compute_blob_maps(const Kernels* kernels, const Image* levels, const PyramidFilters* filters, float gain,
                              float* out, void* scratch) noexcept nogil:
    """Write the bright and the dark map of levels[0] minus the enlarged levels[1]. Returns their end."""
    cdef const float* pixels = <const float*>levels[0].pixels
    cdef Py_ssize_t side = levels[0].rows, cell_count = filters.pool.size * filters.pool.size, i
    cdef float* bright = <float*>allocate_from(&scratch, side * side * sizeof(float))
    cdef float* dark = <float*>allocate_from(&scratch, side * side * sizeof(float))
    cdef Image bright_image = Image(bright, FLOAT32, side, side), dark_image = Image(dark, FLOAT32, side, side)
    cdef float band_pass, positive_part
    resize_square(kernels, &levels[1], filters.enlarge, bright, scratch)
    for i in range(side * side):
        band_pass = pixels[i] - bright[i]
        positive_part = (band_pass + fabsf(band_pass)) * <float>0.5  # exact, and vectorises without fast-math
        bright[i] = positive_part * positive_part
        dark[i] = (band_pass - positive_part) * (band_pass - positive_part)
    resize_square(kernels, &bright_image, filters.pool, out, scratch)
    resize_square(kernels, &dark_image, filters.pool, out + cell_count, scratch)
    for i in range(2 * cell_count):
        out[i] = logf(gain * gain * out[i] + <float>1e-6)
    return out + 2 * cell_count
