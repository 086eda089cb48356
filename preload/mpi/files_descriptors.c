/* The C library's calls on descriptors. */
#include "files.h"

#include <stdarg.h>
#include <sys/mman.h>

/* How much sendfile and copy_file_range move at a time. */
#define COPY_BYTES_MAX (1 << 20)
#define PART(buffer, bytes) &(struct iovec){(void *)(buffer), bytes}, 1

/* Defines a function whose parameters include `fd`. */
#define ON_HANDLE(type, function, logged, arguments, ...) \
    INTERPOSE(type, function, __VA_ARGS__) { \
        struct handle *handle = handle_enter(fd); \
        return handle ? files_leave(logged) : NEXT(function) arguments; \
    }
#define ONCE(deed, call) DATA_ONCE(handle, fd, deed, files_result(call))

INTERPOSE(ssize_t, read, int fd, void *buffer, size_t room) {
    struct handle *handle = handle_enter(fd);
    if (handle) return files_leave(data_read(handle, fd, PART(buffer, room), AT_POSITION));
    return ambient_read(fd, buffer, room, NEXT(read)(fd, buffer, room), CALLER);
}

INTERPOSE(ssize_t, __read_chk, int fd, void *buffer, size_t room, size_t limit) {
    struct handle *handle = room <= limit ? handle_enter(fd) : NULL;
    if (handle) return files_leave(data_read(handle, fd, PART(buffer, room), AT_POSITION));
    return ambient_read(fd, buffer, room, NEXT(__read_chk)(fd, buffer, room, limit), CALLER);
}

ON_HANDLE(ssize_t, write, data_write(handle, fd, PART(data, bytes), AT_POSITION), (fd, data, bytes), int fd,
          const void *data, size_t bytes)
ON_HANDLE(ssize_t, readv, data_read(handle, fd, parts, count, AT_POSITION), (fd, parts, count), int fd,
          const struct iovec *parts, int count)
ON_HANDLE(ssize_t, writev, data_write(handle, fd, parts, count, AT_POSITION), (fd, parts, count), int fd,
          const struct iovec *parts, int count)
ON_HANDLE(int, fsync, ONCE(DEED_SYNC, fsync(fd)), (fd), int fd)
ON_HANDLE(int, fdatasync, ONCE(DEED_SYNC, fdatasync(fd)), (fd), int fd)
ON_HANDLE(int, fchmod, ONCE(DEED_MODE, fchmod(fd, mode)), (fd, mode), int fd, mode_t mode)
ON_HANDLE(int, futimens, ONCE(DEED_TIMES, futimens(fd, times)), (fd, times), int fd, const struct timespec *times)

