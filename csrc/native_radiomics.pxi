# pyradiomics' first-order and texture features, from a region's sorted values and its texture counts.
#
# Grey levels i run from 1. Each function writes its features in the order that fastcxr/kernels/_radiomics.py names.
cimport cython
from contract cimport FLOAT32, Image, Kernels, TextureCounts
from libc.float cimport DBL_EPSILON
from libc.math cimport fabs, log2, sqrt
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.stdlib cimport calloc, free, qsort
from libc.string cimport memcpy, memset

cdef enum:
    N_FIRST_ORDER = 18
    N_GLCM_FEATURES = 24
    N_SIZE_FEATURES = 16
    SMALL_ZONE_LIMIT = 64  # pixels. Smaller zones are counted in a table, and the few others are sorted.

cdef struct Entry:  # of a matrix of runs, zones or dependence
    int32_t size
    int32_t level
    double count  # fractional if directions are weighted

ctypedef fused pair_count:
    int32_t
    double


@cython.final
cdef class Region:
    """The texture counts of one region, and the buffers for computing its features."""
    cdef TextureCounts counts
    cdef Py_ssize_t n_pixels, max_level  # the highest level that occurs
    cdef double* level_counts
    cdef double* sums  # (5, levels), temporary storage for each method
    cdef int32_t* small_zones  # (SMALL_ZONE_LIMIT, levels)
    cdef Entry* entries
    cdef Scratch lists
    cdef void* zeroed

    def __cinit__(self, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t levels, Py_ssize_t n_pixels):
        cdef Py_ssize_t lengths = max(rows, columns) + 1, max_runs = rows * (columns + 2) + 16
        cdef Py_ssize_t max_entries = min(n_pixels,
                                          levels * max(lengths, SMALL_ZONE_LIMIT) + n_pixels // SMALL_ZONE_LIMIT)
        self.lists = Scratch(3 * max_runs * sizeof(int32_t) + max_entries * sizeof(Entry))
        self.zeroed = calloc(levels, (6 + 9) * 8 + (SMALL_ZONE_LIMIT + 9 + 4 * levels + 4 * lengths) * sizeof(int32_t))
        if self.zeroed == NULL:
            raise MemoryError("cannot allocate the texture matrices")
        self.n_pixels, self.counts.levels, self.counts.lengths = n_pixels, levels, lengths
        self.level_counts = <double*>self.zeroed
        self.sums = self.level_counts + levels
        self.counts.tone_sums = <int64_t*>(self.sums + 5 * levels)
        self.small_zones = <int32_t*>(self.counts.tone_sums + 9 * levels)
        self.counts.dependence = self.small_zones + SMALL_ZONE_LIMIT * levels
        self.counts.pairs = self.counts.dependence + 9 * levels
        self.counts.runs = self.counts.pairs + 4 * levels * levels
        self.counts.zone_levels = <int32_t*>self.lists.aligned
        self.counts.zone_sizes = self.counts.zone_levels + max_runs
        self.counts.parents = self.counts.zone_sizes + max_runs
        self.entries = <Entry*>(self.counts.parents + max_runs)

    def __dealloc__(self):
        free(self.zeroed)

    def compute_features(self, image, const uint8_t[:, ::1] mask, sorted_values, const double[::1] edges,
                         double[::1] isotropic, double[:, ::1] by_direction, double[:, :, ::1] scaled,
                         int32_t[:, ::1] level_image):
        """Write the features, and return the number of levels that occur and whether each direction has a pair.

        `isotropic` receives the first-order, GLSZM, GLDM and NGTDM features; `by_direction` those of the GLCM except
        the last, and of the GLRLM. `scaled`, zeros of (4, levels, levels), gets p[i, j] / sqrt(px[i] px[j]) for j <= i.
        `scaled` and `level_image`, which gets the level of each pixel, may be None.
        """
        cdef const Kernels* kernels = active
        cdef Stack stack = Stack(image), values = Stack(sorted_values[None])
        cdef Scratch scratch = Scratch(kernels.get_texture_scratch_size(stack.first.columns))
        cdef const uint8_t* inside = NULL if mask is None else &mask[0, 0]
        cdef Py_ssize_t direction, n_zones, n_levels = 0, i, matrix_size = self.counts.levels * self.counts.levels
        cdef bint[4] has_pairs
        self.counts.level_image = NULL if level_image is None else &level_image[0, 0]
        with nogil:
            n_zones = kernels.count_texture(&stack.first, inside, &edges[0], &self.counts, scratch.aligned)
            for direction in range(4):
                self.compute_glrlm(direction, &by_direction[direction, N_GLCM_FEATURES])
                has_pairs[direction] = compute_glcm(self.counts.pairs + direction * matrix_size, self.counts.levels,
                                                    self.max_level, True, self.sums, &by_direction[direction, 0],
                                                    NULL if scaled is None else &scaled[direction, 0, 0])
            self.compute_first_order(kernels, &values.first, &isotropic[0])
            self.compute_size_features(self.entries, self.list_zones(n_zones), &isotropic[N_FIRST_ORDER])
            self.compute_size_features(self.entries, self.list_dependence(),
                                       &isotropic[N_FIRST_ORDER + N_SIZE_FEATURES])
            # Dependence lacks the last two size features.
            self.compute_ngtdm(self.sum_tone_differences(), &isotropic[N_FIRST_ORDER + 2 * N_SIZE_FEATURES - 2])
            for i in range(1, self.max_level + 1):
                n_levels += self.level_counts[i] > 0
        return n_levels, has_pairs

    def count_zones(self, image, const uint8_t[:, ::1] mask, const double[::1] edges):
        """Return the number of zones, without computing features."""
        cdef Stack stack = Stack(image)
        cdef Scratch scratch = Scratch(active.get_texture_scratch_size(stack.first.columns))
        return active.count_texture(&stack.first, &mask[0, 0], &edges[0], &self.counts, scratch.aligned)

    # The next four methods follow `compute_features`. They evaluate its formulas on matrices that the caller counted.

    def copy_runs(self, int32_t[:, :, ::1] out):
        """Write the run counts, by (direction, length, level)."""
        memcpy(&out[0, 0, 0], self.counts.runs, 4 * self.counts.lengths * self.counts.levels * sizeof(int32_t))

    def write_pair_features(self, const double[:, ::1] pairs, bint is_symmetric, double[::1] out,
                            double[:, ::1] scaled):
        """Write the GLCM features except the last, and return whether there is a pair. See `compute_glcm`."""
        cdef bint has_pairs
        with nogil:
            has_pairs = compute_glcm(&pairs[0, 0], self.counts.levels, self.max_level, is_symmetric, self.sums,
                                     &out[0], NULL if scaled is None else &scaled[0, 0])
        return has_pairs

    def write_size_features(self, const double[:, ::1] matrix, double[::1] out):
        """Write the features of a matrix of runs or dependence, by (size, level). It has a non-zero count."""
        cdef Py_ssize_t size, level, n = 0
        cdef double pixel_count = 0, total = 0
        for size in range(matrix.shape[0]):
            for level in range(matrix.shape[1]):
                n += matrix[size, level] != 0
        cdef Scratch scratch = Scratch(n * sizeof(Entry))
        cdef Entry* entries = <Entry*>scratch.aligned
        n = 0
        for size in range(matrix.shape[0]):
            for level in range(matrix.shape[1]):
                if matrix[size, level] != 0:
                    entries[n] = Entry(size, level, matrix[size, level])
                    pixel_count, total, n = pixel_count + size * entries[n].count, total + entries[n].count, n + 1
        self.compute_size_features(entries, n, &out[0])
        out[15] = total / pixel_count

    def write_tone_features(self, const double[::1] tone_differences, double[::1] out):
        """Write the NGTDM features, from the sum of the absolute differences at each level."""
        self.compute_ngtdm(&tone_differences[0], &out[0])

    cdef void compute_first_order(self, const Kernels* kernels, const Image* sorted_values, double* out) noexcept nogil:
        cdef Py_ssize_t n = self.n_pixels, i
        cdef double p10 = compute_quantile(sorted_values, 0.1), p90 = compute_quantile(sorted_values, 0.9), p, power
        cdef Py_ssize_t start = count_below(sorted_values, p10, False), stop = count_below(sorted_values, p90, True)
        cdef Image middle = Image(<const char*>sorted_values.pixels +
                                  start * (4 if sorted_values.type == FLOAT32 else 8), sorted_values.type, 1,
                                  stop - start)
        cdef double[5] moments = [0, 0, 0, 0, 0]
        memset(out, 0, N_FIRST_ORDER * sizeof(double))
        out[0], out[1], out[2] = p10, p90, compute_quantile(sorted_values, 0.75) - compute_quantile(sorted_values, 0.25)
        out[3], out[4], out[5] = compute_quantile(sorted_values, 0.5), get_value(sorted_values,
                                                                                 0), get_value(sorted_values, n - 1)
        if stop > start:
            kernels.compute_central_moments(&middle, moments)
        out[6], out[9] = out[5] - out[4], moments[1]
        kernels.compute_central_moments(sorted_values, moments)
        out[7], out[8], out[10], power = moments[0], moments[1], moments[2], moments[2] + moments[0] * moments[0]
        if out[10] * out[10] > 0:
            out[11], out[12] = moments[3] / (out[10] * sqrt(out[10])), moments[4] / (out[10] * out[10])
        out[13], out[14], out[15] = sqrt(power), n * power, n * power
        for i in range(1, self.max_level + 1):
            p = self.level_counts[i] / n
            out[16] += compute_entropy_term(p)
            out[17] += p * p

    cdef void compute_glrlm(self, Py_ssize_t direction, double* out) noexcept nogil:
        """Also derives the pixel count of each level and the GLCM's diagonal from the runs."""
        cdef Py_ssize_t levels = self.counts.levels, i
        cdef Py_ssize_t n = self.list_entries(self.counts.runs + direction * self.counts.lengths * levels, levels, 1,
                                              self.counts.lengths, self.n_pixels)
        cdef Entry run
        for i in range(n):
            run = self.entries[i]
            self.counts.pairs[(direction * levels + run.level) * levels + run.level] += (
                (run.size - 1) * <int32_t>run.count)
            if direction == 0:
                self.level_counts[run.level] += run.size * run.count
                self.max_level = max(self.max_level, run.level)
        self.compute_size_features(self.entries, n, out)

    cdef Py_ssize_t list_entries(self, const int32_t* matrix, Py_ssize_t size_stride, Py_ssize_t level_stride,
                                 Py_ssize_t sizes, int64_t pixels) noexcept nogil:
        """List the non-zero entries by ascending size, until they cover `pixels` pixels."""
        cdef Py_ssize_t n = 0, size = 1, level
        cdef int32_t count
        while size < sizes and pixels > 0:
            for level in range(1, self.counts.levels):
                count = matrix[size * size_stride + level * level_stride]
                if count:
                    self.entries[n] = Entry(size, level, count)
                    pixels -= size * count
                    n += 1
            size += 1
        return n

    cdef Py_ssize_t list_zones(self, Py_ssize_t n_zones) noexcept nogil:
        cdef const int32_t* sizes = self.counts.zone_sizes
        cdef Py_ssize_t i, n, first, end
        for i in range(n_zones):
            self.small_zones[sizes[i] * (sizes[i] < SMALL_ZONE_LIMIT) * self.counts.levels +
                             self.counts.zone_levels[i]] += 1
        n = first = end = self.list_entries(self.small_zones, self.counts.levels, 1, SMALL_ZONE_LIMIT, self.n_pixels)
        for i in range(n_zones):
            if sizes[i] >= SMALL_ZONE_LIMIT:
                self.entries[end] = Entry(sizes[i], self.counts.zone_levels[i], 1)
                end += 1
        qsort(self.entries + first, end - first, sizeof(Entry), compare_entries)
        for i in range(first, end):
            if n > first and compare_entries(self.entries + n - 1, self.entries + i) == 0:
                self.entries[n - 1].count += 1
            else:
                self.entries[n] = self.entries[i]
                n += 1
        return n

    cdef Py_ssize_t list_dependence(self) noexcept nogil:
        """A pixel's size is 1 more than its equal neighbours. The count for eight is the remainder."""
        cdef int32_t* dependence = self.counts.dependence
        cdef Py_ssize_t i, j
        for i in range(1, self.max_level + 1):
            dependence[9 * i + 8] = <int32_t>self.level_counts[i]
            for j in range(8):
                dependence[9 * i + 8] -= dependence[9 * i + j]
        return self.list_entries(dependence - 1, 1, 9, 10, 10 * <int64_t>self.n_pixels)

    cdef void compute_size_features(self, const Entry* entries, Py_ssize_t n, double* out) noexcept nogil:
        """Run, zone and dependence matrices all count (level i, size j), so they share these formulas."""
        cdef double* by_level = self.sums
        cdef double total = 0, mean_i = 0, mean_j = 0, size_probability = 0, p, i, j, low, small
        cdef Py_ssize_t index
        memset(by_level, 0, self.counts.levels * sizeof(double))
        memset(out, 0, N_SIZE_FEATURES * sizeof(double))
        for index in range(n):
            total += entries[index].count
            mean_i += entries[index].count * entries[index].level
            mean_j += entries[index].count * entries[index].size
        mean_i, mean_j = mean_i / total, mean_j / total
        for index in range(n):
            p, i, j = entries[index].count / total, entries[index].level, entries[index].size
            low, small = p / (i * i), 1 / (j * j)
            out[0] += p * small
            out[1] += p * j * j
            out[2] += low
            out[3] += p * i * i
            out[4] += low * small
            out[5] += p * i * i * small
            out[6] += low * j * j
            out[7] += p * i * i * j * j
            out[8] += p * (i - mean_i) * (i - mean_i)
            out[9] += p * (j - mean_j) * (j - mean_j)
            out[10] += compute_entropy_term(p)
            by_level[entries[index].level] += p
            size_probability += p
            if index + 1 == n or entries[index + 1].size != entries[index].size:
                out[13] += size_probability * size_probability
                size_probability = 0
        for index in range(self.counts.levels):
            out[14] += by_level[index] * by_level[index]
        out[11], out[12], out[15] = total * out[14], total * out[13], total / self.n_pixels

    cdef const double* sum_tone_differences(self) noexcept nogil:
        cdef double* s = self.sums + self.counts.levels
        cdef Py_ssize_t i, j
        for i in range(1, self.max_level + 1):
            s[i] = 0
            for j in range(1, 9):
                s[i] += self.counts.tone_sums[9 * i + j] / <double>j
        return s

    cdef void compute_ngtdm(self, const double* s, double* out) noexcept nogil:
        cdef double* p = self.sums
        cdef double weighted = 0, total = 0, busyness_divisor = 0, complexity = 0, contrast = 0, strength = 0
        cdef double difference
        cdef Py_ssize_t i, j, n_present = 0
        for i in range(1, self.max_level + 1):
            p[i] = self.level_counts[i] / self.n_pixels
            weighted, total, n_present = weighted + p[i] * s[i], total + s[i], n_present + (p[i] > 0)
            for j in range(1, i if p[i] else 0):
                if p[j]:
                    difference = i - j
                    busyness_divisor += 2 * fabs(i * self.level_counts[i] -
                                                 j * self.level_counts[j]) / self.n_pixels
                    complexity += 2 * difference * (p[i] * s[i] + p[j] * s[j]) / (p[i] + p[j])
                    contrast += 2 * p[i] * p[j] * difference * difference
                    strength += 2 * (p[i] + p[j]) * difference * difference
        out[0], out[1] = weighted / busyness_divisor if busyness_divisor else 0, 1 / weighted if weighted else 1e6
        out[2], out[4] = complexity / self.n_pixels, strength / total if total else 0
        out[3] = contrast * total / self.n_pixels / max(1, n_present * (n_present - 1))


cdef Marginal summarize_marginal(double* p, Py_ssize_t n) noexcept nogil:
    """Return the statistics of p[1..n], and replace each non-zero probability by its inverse square root."""
    cdef Marginal marginal = Marginal(0, 0, 0, 0)
    cdef Py_ssize_t i
    for i in range(1, n + 1):
        marginal.mean += p[i] * i
        marginal.entropy += compute_entropy_term(p[i])
        marginal.level_count += p[i] > 0
    for i in range(1, n + 1):
        marginal.variance += p[i] * (i - marginal.mean) * (i - marginal.mean)
        p[i] = 1 / sqrt(p[i]) if p[i] else 0
    return marginal


cdef bint compute_glcm(const pair_count* pairs, Py_ssize_t levels, Py_ssize_t n, bint is_symmetric, double* sums,
                       double* out, double* scaled) noexcept nogil:
    """Write the GLCM features except the last, and return whether `pairs`, of (levels, levels), has any in 1..n.

    With `is_symmetric`, the transpose is added, and only j <= i is visited. `sums` is scratch of (5, levels).
    `scaled`, zeros in the shape of `pairs` or NULL, gets p[i, j] / sqrt(px[i] py[j]).
    """
    cdef Py_ssize_t i, j
    cdef double* px = sums
    cdef double* by_difference = px + levels
    cdef double* by_sum = by_difference + levels
    cdef double* py = px if is_symmetric else by_sum + 2 * levels
    cdef double p, multiplicity, total = 0
    cdef Marginal x, y
    memset(sums, 0, 5 * levels * sizeof(double))
    memset(out, 0, N_GLCM_FEATURES * sizeof(double))
    for i in range(1, n + 1):
        for j in range(1, n + 1):
            total += pairs[i * levels + j]
    if total == 0:
        return False
    total *= 1 + is_symmetric
    for i in range(1, n + 1):
        for j in range(1, (i if is_symmetric else n) + 1):
            p = <double>pairs[i * levels + j] + (pairs[j * levels + i] if is_symmetric else 0)
            if p:
                p, multiplicity = p / total, 1 + (is_symmetric and i != j)
                if scaled != NULL:
                    scaled[i * levels + j] = p
                px[i] += p
                py[j] += (multiplicity - is_symmetric) * p
                by_difference[max(i - j, j - i)] += multiplicity * p
                by_sum[i + j] += multiplicity * p
                out[18] += multiplicity * p * p
                out[19] += multiplicity * compute_entropy_term(p)
                out[20] = max(out[20], p)
    x = summarize_marginal(px, n)
    y = x if is_symmetric else summarize_marginal(py, n)
    for i in range(n):
        add_difference_terms(out, by_difference[i], i, n)
        out[8] += compute_entropy_term(by_difference[i])
    for i in range(n):
        out[7] += by_difference[i] * (i - out[1]) * (i - out[1])
    if scaled != NULL:
        for i in range(1, n + 1):
            for j in range(1, (i if is_symmetric else n) + 1):
                scaled[i * levels + j] *= px[i] * py[j]
    for i in range(2, 2 * n + 1):
        add_cluster_terms(out, by_sum[i], i - (x.mean + y.mean))
        out[15] += compute_entropy_term(by_sum[i])
    derive_joint_features(out, x, y)
    return True


cdef inline double compute_entropy_term(double p) noexcept nogil:
    """Return -p log2(p), one term of an entropy."""
    return -p * log2(p + DBL_EPSILON) if p else 0


cdef int compare_entries(const void* first, const void* second) noexcept nogil:
    cdef const Entry* a = <const Entry*>first
    cdef const Entry* b = <const Entry*>second
    return a.size - b.size or a.level - b.level


cdef inline double get_value(const Image* values, Py_ssize_t i) noexcept nogil:
    return (<const float*>values.pixels)[i] if values.type == FLOAT32 else (<const double*>values.pixels)[i]


cdef double compute_quantile(const Image* sorted_values, double fraction) noexcept nogil:
    cdef double position = fraction * (sorted_values.columns - 1)
    cdef Py_ssize_t i = <Py_ssize_t>position
    cdef double below = get_value(sorted_values, i)
    cdef double above = get_value(sorted_values, min(i + 1, sorted_values.columns - 1))
    return below + (above - below) * (position - i)


cdef Py_ssize_t count_below(const Image* sorted_values, double bound, bint or_equal) noexcept nogil:
    cdef Py_ssize_t low = 0, high = sorted_values.columns, middle
    while low < high:
        middle = (low + high) // 2
        if get_value(sorted_values, middle) < bound or (or_equal and get_value(sorted_values, middle) == bound):
            low = middle + 1
        else:
            high = middle
    return low
