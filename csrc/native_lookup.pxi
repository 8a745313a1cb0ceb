# Table look-up over stored pixel values. Gathers are no faster than this loop, so it has no per-ISA versions.
from libc.stdint cimport uint8_t, uint16_t

ctypedef fused stored_value:
    uint8_t
    uint16_t

ctypedef fused table_entry:
    uint8_t
    uint16_t


def apply_lookup_table(const stored_value[::1] values, const table_entry[::1] table, table_entry[::1] out):
    """out = table[values]. The table has an entry for every value of the type."""
    cdef Py_ssize_t i, n = values.shape[0]
    cdef const stored_value* source = &values[0]
    cdef const table_entry* entries = &table[0]
    cdef table_entry* target = &out[0]
    with nogil:
        for i in range(n):
            target[i] = entries[source[i]]
