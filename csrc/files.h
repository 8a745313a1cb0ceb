/* File primitives that need no GIL. On Windows they always fail, and the caller uses Python's file functions. */
#ifndef FASTCXR_FILES_H
#define FASTCXR_FILES_H

#include <stddef.h>

#ifdef _WIN32
static ptrdiff_t read_regular_file(const char *path, char *buffer, size_t capacity) { return -1; }
static void start_readahead(const char *path) {}
#else
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Returns a descriptor, or -1. Opening a pipe or a device can block or have side effects, so the type comes first. */
static int open_regular_file(const char *path, size_t max_size, size_t *size) {
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode) || (unsigned long long)status.st_size > max_size) return -1;
    *size = (size_t)status.st_size;
    return open(path, O_RDONLY | O_CLOEXEC);
}

/* Returns the size of the file, or -1 if it exceeds the capacity or one call did not read all of it. */
static ptrdiff_t read_regular_file(const char *path, char *buffer, size_t capacity) {
    size_t size;
    int descriptor = open_regular_file(path, capacity, &size);
    if (descriptor < 0) return -1;
    ptrdiff_t count = read(descriptor, buffer, size);
    close(descriptor);
    return count == (ptrdiff_t)size ? count : -1;
}

/* Asks the operating system to start loading the file into its page cache, and returns at once. */
static void start_readahead(const char *path) {
#ifdef POSIX_FADV_WILLNEED
    size_t size;
    int descriptor = open_regular_file(path, (size_t)1 << 26, &size);
    if (descriptor < 0) return;
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_WILLNEED);
    close(descriptor);
#endif
}
#endif

#endif
