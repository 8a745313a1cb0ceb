# The lung finder for a group of images, and the measurements of its result. fastcxr/anatomy/ gives the definitions.
cimport cython
from contract cimport FLOAT32, Filter, Image, Kernels
from libc.math cimport INFINITY, ceil, floor, hypot, tanh
from libc.string cimport memcpy

# Python holds this as a row of doubles.
cdef struct LungGeometry:
    double outline[2 * POINTS]  # (x, y) in pixels
    double affine[6]  # from the unit square of the aligned frame to pixels
    double confidence
    double rows
    double columns
    double pixel_aspect

LUNG_GEOMETRY_LENGTH = sizeof(LungGeometry) // sizeof(double)

cdef struct Downsampling:
    Image image
    float full_scale
    const Filter* down
    const Filter* across


@cython.final
cdef class LungFinder:
    cdef Cascade cascade
    cdef const double[:, ::1] initial_outline
    cdef Py_ssize_t side_length, min_side_length
    cdef object get_filter

    def __cinit__(self, Cascade cascade, initial_outline, Py_ssize_t side_length, Py_ssize_t min_side_length,
                  get_filter):
        self.cascade, self.initial_outline, self.get_filter = cascade, initial_outline, get_filter
        self.side_length, self.min_side_length = side_length, min_side_length

    def locate(self, list sources, double[:, ::1] out, Stage classifier=None, float[:, ::1] scores=None):
        """Write the geometry of each `SourceImage` to its row of `out`. An unusable image has a confidence of 0.

        A `classifier` runs at the final outline, and writes its first outputs to the image's row of `scores`.
        """
        cdef const Kernels* kernels = active
        cdef Py_ssize_t count = len(sources), side = self.side_length, i
        cdef LungGeometry* results = <LungGeometry*>&out[0, 0]
        cdef Scratch task_buffer = Scratch(count * sizeof(Downsampling))
        cdef Downsampling* tasks = <Downsampling*>task_buffer.aligned
        cdef size_t shared_size = self.cascade.get_scratch_size(kernels, side, count)
        cdef SourceImage source
        cdef AxisFilter down, across
        filters = []  # keeps the pointers alive
        if classifier is not None:
            shared_size = max(shared_size, classifier.get_scratch_size(kernels, side, count))
        for i in range(count):
            source = sources[i]
            down, across = self.get_filter(source.image.rows, side), self.get_filter(source.image.columns, side)
            filters += down, across
            tasks[i] = Downsampling(source.image, source.full_scale, &down.filter, &across.filter)
            results[i].rows, results[i].columns = source.image.rows, source.image.columns
            results[i].pixel_aspect = source.pixel_aspect
            shared_size = max(shared_size, kernels.get_resize_scratch_size(&source.image))
        cdef Scratch scratch = get_thread_scratch(pad_size(count * side * side * sizeof(float)) +
                                                  pad_size(count * 2 * POINTS * sizeof(double)) +
                                                  2 * pad_size(count * sizeof(float)) + shared_size)
        with nogil:
            self.locate_all(kernels, tasks, count, results, classifier, scores, scratch.aligned)

    cdef void locate_all(self, const Kernels* kernels, const Downsampling* tasks, Py_ssize_t count,
                         LungGeometry* results, Stage classifier, float[:, ::1] scores, void* scratch) noexcept nogil:
        cdef Py_ssize_t side = self.side_length, i, j
        cdef float* pixels = <float*>allocate_from(&scratch, count * side * side * sizeof(float))
        cdef double* outlines = <double*>allocate_from(&scratch, count * 2 * POINTS * sizeof(double))
        cdef float* log_odds = <float*>allocate_from(&scratch, count * sizeof(float))
        cdef bint* is_usable = <bint*>allocate_from(&scratch, count * sizeof(bint))
        cdef float* downsampled
        cdef const float* outputs
        for i in range(count):
            downsampled = pixels + i * side * side
            is_usable[i] = resize_rows(kernels, &tasks[i].image, tasks[i].down, tasks[i].across, tasks[i].full_scale, 0,
                                       side, downsampled, scratch)
            if is_usable[i]:
                is_usable[i] = stretch_image(kernels, downsampled, side, side)
            else:
                for j in range(side * side):
                    downsampled[j] = 0
            memcpy(outlines + i * 2 * POINTS, &self.initial_outline[0, 0], 2 * POINTS * sizeof(double))
        self.cascade.run_stages(kernels, Image(pixels, FLOAT32, side, side), count, outlines, log_odds, scratch)
        for i in range(count):
            self.write_result(outlines + i * 2 * POINTS, log_odds[i] if is_usable[i] else -INFINITY, &results[i])
        if classifier is not None:
            outputs = classifier.step(kernels, Image(pixels, FLOAT32, side, side), count, outlines, False, NULL,
                                      scratch)
            for i in range(count):
                memcpy(&scores[i, 0], outputs + i * classifier.buffer_length, scores.shape[1] * sizeof(float))

    cdef void write_result(self, const double* outline, double log_odds, LungGeometry* result) noexcept nogil:
        """Scale `outline` to the image, or the initial outline if it is implausible."""
        cdef double* affine = result.affine
        cdef double side = self.side_length
        cdef Py_ssize_t i
        (<Stage>self.cascade.stages[0]).fit_frame(outline, affine)
        # A singular, reflected or extreme transform could not be inverted or used for warping.
        cdef double relative_area = (affine[0] * affine[4] - affine[1] * affine[3]) / (side * side)
        cdef bint is_large_enough = min(result.rows, result.columns) >= self.min_side_length
        if not (0.01 < relative_area < 10 and is_large_enough and log_odds > -INFINITY):
            outline, log_odds = &self.initial_outline[0, 0], -INFINITY
        for i in range(POINTS):
            result.outline[2 * i] = outline[2 * i] * (result.columns / side)
            result.outline[2 * i + 1] = outline[2 * i + 1] * (result.rows / side)
        (<Stage>self.cascade.stages[0]).fit_frame(result.outline, affine)
        result.confidence = 0.5 + 0.5 * tanh(log_odds / 2)


