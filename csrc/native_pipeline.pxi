# Resamples a group of images to their views and computes their features, releasing the GIL once.
# fastcxr/kernels/_pipeline.py builds the plans and checks the arguments.
cimport cython
from contract cimport FLOAT32, Filter, Image, Kernels


cdef class NativeFeature:
    """Computes `length` values from a view, which is float32 in [0, 1]. Threads share an instance."""
    cdef readonly Py_ssize_t length
    cdef readonly tuple shape  # of the view, or None if any shape is accepted
    cdef readonly bint needs_lungs

    cdef size_t get_scratch_size(self, const Kernels* kernels, const Image* view) noexcept nogil:
        return 0

    cdef void write_values(self, const Kernels* kernels, const Image* view, const LungGeometry* lungs, float* out,
                           void* scratch) noexcept nogil:
        pass

    def run(self, pixels, const double[::1] geometry, float[::1] out):
        cdef const Kernels* kernels = active
        cdef Stack view = Stack(pixels)
        cdef const LungGeometry* lungs = <const LungGeometry*>&geometry[0] if self.needs_lungs else NULL
        cdef Scratch scratch = get_thread_scratch(self.get_scratch_size(kernels, &view.first))
        with nogil:
            self.write_values(kernels, &view.first, lungs, &out[0], scratch.aligned)


cdef enum:
    INVALID_PIXELS = -1

cdef struct FeatureStep:
    void* feature  # a NativeFeature
    Py_ssize_t view_index
    Py_ssize_t output_index
    Py_ssize_t first_column

cdef struct OutputMatrix:
    float* values
    Py_ssize_t columns

cdef struct ViewTask:
    Image view  # its pixels are NULL if the view is temporary
    const Filter* down  # NULL for an aligned view
    const Filter* across

cdef struct ImageTask:
    Image image
    float full_scale
    const LungGeometry* lungs
    Py_ssize_t row
    ViewTask* views
    Py_ssize_t status  # 0, INVALID_PIXELS, or 1 plus the index of the step that wrote NaN or infinity


