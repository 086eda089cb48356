/* /dev/urandom and /dev/random, opened by those names and read with read or fread. */
#define _GNU_SOURCE
/* The fortified headers define some of these functions inline. */
#undef _FORTIFY_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "ambient.h"

#define DESCRIPTORS_MAX 4096
/* The descriptors that were opened as one of the devices. Only a read from one of these pays for a look at what it is
 * now, so closing need not be watched. */
static volatile bool suspects[DESCRIPTORS_MAX];

int ambient_opened(const char *path, int fd) {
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

int64_t ambient_read(int fd, void *buffer, uint64_t capacity, int64_t bytes, const void *caller) {
    if (bytes > 0 && is_device(fd) && ambient_is_program(caller)) ambient_log_random(buffer, capacity, &bytes);
    return bytes;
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