cdef void compute_lung_box(const LungGeometry* lungs, double* box) noexcept nogil:
    """Write the left, top, right and bottom of the outline in whole pixels, clipped to the image."""
    cdef double low, high, length
    cdef Py_ssize_t axis, i
    for axis in range(2):
        low = high = lungs.outline[axis]
        for i in range(POINTS):
            low, high = min(low, lungs.outline[2 * i + axis]), max(high, lungs.outline[2 * i + axis])
        length = lungs.rows if axis else lungs.columns
        box[axis], box[2 + axis] = min(max(floor(low), 0.0), length - 1), min(max(ceil(high), 1.0), length)


cdef void compute_frame_size(const LungGeometry* lungs, double* size) noexcept nogil:
    """Write the physical width and height of the aligned frame, in pixel widths."""
    cdef Py_ssize_t axis
    for axis in range(2):
        size[axis] = hypot(lungs.affine[axis], lungs.affine[3 + axis] * lungs.pixel_aspect)


cdef void compute_aligned_outline(const LungGeometry* lungs, double* out) noexcept nogil:
    cdef const double* affine = &lungs.affine[0]
    map_to_frame(lungs.outline, affine, affine[0] * affine[4] - affine[1] * affine[3], out)


def measure_lungs(const double[::1] geometry, double[::1] box, double[::1] frame_size, double[::1] aligned_outline):
    cdef const LungGeometry* lungs = <const LungGeometry*>&geometry[0]
    compute_lung_box(lungs, &box[0])
    compute_frame_size(lungs, &frame_size[0])
    compute_aligned_outline(lungs, &aligned_outline[0])