@cython.final
cdef class Pipeline:
    cdef list views, step_arguments
    cdef object get_filter
    cdef Scratch step_buffer
    cdef FeatureStep* steps
    cdef Py_ssize_t view_count, step_count

    def __cinit__(self, list views, list steps, get_filter):
        """`views` has (shape or None, is aligned), and `steps` has (feature, view index, output index, column)."""
        cdef Py_ssize_t i
        self.views, self.step_arguments, self.get_filter = views, steps, get_filter
        self.view_count, self.step_count = len(views), len(steps)
        self.step_buffer = Scratch(self.step_count * sizeof(FeatureStep))
        self.steps = <FeatureStep*>self.step_buffer.aligned
        for i, (feature, view_index, output_index, first_column) in enumerate(steps):
            self.steps[i] = FeatureStep(<void*><NativeFeature?>feature, view_index, output_index, first_column)

    def run(self, list sources, const double[:, ::1] geometries, list view_arrays, tuple outputs, list rows):
        """Write the features of `sources[i]` to `rows[i]` of the `outputs`, and return the status of each source.

        `view_arrays[i][j]` receives view j of source i, unless it or `view_arrays` is None.
        """
        cdef const Kernels* kernels = active
        cdef Py_ssize_t count = len(sources), i, j
        cdef Scratch task_buffer = Scratch(pad_size(count * sizeof(ImageTask)) +
                                           pad_size(len(outputs) * sizeof(OutputMatrix)) +
                                           count * self.view_count * sizeof(ViewTask))
        cdef void* cursor = task_buffer.aligned
        cdef ImageTask* tasks = <ImageTask*>allocate_from(&cursor, count * sizeof(ImageTask))
        cdef OutputMatrix* matrices = <OutputMatrix*>allocate_from(&cursor, len(outputs) * sizeof(OutputMatrix))
        cdef ViewTask* view_task = <ViewTask*>cursor
        cdef size_t scratch_size = 0
        cdef SourceImage source
        cdef Stack matrix
        cdef list references = []  # keeps the pointers alive
        for i in range(len(outputs)):
            matrix = Stack(outputs[i])
            matrices[i] = OutputMatrix(<float*>matrix.first.pixels, matrix.first.columns)
        for i in range(count):
            source = sources[i]
            tasks[i] = ImageTask(source.image, source.full_scale, NULL, rows[i], view_task, 0)
            if geometries is not None:
                tasks[i].lungs = <const LungGeometry*>&geometries[i, 0]
            for j in range(self.view_count):
                self.plan_view(&source.image, j, view_arrays and view_arrays[i][j], view_task, references)
                scratch_size = max(scratch_size, self.get_scratch_size(kernels, &source.image, j, &view_task.view))
                view_task += 1
        cdef Scratch scratch = get_thread_scratch(scratch_size)
        with nogil:
            for i in range(count):
                tasks[i].status = self.process_image(kernels, &tasks[i], matrices, scratch.aligned)
        return [tasks[i].status for i in range(count)]

    cdef void plan_view(self, const Image* image, Py_ssize_t view_index, array, ViewTask* task,
                        list references) except *:
        cdef AxisFilter down, across
        cdef Py_ssize_t rows = image.rows, columns = image.columns
        shape, is_aligned = self.views[view_index]
        if shape is not None:
            rows, columns = shape
        task[0] = ViewTask(Image(NULL, FLOAT32, rows, columns), NULL, NULL)
        if array is not None:
            task.view = Stack(array).first
        if not is_aligned:
            down, across = self.get_filter(image.rows, rows), self.get_filter(image.columns, columns)
            references += down, across
            task.down, task.across = &down.filter, &across.filter

    cdef size_t get_scratch_size(self, const Kernels* kernels, const Image* image, Py_ssize_t view_index,
                                 const Image* view) noexcept nogil:
        cdef size_t shared_size = get_warp_scratch_size(kernels, image, view.rows, view.columns)
        cdef Py_ssize_t i
        for i in range(self.step_count):
            if self.steps[i].view_index == view_index:
                shared_size = max(shared_size, (<NativeFeature>self.steps[i].feature).get_scratch_size(kernels, view))
        return get_float_image_size(view) + shared_size

    cdef Py_ssize_t process_image(self, const Kernels* kernels, const ImageTask* task, const OutputMatrix* matrices,
                                  void* scratch) noexcept nogil:
        cdef Py_ssize_t view_index, i
        cdef const FeatureStep* step
        cdef const ViewTask* view_task
        cdef Image view
        cdef void* shared
        cdef float* pixels
        cdef float* out
        cdef bint is_valid
        for view_index in range(self.view_count):
            view_task, shared = &task.views[view_index], scratch
            view = view_task.view
            if view.pixels == NULL:
                view.pixels = allocate_from(&shared, get_float_image_size(&view))
            pixels = <float*>view.pixels
            if view_task.down == NULL:
                is_valid = warp_image(kernels, &task.image, task.lungs.affine, task.full_scale, view.rows, view.columns,
                                      pixels, shared)
            else:
                is_valid = resize_rows(kernels, &task.image, view_task.down, view_task.across, task.full_scale, 0,
                                       view.rows, pixels, shared)
            if not is_valid:
                return INVALID_PIXELS
            stretch_image(kernels, pixels, view.rows, view.columns)
            # The features of a view run while it is in the cache.
            for i in range(self.step_count):
                step = &self.steps[i]
                if step.view_index != view_index:
                    continue
                out = matrices[step.output_index].values + task.row * matrices[step.output_index].columns
                out += step.first_column
                (<NativeFeature>step.feature).write_values(kernels, &view, task.lungs, out, shared)
                if not has_valid_pixels(kernels, Image(out, FLOAT32, 1, (<NativeFeature>step.feature).length)):
                    return 1 + i
        return 0
