# File access that releases the GIL once per call. Python's own functions release it for each system call.
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport strlen

from os import fspath


cdef extern from "Python.h":
    bytes PyUnicode_EncodeFSDefault(object text)

cdef extern from "files.h" nogil:
    Py_ssize_t read_regular_file(const char* path, char* buffer, size_t capacity)
    void start_readahead(const char* path)

cdef enum:
    MAX_SMALL_FILE_BYTES = 1 << 20  # the content is copied with the GIL held


cdef bytes encode_path(path):
    """Like `os.fsencode`, without its Python frame."""
    path = fspath(path)
    return PyUnicode_EncodeFSDefault(path) if isinstance(path, str) else bytes(path)


def read_small_file(path):
    """Return the content of the regular file at `path`, or None if it exceeds 1 MiB or cannot be read."""
    cdef bytes encoded_path = encode_path(path)
    cdef const char* path_string = encoded_path
    cdef Scratch scratch = get_thread_scratch(MAX_SMALL_FILE_BYTES)
    cdef Py_ssize_t size
    if strlen(path_string) != <size_t>len(encoded_path):
        return None
    with nogil:
        size = read_regular_file(path_string, <char*>scratch.aligned, MAX_SMALL_FILE_BYTES)
    return None if size < 0 else PyBytes_FromStringAndSize(<char*>scratch.aligned, size)


def start_file_readahead(list paths):
    """Start loading the regular files at `paths` into the page cache. Other paths are ignored."""
    cdef bytes joined_paths = b"\0".join([encode_path(item) for item in paths])
    cdef const char* path = joined_paths
    cdef const char* end = path + len(joined_paths)
    with nogil:
        while path < end:
            start_readahead(path)
            path += strlen(path) + 1
