/* Streams on logged files. The C library's own would make their system calls past the shim, so these are cookies'. */
#include "files.h"

#include <pthread.h>
#include <stdarg.h>
#include <wchar.h>

/* Each write is an event, so this is more than the C library takes. */
#define BUFFER_BYTES (64 << 10)
/* Of glibc's FILE, whose layout programs are compiled against. */
enum { NO_READS = 4, NO_WRITES = 8, IS_APPENDING = 0x1000 };

struct stream {
    FILE *file;
    int fd;
    struct stream *next;
    char buffer[BUFFER_BYTES];
};

static struct stream *streams;
static pthread_mutex_t streams_turn = PTHREAD_MUTEX_INITIALIZER;

static ssize_t stream_read(void *stream, char *buffer, size_t room) {
    return read(((struct stream *)stream)->fd, buffer, room);
}

/* A short count is how a cookie fails. */
static ssize_t stream_write(void *stream, const char *data, size_t bytes) {
    size_t done = 0;
    for (ssize_t put; done < bytes && (put = write(((struct stream *)stream)->fd, data + done, bytes - done)) > 0;)
        done += put;
    return done;
}

static int stream_seek(void *stream, off64_t *offset, int whence) {
    return (*offset = lseek(((struct stream *)stream)->fd, *offset, whence)) < 0 ? -1 : 0;
}

static int stream_close(void *cookie) {
    struct stream *stream = cookie, **link = &streams;
    /* A child may have been forked while another thread had the lock. */
    if (!files_is_owner()) return close(stream->fd);
    pthread_mutex_lock(&streams_turn);
    while (*link != stream) link = &(*link)->next;
    *link = stream->next;
    pthread_mutex_unlock(&streams_turn);
    int fd = stream->fd;
    free(stream);
    return close(fd);
}

static bool is_ours(const FILE *file) {
    if (!streams || !files_is_owner()) return false;
    pthread_mutex_lock(&streams_turn);
    const struct stream *stream = streams;
    while (stream && stream->file != file) stream = stream->next;
    pthread_mutex_unlock(&streams_turn);
    return stream;
}

/* A stream that has yet to write cuts a long write in other places than one that has been flushed, and a rank that
 * jumps to a checkpoint has the first for the second. This leaves both as the second. */
static void settle(FILE *file) {
    fflush(file);
    if (file->_flags & NO_READS) __overflow(file, EOF);
}

void streams_flush(void) {
    if (!files_is_owner()) return;
    pthread_mutex_lock(&streams_turn);
    for (struct stream *stream = streams; stream; stream = stream->next) {
        /* Another thread may be closing it, and waiting for the list. */
        if (ftrylockfile(stream->file) != 0) continue;
        settle(stream->file);
        funlockfile(stream->file);
    }
    pthread_mutex_unlock(&streams_turn);
}

/* -1 for a mode that is invalid. */
static int flags_of(const char *mode) {
    if (!*mode || !strchr("rwa", *mode)) return -1;
    size_t length = strcspn(mode, ",");
    int access = memchr(mode, '+', length) ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY;
    int start = *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT | O_APPEND : 0;
    return access | start | (memchr(mode, 'x', length) ? O_EXCL : 0) | (memchr(mode, 'e', length) ? O_CLOEXEC : 0);
}

static void begin(int fd, int flags) {
    if ((flags & O_APPEND) && (flags & O_ACCMODE) == O_WRONLY) lseek(fd, 0, SEEK_END);
}

INTERPOSE(FILE *, fdopen, int fd, const char *mode) {
    int flags = handle_of(fd) && !files_inside ? flags_of(mode) : -1;
    if (flags < 0) return NEXT(fdopen)(fd, mode);
    int had = fcntl(fd, F_GETFL);
    if ((had & O_ACCMODE) != O_RDWR && (had & O_ACCMODE) != (flags & O_ACCMODE)) return errno = EINVAL, NULL;
    if (flags & ~had & O_APPEND) fcntl(fd, F_SETFL, had | O_APPEND), begin(fd, flags);

    struct stream *stream = layer_allocate(sizeof *stream);
    const char plain[] = {*mode, (flags & O_ACCMODE) == O_RDWR ? '+' : 0, 0};
    stream->fd = fd;
    stream->file =
        fopencookie(stream, plain, (cookie_io_functions_t){stream_read, stream_write, stream_seek, stream_close});
    if (!stream->file) layer_stop("no memory for a stream");
    /* For fileno. libstdc++ does all its work on that. */
    stream->file->_fileno = fd;
    setvbuf(stream->file, stream->buffer, _IOFBF, BUFFER_BYTES);
    settle(stream->file);
    pthread_mutex_lock(&streams_turn);
    stream->next = streams;
    streams = stream;
    pthread_mutex_unlock(&streams_turn);
    return stream->file;
}

/* Leaves the shim. */
static int open_for_stream(const struct name *name, const char *mode) {
    if (strstr(mode, ",ccs=")) layer_refuse("fopen", "a stream of wide characters");
    int flags = flags_of(mode), fd = files_leave(files_open(name, flags, 0666));
    if (handle_of(fd)) begin(fd, flags);
    return fd;
}

static bool enter(const char *path, const char *mode, const void *caller, struct name *name) {
    int flags = flags_of(mode);
    return flags >= 0 && files_enter_at(AT_FDCWD, path, (flags & O_ACCMODE) != O_RDONLY, caller, name);
}

