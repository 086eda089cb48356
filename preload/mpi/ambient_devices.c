/* /dev/urandom and /dev/random, opened by those names and read with read or fread. */
#define _GNU_SOURCE
/* The fortified headers define some of these functions inline. */
#undef _FORTIFY_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "ambient.h"

#define DESCRIPTORS_MAX 4096
/* The descriptors that were opened as one of the devices. Only a read from one of these pays for a look at what it is
 * now, so closing need not be watched. */
static volatile bool suspects[DESCRIPTORS_MAX];

static int opened(const char *path, int fd) {
    if (fd >= 0 && fd < DESCRIPTORS_MAX && (strcmp(path, "/dev/urandom") == 0 || strcmp(path, "/dev/random") == 0))
        suspects[fd] = true;
    return fd;
}

static bool is_device(int fd) {
    if (fd < 0 || fd >= DESCRIPTORS_MAX || !suspects[fd]) return false;
    struct stat status;
    return suspects[fd] = fstat(fd, &status) == 0 && S_ISCHR(status.st_mode) &&
                          (status.st_rdev == makedev(1, 8) || status.st_rdev == makedev(1, 9));
}

#define MODE_AFTER(flags) \
    ({ \
        va_list rest; \
        va_start(rest, flags); \
        mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
        va_end(rest); \
        mode; \
    })

#define OPENERS(open, fortified_open, openat, fopen) \
    INTERPOSE(int, open, const char *path, int flags, ...) { \
        return opened(path, NEXT(open)(path, flags, MODE_AFTER(flags))); \
    } \
    INTERPOSE(int, fortified_open, const char *path, int flags) { \
        return opened(path, NEXT(fortified_open)(path, flags)); \
    } \
    INTERPOSE(int, openat, int folder, const char *path, int flags, ...) { \
        return opened(path, NEXT(openat)(folder, path, flags, MODE_AFTER(flags))); \
    } \
    INTERPOSE(FILE *, fopen, const char *path, const char *mode) { \
        FILE *stream = NEXT(fopen)(path, mode); \
        if (stream && path && strncmp(path, "/dev/", 5) == 0) opened(path, fileno(stream)); \
        return stream; \
    }

OPENERS(open, __open_2, openat, fopen)
OPENERS(open64, __open64_2, openat64, fopen64)

#define LOGGED_READ(fd, buffer, capacity, call) \
    ({ \
        int64_t bytes = call; \
        if (bytes > 0 && is_device(fd) && BY_PROGRAM()) \
            ambient_log_random(buffer, capacity, &bytes); \
        bytes; \
    })

INTERPOSE(ssize_t, read, int fd, void *buffer, size_t capacity) {
    return LOGGED_READ(fd, buffer, capacity, NEXT(read)(fd, buffer, capacity));
}

INTERPOSE(ssize_t, __read_chk, int fd, void *buffer, size_t capacity, size_t room) {
    return LOGGED_READ(fd, buffer, capacity, NEXT(__read_chk)(fd, buffer, capacity, room));
}

/* fileno would set errno for a stream that has no descriptor. fread itself goes on until it has all. */
static size_t logged_items(FILE *stream, void *buffer, size_t size, size_t items, const void *caller) {
    if (items > 0 && is_device(stream->_fileno) && ambient_is_program(caller))
        ambient_log(AMBIENT_RANDOM, buffer, size * items);
    return items;
}

INTERPOSE(size_t, fread, void *buffer, size_t size, size_t items, FILE *stream) {
    return logged_items(stream, buffer, size, NEXT(fread)(buffer, size, items, stream), __builtin_return_address(0));
}

INTERPOSE(size_t, __fread_chk, void *buffer, size_t room, size_t size, size_t items, FILE *stream) {
    items = NEXT(__fread_chk)(buffer, room, size, items, stream);
    return logged_items(stream, buffer, size, items, __builtin_return_address(0));
}
