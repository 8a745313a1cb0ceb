cimport cython
from contract cimport CHUNK_LENGTH, CHUNK_WORDS, PADDING_ROW_COUNT, Kernels, RowSummary, SearchRows, TopK
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset


@cython.final
cdef class QuantisedRows:
    """Rows of float32 or float64 for the top-k search, and the memory for their codes, which `quantise` fills."""
    cdef SearchRows rows
    cdef object buffers  # keeps the memory alive

    def __cinit__(self, values, const double[::1] origin, bint is_normalised, const int64_t[::1] indices,
                  const int64_t[:, ::1] groups):
        cdef Stack stack = Stack(values)
        cdef Py_ssize_t count = stack.first.rows, length = stack.first.columns
        cdef Py_ssize_t chunk_count = (length + CHUNK_LENGTH - 1) // CHUNK_LENGTH
        cdef size_t row_bytes = chunk_count * CHUNK_LENGTH
        cdef Scratch codes = Scratch((count + PADDING_ROW_COUNT) * row_bytes)
        cdef Scratch summaries = Scratch(count * sizeof(RowSummary))
        memset(<char*>codes.aligned + count * row_bytes, 0, PADDING_ROW_COUNT * row_bytes)
        self.buffers = (stack, origin, indices, groups, codes, summaries)
        self.rows.values, self.rows.is_double = stack.first.pixels, stack.first.type == FLOAT64
        self.rows.count, self.rows.length, self.rows.chunk_count = count, length, chunk_count
        self.rows.origin, self.rows.is_normalised = &origin[0], is_normalised
        self.rows.indices, self.rows.groups, self.rows.group_count = &indices[0], &groups[0, 0], groups.shape[1]
        self.rows.codes, self.rows.summaries = <int32_t*>codes.aligned, <RowSummary*>summaries.aligned

    def quantise(self, Py_ssize_t start, Py_ssize_t stop):
        """Round rows start..stop. Returns the index of a non-finite row, or -1."""
        cdef Scratch scratch = Scratch(self.rows.chunk_count * CHUNK_LENGTH * sizeof(float))
        cdef Py_ssize_t invalid_index
        with nogil:
            invalid_index = active.quantise_rows(&self.rows, start, stop, scratch.aligned)
        return invalid_index


@cython.final
cdef class TopKSearch:
    """Quantised queries, packed in panels, and their max-heaps: the rows of `distances` and `indices`."""
    cdef TopK search
    cdef const Kernels* kernels  # the layout of a panel depends on the ISA
    cdef object buffers
    cdef readonly Py_ssize_t panel_count

    def __cinit__(self, QuantisedRows queries, const int64_t[::1] index_stops, double[:, ::1] distances,
                  int64_t[:, ::1] indices):
        self.kernels = active
        cdef Py_ssize_t panel_size = self.kernels.query_panel_size
        self.panel_count = (queries.rows.count + panel_size - 1) // panel_size
        cdef Scratch panels = Scratch(
            self.panel_count * queries.rows.chunk_count * (1 + CHUNK_WORDS) * panel_size * sizeof(int32_t)
        )
        self.buffers = (queries, index_stops, distances, indices, panels)
        self.search.queries, self.search.panels = &queries.rows, <int32_t*>panels.aligned
        self.search.index_stops, self.search.k = &index_stops[0], distances.shape[1]
        self.search.distances, self.search.indices = &distances[0, 0], &indices[0, 0]
        with nogil:
            self.kernels.pack_query_panels(self.search.queries, <int32_t*>panels.aligned)

    def add_references(self, QuantisedRows references, Py_ssize_t first_panel, Py_ssize_t stop_panel):
        """Update the heaps of the queries in panels first_panel..stop_panel."""
        with nogil:
            self.kernels.search_top_k(&self.search, first_panel, stop_panel, &references.rows)