/* Each of these has a second name, with 64 in it. */
#define SIZED(wide) \
    ON_HANDLE(ssize_t, pread##wide, data_read(handle, fd, PART(buffer, room), at), (fd, buffer, room, at), int fd, \
              void *buffer, size_t room, off_t at) \
    ON_HANDLE(ssize_t, __pread##wide##_chk, data_read(handle, fd, PART(buffer, room < limit ? room : limit), at), \
              (fd, buffer, room, at, limit), int fd, void *buffer, size_t room, off_t at, size_t limit) \
    ON_HANDLE(ssize_t, pwrite##wide, data_write(handle, fd, PART(data, bytes), at), (fd, data, bytes, at), int fd, \
              const void *data, size_t bytes, off_t at) \
    ON_HANDLE(ssize_t, preadv##wide, data_read(handle, fd, parts, count, at), (fd, parts, count, at), int fd, \
              const struct iovec *parts, int count, off_t at) \
    ON_HANDLE(ssize_t, pwritev##wide, data_write(handle, fd, parts, count, at), (fd, parts, count, at), int fd, \
              const struct iovec *parts, int count, off_t at) \
    ON_HANDLE(off_t, lseek##wide, data_seek(handle, fd, at, whence, CALLER), (fd, at, whence), int fd, off_t at, \
              int whence) \
    ON_HANDLE(int, ftruncate##wide, data_resize(handle, fd, bytes, CALLER), (fd, bytes), int fd, off_t bytes) \
    ON_HANDLE(int, fallocate##wide, ONCE(DEED_RESIZE, fallocate(fd, how, at, bytes)), (fd, how, at, bytes), int fd, \
              int how, off_t at, off_t bytes) \
    ON_HANDLE(int, fstat##wide, data_stat(handle, fd, status), (fd, status), int fd, struct stat *status) \
    ON_HANDLE(int, __fxstat##wide, data_stat(handle, fd, status), (version, fd, status), int version, int fd, \
              struct stat *status) \
    INTERPOSE(int, posix_fallocate##wide, int fd, off_t at, off_t bytes) { \
        struct handle *handle = handle_enter(fd); \
        if (!handle) return NEXT(posix_fallocate##wide)(fd, at, bytes); \
        return files_leave(DATA_ONCE(handle, fd, DEED_RESIZE, -posix_fallocate(fd, at, bytes))) < 0 ? errno : 0; \
    } \
    INTERPOSE(ssize_t, sendfile##wide, int to, int from, off_t *at, size_t bytes) { \
        return is_logged(from, to) ? copy(from, at, to, NULL, bytes) : NEXT(sendfile##wide)(to, from, at, bytes); \
    } \
    INTERPOSE(int, fcntl##wide, int fd, int command, ...) { \
        va_list rest; \
        va_start(rest, command); \
        void *argument = va_arg(rest, void *); \
        va_end(rest); \
        bool matters = command == F_DUPFD || command == F_DUPFD_CLOEXEC || command == F_GETFL || command == F_SETFL; \
        struct handle *handle = matters ? handle_enter_any(fd) : NULL; \
        int result = NEXT(fcntl##wide)(fd, command, argument); \
        return handle ? files_leave(controlled(handle, command, (intptr_t)argument, files_result(result))) : result; \
    } \
    INTERPOSE(void *, mmap##wide, void *place, size_t bytes, int protection, int flags, int fd, off_t at) { \
        struct handle *handle = flags & MAP_ANONYMOUS ? NULL : handle_enter_any(fd); \
        if (handle) handle_loosen(handle, true), files_leave(0); \
        return NEXT(mmap##wide)(place, bytes, protection, flags, fd, at); \
    }

/* Their flags are hints, but for one that makes a write an append, and that the kernel may lack too. */
#define FLAGGED(function, transfer) \
    ON_HANDLE(ssize_t, function, \
              flags & RWF_APPEND ? -EOPNOTSUPP : transfer(handle, fd, parts, count, at == -1 ? AT_POSITION : at), \
              (fd, parts, count, at, flags), int fd, const struct iovec *parts, int count, off_t at, int flags)

FLAGGED(preadv2, data_read)
FLAGGED(preadv64v2, data_read)
FLAGGED(pwritev2, data_write)
FLAGGED(pwritev64v2, data_write)

static bool is_logged(int from, int to) { return !files_inside && (handle_of(from) || handle_of(to)); }

/* In calls that are logged. */
static ssize_t copy(int from, off_t *from_at, int to, off_t *to_at, size_t bytes) {
    if (bytes > COPY_BYTES_MAX) bytes = COPY_BYTES_MAX;
    char *buffer = layer_allocate(bytes);
    ssize_t got = from_at ? pread(from, buffer, bytes, *from_at) : read(from, buffer, bytes), put = got;
    if (got > 0) put = to_at ? pwrite(to, buffer, got, *to_at) : write(to, buffer, got);
    ssize_t moved = put > 0 ? put : 0;
    if (from_at) *from_at += moved;
    else if (moved < got) lseek(from, moved - got, SEEK_CUR);
    if (to_at) *to_at += moved;
    free(buffer);
    return put;
}

INTERPOSE(ssize_t, copy_file_range, int from, off_t *from_at, int to, off_t *to_at, size_t bytes, unsigned flags) {
    if (is_logged(from, to)) return copy(from, from_at, to, to_at, bytes);
    return NEXT(copy_file_range)(from, from_at, to, to_at, bytes, flags);
}

static int64_t controlled(struct handle *handle, int command, int argument, int64_t result) {
    if (result < 0) return result;
    if (command == F_GETFL) return handle->is_real ? result : handle->at.flags;
    if (command == F_SETFL) handle->at.flags = (handle->at.flags & ~O_APPEND) | (argument & O_APPEND);
    else handle_attach(handle, result);
    return result;
}

SIZED()
SIZED(64)

INTERPOSE(int, close, int fd) {
    if (!handle_enter_any(fd)) return NEXT(close)(fd);
    return files_leave(handle_detach(fd, files_result(NEXT(close)(fd))));
}

/* Enters the shim if either has a handle. A child makes these calls to pass a file on to the program that it runs. */
static bool enter_either(int old, int new) {
    const struct handle *handle = handle_of(old);
    if (handle && !files_inside && !handle->is_real && !(handle->is_sink && handle_writes(handle)) && !files_is_owner())
        files_refuse(handle->path, "a child process is to use it");
    return old != new && (handle_enter_any(old) || handle_enter_any(new));
}

static int duplicated(int old, int new) {
    int64_t result = files_result(new);
    if (new >= 0 && handle_of(old)) handle_attach(handle_of(old), new);
    else if (handle_of(new)) handle_detach(new, 0);
    return files_leave(result);
}

INTERPOSE(int, dup, int old) { return handle_enter_any(old) ? duplicated(old, NEXT(dup)(old)) : NEXT(dup)(old); }

INTERPOSE(int, dup2, int old, int new) {
    return enter_either(old, new) ? duplicated(old, NEXT(dup2)(old, new)) : NEXT(dup2)(old, new);
}

INTERPOSE(int, dup3, int old, int new, int flags) {
    return enter_either(old, new) ? duplicated(old, NEXT(dup3)(old, new, flags)) : NEXT(dup3)(old, new, flags);
}
