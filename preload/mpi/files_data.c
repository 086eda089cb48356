/* Reading and writing an open file. Its calls are numbered, and a replay finds each by that number. */
#include "files.h"

#include <dlfcn.h>

/* How much is read at a time in the search for an append. */
#define WINDOW_BYTES (1 << 20)

bool data_recall(struct handle *handle, enum deed deed, uint64_t *key, struct note *note) {
    *key = key_of(deed, handle->at.id, handle->at.calls++);
    enum replay_found found = handle->is_real ? REPLAY_NEW : note_find(*key, note);
    if (found == REPLAY_MISSING && !handle->is_stale) files_refuse(handle->path, "it was used in another way before");
    if (found == REPLAY_LOGGED) handle->at.position = note->position;
    else handle_make_real(handle);
    return found == REPLAY_LOGGED;
}

static int64_t changed(struct handle *handle, int fd, uint64_t key, struct note note) {
    if (note.result >= 0 && handle->is_fragile && fdatasync(fd) != 0) note.result = -errno;
    note.position = lseek(fd, 0, SEEK_CUR);
    return note_keep(key, note);
}

int64_t data_done(struct handle *handle, int fd, uint64_t key, int64_t result) {
    return changed(handle, fd, key, (struct note){.result = result});
}

static uint64_t total(const struct iovec *parts, int count) {
    uint64_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += parts[i].iov_len;
    return bytes;
}

/* The first `bytes` of the parts, in memory to be freed. */
static char *gather(const struct iovec *parts, uint64_t bytes) {
    char *whole = layer_allocate(bytes);
    for (uint64_t done = 0, length; done < bytes; done += length, parts++) {
        length = parts->iov_len < bytes - done ? parts->iov_len : bytes - done;
        memcpy(whole + done, parts->iov_base, length);
    }
    return whole;
}

int64_t data_read(struct handle *handle, int fd, const struct iovec *parts, int count, int64_t offset) {
    uint64_t key;
    struct note note;
    if (data_recall(handle, DEED_READ, &key, &note)) {
        if (note.bytes > total(parts, count)) files_refuse(handle->path, "it was read in another way before");
        for (uint64_t done = 0, length; done < note.bytes; done += length, parts++) {
            length = parts->iov_len < note.bytes - done ? parts->iov_len : note.bytes - done;
            memcpy(parts->iov_base, (const char *)note.data + done, length);
        }
        return note.result;
    }
    int64_t result = files_result(offset == AT_POSITION ? readv(fd, parts, count) : preadv(fd, parts, count, offset));
    uint64_t bytes = result > 0 ? result : 0;
    char *whole = gather(parts, bytes);
    note_keep(key, (struct note){result, lseek(fd, 0, SEEK_CUR), whole, bytes});
    free(whole);
    return result;
}

/* How much of an append is in the file, which had `start` bytes before a life died over it. Others may have appended
 * before and after. A signal can cut a write short, so the file may also end with a part. */
static uint64_t appended_before(const struct handle *handle, int64_t start, const char *data, uint64_t bytes) {
    if (!handle->path) return 0;
    int fd = open(handle->path, O_RDONLY | O_CLOEXEC);
    uint64_t capacity = bytes + WINDOW_BYTES, found = 0;
    char *window = layer_allocate(capacity);
    for (int64_t at = start;; at += WINDOW_BYTES) {
        ssize_t got = pread(fd, window, capacity, at);
        if (got < 0) files_refuse(handle->path, "it cannot be read, to see whether the last append was made");
        if (memmem(window, got, data, bytes)) found = bytes;
        else if (at == start && (uint64_t)got < bytes && memcmp(window, data, got) == 0) found = got;
        if (found || (uint64_t)got < capacity) break;
    }
    free(window);
    close(fd);
    return found;
}

static int64_t append(struct handle *handle, int fd, uint64_t key, const struct iovec *parts, int count) {
    struct stat status;
    int64_t size = fstat(fd, &status) == 0 ? status.st_size : 0;
    bool perhaps_again = note_intent(key, &size);
    replay_stabilize();
    if (!perhaps_again) return files_result(writev(fd, parts, count));
    uint64_t bytes = total(parts, count);
    char *whole = gather(parts, bytes);
    uint64_t done = appended_before(handle, size, whole, bytes);
    int64_t result = done < bytes ? files_result(write(fd, whole + done, bytes - done)) : 0;
    free(whole);
    lseek(fd, 0, SEEK_END);
    return result < 0 ? result : result + (int64_t)done;
}

