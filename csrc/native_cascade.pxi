# Complete stages of shape regression, without the GIL. fastcxr/kernels/_cascade.py gives the definition.
cimport cython
from contract cimport FLOAT32, Affine, Image, Kernels, Layer
from libc.stdint cimport uint8_t
from libc.string cimport memcpy

cdef enum:
    POINTS = 64
    CURVE_POINTS = 32  # points of one closed curve
    MAX_LAYERS = 4

cdef double SHAPE_GAIN = 32


@cython.final
cdef class Stage:
    cdef const double[:, ::1] mean, fit, normals
    cdef Hog hog
    cdef bint strips
    cdef double extent
    cdef Py_ssize_t rows, columns, n_features, n_layers, buffer_length
    cdef Layer layers[MAX_LAYERS]
    cdef object arrays  # keeps the pointers alive

    def __cinit__(self, mean, fit, normals, bint strips, double extent, shape, Hog hog, Py_ssize_t n_features, layers):
        cdef const uint8_t[:, :, ::1] weights
        cdef const float[::1] scales
        cdef const float[:, ::1] biases
        self.mean, self.fit, self.normals, self.strips, self.extent, self.hog = mean, fit, normals, strips, extent, hog
        self.rows, self.columns = shape
        self.arrays, self.n_layers, self.n_features = layers, len(layers), n_features
        self.buffer_length = max(n_features, self.rows * self.columns, 4 * self.columns)
        for i, (weights, scales, biases) in enumerate(layers):
            self.layers[i] = Layer(biases.shape[0], weights.shape[1], biases.shape[1], &weights[0, 0, 0], &scales[0],
                                   &biases[0, 0])
            self.buffer_length = max(self.buffer_length, biases.shape[0] * biases.shape[1] + 2 * POINTS)

    def run(self, const float[:, ::1] pixels, double[:, ::1] outline, float[::1] inputs):
        """Write the features and the shape, then move the outline."""
        cdef const Kernels* kernels = active
        cdef Image image = Image(&pixels[0, 0], FLOAT32, pixels.shape[0], pixels.shape[1])
        cdef Scratch scratch = get_thread_scratch(self.get_scratch_size(kernels, image.columns, 1))
        with nogil:
            self.step(kernels, image, 1, &outline[0, 0], self.n_layers, &inputs[0], scratch.aligned)

    cdef size_t get_scratch_size(self, const Kernels* kernels, Py_ssize_t image_columns,
                                 Py_ssize_t count) noexcept nogil:
        cdef Image image = Image(NULL, FLOAT32, 1, image_columns)
        cdef size_t shared = max(kernels.get_resize_scratch_size(&image),
                                 kernels.get_hog_scratch_size(&self.hog.plan, self.columns))
        return (2 * pad_size(count * self.buffer_length * sizeof(float)) + pad_size(count * 6 * sizeof(double)) +
                pad_size(count * 2 * POINTS * sizeof(float)) + shared)

    cdef const float* step(self, const Kernels* kernels, Image image, Py_ssize_t count, double* outlines, bint move,
                           float* features, void* scratch) noexcept nogil:
        """Run on `count` consecutive images, of which `image` is the first. They share each pass over the weights.

        Returns the outputs of the last layer, `buffer_length` apart. `features` receives the first image's, if set.
        """
        cdef Py_ssize_t stride = self.buffer_length, item, i
        cdef float* values = <float*>allocate_from(&scratch, count * stride * sizeof(float))
        cdef float* next_values = <float*>allocate_from(&scratch, count * stride * sizeof(float))
        cdef double* frames = <double*>allocate_from(&scratch, count * 6 * sizeof(double))
        cdef float* shapes = <float*>allocate_from(&scratch, count * 2 * POINTS * sizeof(float))
        cdef size_t shape_size = 2 * POINTS * sizeof(float)
        for item in range(count):
            self.fit_frame(outlines + item * 2 * POINTS, frames + item * 6)
            self.compute_view_features(kernels, &image, outlines + item * 2 * POINTS, frames + item * 6,
                                       values + item * stride, next_values, scratch)
            self.compute_shape_features(outlines + item * 2 * POINTS, frames + item * 6, shapes + item * 2 * POINTS)
            image.pixels = <const float*>image.pixels + image.rows * image.columns
        if features != NULL:
            memcpy(features, values, self.n_features * sizeof(float))
            memcpy(features + self.n_features, shapes, shape_size)
        for i in range(self.n_layers):
            kernels.apply_layer(&self.layers[i], values, count, stride, i + 1 < self.n_layers, next_values)
            values, next_values = next_values, values
            for item in range(count if i == 0 else 0):
                memcpy(values + item * stride + self.layers[0].rows * self.layers[0].outputs,
                       shapes + item * 2 * POINTS, shape_size)
        for item in range(count if move else 0):
            move_outline(outlines + item * 2 * POINTS, frames + item * 6, values + item * stride)
        return values

    cdef void fit_frame(self, const double* outline, double* frame) noexcept nogil:
        """Write the least-squares affine map from the mean outline to `outline`."""
        cdef double[6] sums = [0, 0, 0, 0, 0, 0]
        cdef Py_ssize_t i, j
        for i in range(POINTS):
            for j in range(6):
                sums[j] += self.fit[j % 3, i] * outline[2 * i + j // 3]
        memcpy(frame, sums, sizeof(sums))

    cdef void compute_view_features(self, const Kernels* kernels, const Image* image, const double* outline,
                                    const double* frame, float* out, float* view_pixels, void* scratch) noexcept nogil:
        cdef Image view = Image(view_pixels, FLOAT32, self.rows, self.columns)
        if self.strips:
            self.compute_sampling_lines(outline, frame, out)
            kernels.sample_lines(image, out, self.columns, self.rows, view_pixels)
        else:
            self.warp_frame(kernels, image, frame, view_pixels, scratch)
        compute_whole_hog(kernels, &self.hog.plan, &view, out, scratch)
        kernels.apply_root_normalisation(out, self.n_features)

    cdef void warp_frame(self, const Kernels* kernels, const Image* image, const double* frame, float* out,
                         void* scratch) noexcept nogil:
        cdef double scaled_frame[6]
        cdef Py_ssize_t j
        for j in range(0, 6, 3):
            scaled_frame[j], scaled_frame[j + 1] = frame[j] * self.extent, frame[j + 1] * self.extent
            scaled_frame[j + 2] = frame[j + 2] + (frame[j] + frame[j + 1]) * (1 - self.extent) / 2
        for j in range(6):  # a diverged outline, even NaN, must still give indices inside the image
            scaled_frame[j] = min(scaled_frame[j], 1e5) if scaled_frame[j] > -1e5 else -1e5
        cdef Affine affine = to_index_affine(scaled_frame, self.rows, self.columns)
        kernels.warp(image, &affine, 1, self.rows, self.columns, out, scratch)

    cdef void compute_sampling_lines(self, const double* outline, const double* frame, float* lines) noexcept nogil:
        cdef Py_ssize_t per_point = self.columns // POINTS, i, next_point, j, axis
        cdef double fraction, centre, step, x, y
        for i in range(POINTS):
            next_point = i - i % CURVE_POINTS + (i + 1) % CURVE_POINTS
            for j in range(per_point):
                fraction = <double>j / per_point
                x = self.normals[i, 0] + fraction * (self.normals[next_point, 0] - self.normals[i, 0])
                y = self.normals[i, 1] + fraction * (self.normals[next_point, 1] - self.normals[i, 1])
                for axis in range(2):
                    centre = outline[2 * i + axis] + fraction * (outline[2 * next_point + axis] - outline[2 * i + axis])
                    step = (frame[3 * axis] * x + frame[3 * axis + 1] * y) * (self.extent / self.rows)
                    lines[axis * self.columns + i * per_point + j] = centre - 0.5 - step * (self.rows - 1) / 2
                    lines[(2 + axis) * self.columns + i * per_point + j] = step

    cdef void compute_shape_features(self, const double* outline, const double* frame, float* shape) noexcept nogil:
        cdef double points[2 * POINTS]
        cdef Py_ssize_t i
        map_to_frame(outline, frame, max(frame[0] * frame[4] - frame[1] * frame[3], 1.0), points)
        for i in range(2 * POINTS):
            shape[i] = SHAPE_GAIN * (points[i] - self.mean[i // 2, i % 2])


cdef void map_to_frame(const double* outline, const double* frame, double determinant, double* out) noexcept nogil:
    """Apply the inverse of the affine map `frame`, which has this `determinant`, to `outline`."""
    cdef double x, y
    cdef Py_ssize_t i
    for i in range(POINTS):
        x, y = outline[2 * i] - frame[2], outline[2 * i + 1] - frame[5]
        out[2 * i] = (frame[4] * x - frame[1] * y) / determinant
        out[2 * i + 1] = (frame[0] * y - frame[3] * x) / determinant


cdef void move_outline(double* outline, const double* frame, const float* displacements) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(POINTS):
        outline[2 * i] += frame[0] * displacements[2 * i] + frame[1] * displacements[2 * i + 1]
        outline[2 * i + 1] += frame[3] * displacements[2 * i] + frame[4] * displacements[2 * i + 1]


@cython.final
cdef class Cascade:
    """Stages that move an outline, and a last one whose first output scores it."""
    cdef tuple references  # keeps the pointers alive
    cdef Scratch pointer_buffer
    cdef void** stages
    cdef Py_ssize_t stage_count

    def __cinit__(self, tuple stages):
        self.references, self.stage_count = stages, len(stages)
        self.pointer_buffer = Scratch(self.stage_count * sizeof(void*))
        self.stages = <void**>self.pointer_buffer.aligned
        for i in range(self.stage_count):
            self.stages[i] = <void*><Stage?>stages[i]

    def run(self, const float[:, ::1] pixels, double[:, ::1] outline):
        """Move the outline, and return its score."""
        cdef const Kernels* kernels = active
        cdef Image image = Image(&pixels[0, 0], FLOAT32, pixels.shape[0], pixels.shape[1])
        cdef Scratch scratch = get_thread_scratch(self.get_scratch_size(kernels, image.columns, 1))
        cdef float score
        with nogil:
            self.run_stages(kernels, image, 1, &outline[0, 0], &score, scratch.aligned)
        return score

    cdef size_t get_scratch_size(self, const Kernels* kernels, Py_ssize_t image_columns,
                                 Py_ssize_t count) noexcept nogil:
        cdef size_t size = 0
        cdef Py_ssize_t i
        for i in range(self.stage_count):
            size = max(size, (<Stage>self.stages[i]).get_scratch_size(kernels, image_columns, count))
        return size

    cdef void run_stages(self, const Kernels* kernels, Image image, Py_ssize_t count, double* outlines, float* scores,
                         void* scratch) noexcept nogil:
        cdef Py_ssize_t last = self.stage_count - 1, i
        cdef const float* outputs = NULL
        for i in range(self.stage_count):
            outputs = (<Stage>self.stages[i]).step(kernels, image, count, outlines, i < last, NULL, scratch)
        for i in range(count):
            scores[i] = outputs[i * (<Stage>self.stages[last]).buffer_length]
