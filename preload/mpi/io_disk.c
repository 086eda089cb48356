/* The system calls of MPI-IO, each made once however often its rank replays.
 *
 * A rank that dies between a call and its answer makes the call again. Nothing has depended on it by then, so that
 * does no harm, except that an exclusive creation or a deletion would fail on its own earlier success. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files_fragile.h"
#include "io.h"

/* A read is logged in answers of at most this many bytes. */
#define ANSWER_BYTES_MAX (1 << 20)

static bool recall(int64_t *result) {
    uint64_t bytes;
    const void *logged = replay_recall(&bytes);
    if (logged && bytes != sizeof *result) layer_stop("the replay diverged: the log holds another call's answer here");
    if (logged) memcpy(result, logged, sizeof *result);
    return logged != NULL;
}

static int64_t answer(int64_t result) {
    replay_answer(&result, sizeof result);
    return result;
}

/* Evaluates `call` only if the log does not hold its result. */
#define ONCE(call) \
    ({ \
        int64_t recalled; \
        recall(&recalled) ? recalled : answer(call); \
    })

static int64_t or_errno(int64_t result) { return result < 0 ? -errno : result; }

static int64_t open_with(struct disk_file *file, int more_flags) {
    if (file->fd >= 0) return 0;
    do file->fd = open(file->path, file->flags | more_flags | O_CLOEXEC, 0666);
    while (file->fd < 0 && errno == EINTR);
    if (file->fd < 0) return -errno;
    file->is_fragile = files_is_fragile(file->fd);
    files_bypass_nfs_cache(file->fd);
    return 0;
}

/* A system call on the file's descriptor, which after a replay is not open yet. */
#define ON_OPEN(file, call) ONCE(open_with(file, 0) ?: (call))

/* Logs whether `path` exists, before a call that changes that. If the answer came from the log and the next one does
 * not, the rank may have died just after that call. */
static bool exists(const char *path, bool *recalled) {
    int64_t found;
    struct stat status;
    *recalled = recall(&found);
    return *recalled ? found : answer(lstat(path, &status) == 0);
}

static char *absolute(const char *path) {
    char *folder = *path == '/' || !*path ? NULL : getcwd(NULL, 0);
    char *whole = layer_allocate((folder ? strlen(folder) : 0) + strlen(path) + 2);
    sprintf(whole, "%s%s%s", folder ?: "", folder ? "/" : "", path);
    free(folder);
    return whole;
}

int64_t disk_open(struct disk_file *file, const char *path, int flags) {
    *file = (struct disk_file){absolute(path), flags & O_ACCMODE, -1, false};
    bool perhaps_again;
    if ((flags & O_EXCL) && !exists(file->path, &perhaps_again) && perhaps_again) flags &= ~O_EXCL;
    return ONCE(open_with(file, flags));
}

int64_t disk_close(struct disk_file *file) {
    return ONCE(file->fd < 0 ? 0 : or_errno(close(file->fd)));
}

int64_t disk_delete(const char *path) {
    bool perhaps_again, existed = exists(path, &perhaps_again);
    int64_t result;
    if (recall(&result)) return result;
    result = or_errno(unlink(path));
    return answer(result == -ENOENT && existed && perhaps_again ? 0 : result);
}

/* On NFS, fstat would answer from the cache. */
int64_t disk_size(struct disk_file *file) { return ON_OPEN(file, or_errno(lseek(file->fd, 0, SEEK_END))); }

int64_t disk_resize(struct disk_file *file, int64_t bytes) {
    return ON_OPEN(file, or_errno(ftruncate(file->fd, bytes)));
}

int64_t disk_allocate(struct disk_file *file, int64_t bytes) {
    return ON_OPEN(file, bytes ? -posix_fallocate(file->fd, 0, bytes) : 0);
}

int64_t disk_sync(struct disk_file *file) { return ON_OPEN(file, or_errno(fsync(file->fd))); }

static int64_t move(int fd, const struct view *view, int64_t place, char *memory, uint64_t bytes, bool writing) {
    uint64_t done = 0;
    while (done < bytes) {
        uint64_t run = bytes - done;
        int64_t offset = view_offset(view, place + done, &run);
        ssize_t moved = writing ? pwrite(fd, memory + done, run, offset) : pread(fd, memory + done, run, offset);
        if (moved < 0 && errno != EINTR) return -errno;
        if (moved == 0) break;
        if (moved > 0) done += moved;
    }
    return done;
}

static int64_t write_piece(struct disk_file *file, const struct view *view, int64_t place, struct piece piece) {
    void *packed = piece_packed(piece);
    int64_t result = move(file->fd, view, place, packed, piece_bytes(piece), true);
    piece_close(piece, packed, 0);
    /* A logged write is never made again, so it must outlive this process and its node. */
    return result >= 0 && file->is_fragile && fdatasync(file->fd) != 0 ? -errno : result;
}

int64_t disk_write(struct disk_file *file, const struct view *view, int64_t place, struct piece piece) {
    return piece_bytes(piece) ? ON_OPEN(file, write_piece(file, view, place, piece)) : 0;
}

/* The answer is the result, followed by the bytes. */
static int64_t read_once(struct disk_file *file, const struct view *view, int64_t place, char *memory, uint64_t bytes) {
    int64_t result;
    uint64_t logged_bytes;
    const char *logged = replay_recall(&logged_bytes);
    if (logged) {
        if (logged_bytes < sizeof result || logged_bytes - sizeof result > bytes)
            layer_stop("the replay diverged: the log holds another call's answer here");
        memcpy(&result, logged, sizeof result);
        memcpy(memory, logged + sizeof result, logged_bytes - sizeof result);
        return result;
    }
    char *whole = layer_allocate(sizeof result + bytes);
    result = open_with(file, 0) ?: move(file->fd, view, place, whole + sizeof result, bytes, false);
    uint64_t got = result > 0 ? result : 0;
    memcpy(whole, &result, sizeof result);
    memcpy(memory, whole + sizeof result, got);
    replay_answer(whole, sizeof result + got);
    free(whole);
    return result;
}

int64_t disk_read(struct disk_file *file, const struct view *view, int64_t place, struct piece piece) {
    char *room = piece_room(piece);
    uint64_t bytes = piece_bytes(piece), done = 0;
    int64_t result = ANSWER_BYTES_MAX;
    while (done < bytes && result == ANSWER_BYTES_MAX) {
        uint64_t wanted = bytes - done < ANSWER_BYTES_MAX ? bytes - done : ANSWER_BYTES_MAX;
        result = read_once(file, view, place + done, room + done, wanted);
        if (result > 0) done += result;
    }
    piece_close(piece, room, done);
    return result < 0 ? result : (int64_t)done;
}
