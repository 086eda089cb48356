/* The open files whose calls are logged, and the placeholders that stand for them in a replay. */
#include "files.h"

#include <sys/mman.h>
#include <sys/prctl.h>

#include "files_fragile.h"

/* How often to try for a descriptor's number that another thread has taken for a moment, a millisecond apart. */
#define TRIES_MAX 1000

struct handle *handles, *handle_table[HANDLES_MAX];
/* No descriptor from here up has had a handle. */
static int table_end;

#define EACH_DESCRIPTOR(fd, handle) \
    for (int fd = 0; fd < table_end; fd++) \
        if (handle_table[fd] == (handle))

bool handle_may_log(void) { return !layer_inside && replay_caller() <= REPLAY_STORE; }

/* Under --posix, Millpond's threads have a table of descriptors of their own, with the same numbers in it. */
static bool is_millponds_thread(void) {
    char name[16] = "";
    return replay_caller() == REPLAY_OTHER_THREAD && prctl(PR_GET_NAME, name) == 0 && strstr(name, "millpond-");
}

struct handle *handle_enter_any(int fd) {
    if (!handle_of(fd) || files_inside || !files_is_owner() || is_millponds_thread()) return NULL;
    files_enter();
    struct handle *handle = handle_of(fd);
    if (!handle) files_leave(0);
    return handle;
}

struct handle *handle_enter(int fd) {
    struct handle *handle = handle_enter_any(fd);
    if (!handle || (!handle->is_loose && handle_may_log())) return handle;
    if (!handle->is_loose && !handle->is_real) {
        if (replay_may_repeat()) files_refuse(handle->path, "a thread other than the first uses it");
        handle_make_real(handle);
    }
    files_leave(0);
    return NULL;
}

struct handle *handle_make(struct standing at, const char *path) {
    struct handle *handle = layer_allocate(sizeof *handle);
    *handle = (struct handle){.at = at, .path = path ? strdup(path) : NULL, .next = handles};
    return handles = handle;
}

static void destroy(struct handle *handle) {
    struct handle **link = &handles;
    while (*link != handle) link = &(*link)->next;
    *link = handle->next;
    free(handle->path);
    free(handle);
}

int handle_stand_in(struct handle *handle, int flags) {
    int fd = memfd_create("millpond-replay", MFD_ALLOW_SEALING | (flags & O_CLOEXEC ? MFD_CLOEXEC : 0));
    if (fd < 0) files_refuse(handle->path, strerror(errno));
    handle->is_sink = replay_foresee(key_of(DEED_CLOSE, handle->at.id, 0));
    /* A write that passes the shim must fail, and not vanish. */
    if (!handle->is_sink) fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW);
    handle_attach(handle, fd);
    return fd;
}

void handle_attach(struct handle *handle, int fd) {
    if (fd >= HANDLES_MAX) layer_stop("descriptor %d is too high for its calls to be logged", fd);
    handle->descriptors++;
    if (handle_table[fd]) handle_detach(fd, 0);
    __atomic_store_n(&handle_table[fd], handle, __ATOMIC_RELAXED);
    if (fd >= table_end) table_end = fd + 1;
    /* The C library's own streams are on these. */
    if (fd <= STDERR_FILENO) handle_loosen(handle, false);
}

int64_t handle_detach(int fd, int64_t result) {
    struct handle *handle = handle_table[fd];
    __atomic_store_n(&handle_table[fd], NULL, __ATOMIC_RELAXED);
    if (--handle->descriptors > 0) return result;
    if (handle_writes(handle) && !handle->is_stale && handle_may_log())
        result = LOOK(key_of(DEED_CLOSE, handle->at.id, 0), NULL, 0, result);
    destroy(handle);
    return result;
}

int handle_descriptor(const struct handle *handle) {
    EACH_DESCRIPTOR(fd, handle) return fd;
    return -1;
}

int64_t handle_position(const struct handle *handle) {
    return handle->is_real ? lseek(handle_descriptor(handle), 0, SEEK_CUR) : handle->at.position;
}