/* Gives a stream another file, under the same descriptor. `fd` may be -1 after a failure. */
static FILE *reopened(FILE *file, int fd, const char *mode) {
    if (fd < 0) return NULL;
    int flags = flags_of(mode), access = flags & O_ACCMODE;
    if (fd != fileno(file)) dup3(fd, fileno(file), flags & O_CLOEXEC), close(fd);
    if (is_ours(file)) {
        file->_flags &= ~(NO_READS | NO_WRITES | IS_APPENDING);
        file->_flags |= access == O_RDONLY ? NO_WRITES : access == O_WRONLY ? NO_READS : 0;
        file->_flags |= flags & O_APPEND ? IS_APPENDING : 0;
        clearerr(file);
    } else if (handle_enter_any(fileno(file))) {
        handle_loosen(handle_of(fileno(file)), false);
        files_leave(0);
    }
    return file;
}

/* Before the C library closes the descriptor of a stream of its own, which the shim would not see. */
static void let_go(FILE *file) {
    if (!handle_of(file->_fileno) || is_ours(file)) return;
    fflush(file);
    if (handle_enter_any(file->_fileno)) files_leave(handle_detach(file->_fileno, 0));
}

INTERPOSE(int, fclose, FILE *file) {
    let_go(file);
    return NEXT(fclose)(file);
}

#define OPENERS(fopen, freopen) \
    INTERPOSE(FILE *, fopen, const char *path, const char *mode) { \
        struct name name; \
        if (enter(path, mode, CALLER, &name)) { \
            int fd = open_for_stream(&name, mode); \
            return fd < 0 ? NULL : own_fdopen(fd, mode); \
        } \
        FILE *file = NEXT(fopen)(path, mode); \
        if (file) ambient_opened(path, file->_fileno); \
        return file; \
    } \
    INTERPOSE(FILE *, freopen, const char *path, const char *mode, FILE *file) { \
        struct name name; \
        bool is_cookie = is_ours(file); \
        if (is_cookie && !path) layer_refuse("freopen", "a change of a stream's mode"); \
        if (is_cookie) fflush(file); \
        else let_go(file); \
        bool is_logged = enter(path, mode, CALLER, &name); \
        if (!is_logged && !is_cookie) return NEXT(freopen)(path, mode, file); \
        int fd = is_logged ? open_for_stream(&name, mode) : open(path, flags_of(mode), 0666); \
        const char plain[] = {*mode, strchr(mode, '+') ? '+' : 0, 0}; \
        return fd < 0 || is_cookie || NEXT(freopen)("/dev/null", plain, file) ? reopened(file, fd, mode) : NULL; \
    }

OPENERS(fopen, freopen)
OPENERS(fopen64, freopen64)

/* These make a stream of the C library's own. */
INTERPOSE(int, vdprintf, int fd, const char *format, va_list arguments) {
    if (!handle_of(fd)) return NEXT(vdprintf)(fd, format, arguments);
    char *text;
    int length = vasprintf(&text, format, arguments);
    if (length < 0) return length;
    if (write(fd, text, length) != length) length = -1;
    free(text);
    return length;
}

#define FORMATTED(call) \
    va_list arguments; \
    va_start(arguments, format); \
    int result = call; \
    va_end(arguments); \
    return result

INTERPOSE(int, __vdprintf_chk, int fd, int level, const char *format, va_list arguments) {
    return handle_of(fd) ? own_vdprintf(fd, format, arguments) : NEXT(__vdprintf_chk)(fd, level, format, arguments);
}

INTERPOSE(int, dprintf, int fd, const char *format, ...) { FORMATTED(own_vdprintf(fd, format, arguments)); }

INTERPOSE(int, __dprintf_chk, int fd, int level, const char *format, ...) {
    FORMATTED(own___vdprintf_chk(fd, level, format, arguments));
}

/* A cookie's stream has no wide characters, and these would fail without a word. */
#define WIDE(type, function, arguments, ...) \
    INTERPOSE(type, function, __VA_ARGS__) { \
        if (is_ours(file)) layer_refuse(#function, "a stream of wide characters"); \
        return NEXT(function) arguments; \
    }

WIDE(wint_t, fgetwc, (file), FILE *file)
WIDE(wint_t, getwc, (file), FILE *file)
WIDE(wchar_t *, fgetws, (text, room, file), wchar_t *text, int room, FILE *file)
WIDE(wint_t, fputwc, (letter, file), wchar_t letter, FILE *file)
WIDE(wint_t, putwc, (letter, file), wchar_t letter, FILE *file)
WIDE(int, fputws, (text, file), const wchar_t *text, FILE *file)
WIDE(int, vfwprintf, (file, format, arguments), FILE *file, const wchar_t *format, va_list arguments)
WIDE(int, __vfwprintf_chk, (file, level, format, arguments), FILE *file, int level, const wchar_t *format,
     va_list arguments)

INTERPOSE(int, fwprintf, FILE *file, const wchar_t *format, ...) { FORMATTED(own_vfwprintf(file, format, arguments)); }

INTERPOSE(int, __fwprintf_chk, FILE *file, int level, const wchar_t *format, ...) {
    FORMATTED(own___vfwprintf_chk(file, level, format, arguments));
}