int64_t data_write(struct handle *handle, int fd, const struct iovec *parts, int count, int64_t offset) {
    uint64_t key, bytes = total(parts, count), before;
    if (!handle_writes(handle)) return -EBADF;
    if (!bytes) return 0;
    bool has_jumped = handle->has_jumped;
    handle->has_jumped = false;
    struct note note;
    if (data_recall(handle, DEED_WRITE, &key, &note)) {
        memcpy(&before, note.data, sizeof before);
        if (has_jumped && before != bytes) files_refuse(handle->path, "it was not flushed before the checkpoint");
        /* A line may be a little longer this time, for having a process id in it. */
        return note.result == (int64_t)before || note.result > (int64_t)bytes ? (int64_t)bytes : note.result;
    }
    int64_t result;
    if (handle->at.flags & O_APPEND) {
        result = append(handle, fd, key, parts, count);
    } else {
        replay_stabilize();
        result = files_result(offset == AT_POSITION ? writev(fd, parts, count) : pwritev(fd, parts, count, offset));
    }
    return changed(handle, fd, key, (struct note){result, 0, &bytes, sizeof bytes});
}

/* gfortran keeps its own count of a file's position, which a jump does not move. */
static void check_place(struct handle *handle, int64_t place, const void *caller) {
    Dl_info library;
    if (!handle->is_displaced) return;
    if (place == handle_position(handle)) handle->is_displaced = false;
    else if (dladdr(caller, &library) && strstr(library.dli_fname, "libgfortran"))
        files_refuse(handle->path, "Fortran positions it, and has had it open across a checkpoint");
}

int64_t data_resize(struct handle *handle, int fd, int64_t bytes, const void *caller) {
    check_place(handle, bytes, caller);
    return DATA_ONCE(handle, fd, DEED_RESIZE, files_result(ftruncate(fd, bytes)));
}

static int64_t stat_now(struct handle *handle, int fd, struct stat *status) {
    /* A file that is opened again after a jump ends where the checkpoint left it, whatever has been written since. */
    bool is_at_checkpoint = handle->has_jumped && !handle->is_real && handle_writes(handle);
    if (!is_at_checkpoint) handle_make_real(handle);
    if (fstat(fd, status) != 0) return -errno;
    if (is_at_checkpoint) status->st_size = handle->at.position;
    return 0;
}

int64_t data_stat(struct handle *handle, int fd, struct stat *status) {
    uint64_t key = key_of(DEED_STAT, handle->at.id, handle->at.calls);
    struct note note;
    enum replay_found found = note_find(key, &note);
    if (found == REPLAY_MISSING && !handle->is_real && !handle->has_jumped)
        files_refuse(handle->path, "it was used in another way before");
    if (found != REPLAY_LOGGED) note.result = stat_now(handle, fd, status);
    return note_look(key, found, note, status, sizeof *status);
}

int64_t data_seek(struct handle *handle, int fd, int64_t offset, int whence, const void *caller) {
    if (whence == SEEK_SET) check_place(handle, offset, caller);
    if (whence != SEEK_SET && whence != SEEK_CUR) {
        struct stat status;
        int64_t failure = data_stat(handle, fd, &status);
        if (failure) return failure;
        if (whence != SEEK_END && whence != SEEK_DATA && whence != SEEK_HOLE) return -EINVAL;
        /* The whole file counts as data. */
        if (whence != SEEK_END && (offset < 0 || offset >= status.st_size)) return -ENXIO;
        offset = whence == SEEK_END ? status.st_size + offset : whence == SEEK_HOLE ? status.st_size : offset;
        whence = SEEK_SET;
    }
    if (handle->is_real) return files_result(lseek(fd, offset, whence));
    if (whence == SEEK_CUR) offset += handle->at.position;
    return offset < 0 ? -EINVAL : (handle->at.position = offset);
}