static int reopen(const struct handle *handle) {
    if (handle->is_stale) files_refuse(handle->path, "it was closed before the checkpoint, and is used after it");
    if (!handle->path && (handle->at.flags & O_ACCMODE) != O_WRONLY) files_refuse(NULL, "it died with the process");
    int fd = handle->path ? open(handle->path, handle->at.flags | O_CLOEXEC) : memfd_create("removed", MFD_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0) files_refuse(handle->path, strerror(errno));
    /* Under --posix a file's inode changes as it drains. */
    if (handle->path && status.st_ino != handle->at.inode && !getenv("MILLPOND_POSIX"))
        files_refuse(handle->path, "another file has taken its name");
    lseek(fd, handle->at.position, SEEK_SET);
    return fd;
}

static bool replace(int placeholder, int real) {
    bool closes_on_exec = fcntl(placeholder, F_GETFD) & FD_CLOEXEC;
    if (!getenv("MILLPOND_POSIX")) return dup3(real, placeholder, closes_on_exec ? O_CLOEXEC : 0) >= 0;
    /* There, dup3 onto an open descriptor would take the file out of the buffer, behind its other writers. */
    close(placeholder);
    for (int tries = 0; tries < TRIES_MAX; tries++) {
        int fd = fcntl(real, closes_on_exec ? F_DUPFD_CLOEXEC : F_DUPFD, placeholder);
        if (fd == placeholder || fd < 0) return fd >= 0;
        close(fd);
        usleep(1000);
    }
    return false;
}

void handle_make_real(struct handle *handle) {
    if (handle->is_real) return;
    int real = reopen(handle);
    handle->is_fragile = files_is_fragile(real);
    EACH_DESCRIPTOR(fd, handle) {
        if (!replace(fd, real)) files_refuse(handle->path, "its descriptor cannot be given back");
    }
    close(real);
    handle->is_real = true;
}

/* Nothing tells how much an earlier life wrote past the shim. If that one closed the file, the placeholder takes it
 * all. Otherwise the same bytes are written to the same places again. */
void handle_loosen(struct handle *handle, bool is_mapped) {
    if (handle->is_loose) return;
    handle->is_loose = true;
    bool may_log = handle_may_log();
    uint64_t key = key_of(DEED_LOOSEN, handle->at.id, 0);
    struct note note = {0};
    enum replay_found found = may_log ? note_find(key, &note) : replay_may_repeat() ? REPLAY_MISSING : REPLAY_NEW;
    if (handle_writes(handle) && !handle->is_real && (found != REPLAY_NEW || handle->has_jumped)) {
        if (is_mapped) files_refuse(handle->path, "it is open to write, and mapped into memory");
        if (handle->is_sink) return;
        if (handle->at.flags & O_APPEND) files_refuse(handle->path, "a standard stream appends to it");
    }
    handle_make_real(handle);
    struct stat status = {0};
    fstat(handle_descriptor(handle), &status);
    struct note now = {.result = status.st_size, .position = status.st_mtim.tv_nsec};
    bool has_changed = found == REPLAY_LOGGED && (now.result != note.result || now.position != note.position);
    if (has_changed && !handle_writes(handle)) files_refuse(handle->path, "it has changed since it was read");
    if (found == REPLAY_NEW && may_log) note_keep(key, now);
}

/* A scratch file is the process's own, so each life has one for itself and nothing of it is logged. */
static void make_private(struct handle *handle) {
    if (!handle->is_real) {
        FILE *scratch = tmpfile();
        if (!scratch) files_refuse(handle->path, strerror(errno));
        EACH_DESCRIPTOR(fd, handle) replace(fd, fileno(scratch));
        fclose(scratch);
    }
    EACH_DESCRIPTOR(fd, handle) __atomic_store_n(&handle_table[fd], NULL, __ATOMIC_RELAXED);
    destroy(handle);
}

void handles_rename(const char *from, const char *to) {
    if (to && strcmp(from, to) == 0) return;
    if (to) handles_rename(to, NULL);
    size_t length = strlen(from);
    for (struct handle *handle = handles, *next; handle; handle = next) {
        next = handle->next;
        char *old = handle->path;
        if (!old || strncmp(old, from, length) != 0 || (old[length] && old[length] != '/')) continue;
        if (!to && handle->was_empty && handle->at.calls == 0 && !handle->is_loose) {
            make_private(handle);
            continue;
        }
        handle->path = to ? layer_allocate(strlen(to) + strlen(old + length) + 1) : NULL;
        if (to) strcpy(stpcpy(handle->path, to), old + length);
        free(old);
    }
}
