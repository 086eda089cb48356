/* Opening files: open, creat, mkstemp and their other forms. */
#include "files.h"

#include <stdarg.h>
#include <sys/random.h>

#include "files_fragile.h"

/* An input that is older than the job and larger than this is read again in a replay, and not from the log. */
#define SMALL_BYTES_MAX (1 << 20)
#define FIRST_TIME_FLAGS (O_CREAT | O_EXCL | O_TRUNC)
#define TEMPLATE "XXXXXX"

struct opened {
    /* 0 if its calls are not logged. */
    uint64_t id;
    uint64_t inode;
    int64_t is_regular, bytes, modified_ns;
};

static bool changes(int flags) { return (flags & O_ACCMODE) != O_RDONLY || (flags & FIRST_TIME_FLAGS); }

static uint64_t unique(void) {
    uint64_t random;
    if (getrandom(&random, sizeof random, 0) != sizeof random) layer_stop("getrandom failed: %s", strerror(errno));
    return random | 1;
}

static struct opened examine(int fd, int flags) {
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)) return (struct opened){0};
    bool is_logged = changes(flags) || status.st_size <= SMALL_BYTES_MAX || status.st_mtime >= files_epoch;
    int64_t modified_ns = (uint64_t)status.st_mtime * NS_PER_SECOND + status.st_mtim.tv_nsec;
    return (struct opened){is_logged ? unique() : 0, status.st_ino, true, status.st_size, modified_ns};
}

static struct handle *make(struct opened opened, const struct name *name, int flags) {
    struct standing at = {.id = opened.id, .inode = opened.inode, .flags = flags & ~(FIRST_TIME_FLAGS | O_CLOEXEC)};
    struct handle *handle = handle_make(at, name->text);
    handle->was_empty = opened.bytes == 0;
    return handle;
}

static int64_t open_again(const struct name *name, int flags, struct note note) {
    if (note.result < 0) return note.result;
    struct opened before;
    memcpy(&before, note.data, sizeof before);
    if (before.id) return handle_stand_in(make(before, name, flags), flags);
    int64_t fd = files_result(open(name->text, flags & ~FIRST_TIME_FLAGS));
    struct opened now = examine(fd, flags);
    if (now.is_regular != before.is_regular || now.bytes != before.bytes || now.modified_ns != before.modified_ns)
        files_refuse(name->text, "it has changed since it was read");
    return fd;
}

/* A program may open its files after it resumes, and must then find them as they were at the checkpoint. */
static struct handle *awaited(const struct name *name, int flags) {
    for (struct handle *handle = handles; handle; handle = handle->next)
        if (!handle->descriptors && handle->path && strcmp(handle->path, name->text) == 0 &&
            handle_writes(handle) == ((flags & O_ACCMODE) != O_RDONLY))
            return handle;
    return NULL;
}

int64_t files_open(const struct name *name, int flags, mode_t mode) {
    struct handle *handle = awaited(name, flags);
    if (handle) return handle_stand_in(handle, flags);

    uint64_t key = key_at(changes(flags) ? DEED_CREATE : DEED_OPEN, name->text, NULL, 0);
    struct note note;
    enum replay_found found = note_find(key, &note);
    if (found == REPLAY_MISSING && changes(flags)) files_refuse(name->text, "it was not opened to write here before");
    int allowed = flags;
    if ((flags & O_CREAT) && (flags & O_EXCL)) {
        int64_t existed = found == REPLAY_NEW && faccessat(AT_FDCWD, name->text, F_OK, AT_SYMLINK_NOFOLLOW) == 0;
        if (note_intent(key, &existed) && !existed) allowed &= ~O_EXCL;
    }
    if (found == REPLAY_LOGGED) return open_again(name, flags, note);

    if (changes(flags)) replay_stabilize();
    int64_t fd = files_result(open(name->text, allowed, mode));
    if (found == REPLAY_MISSING) return fd;
    struct opened opened = examine(fd, flags);
    note_keep(key, (struct note){fd < 0 ? fd : 0, 0, &opened, sizeof opened});
    if (opened.id) {
        handle = make(opened, name, flags);
        handle->is_real = true;
        handle->is_fragile = changes(flags) && files_is_fragile(fd);
        handle_attach(handle, fd);
    }
    return fd;
}

static bool enter(int folder, const char *path, int flags, const void *caller, struct name *name) {
    /* O_TMPFILE includes O_DIRECTORY. */
    return !(flags & (O_PATH | O_DIRECTORY)) && files_enter_at(folder, path, changes(flags), caller, name);
}

#define OPEN(folder, flags, mode, call) \
    struct name name; \
    if (!enter(folder, path, flags, CALLER, &name)) return ambient_opened(path, call); \
    return files_leave(files_open(&name, flags, mode))

#define MODE_AFTER(flags) \
    ({ \
        va_list rest; \
        va_start(rest, flags); \
        mode_t given = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
        va_end(rest); \
        given; \
    })

#define OPENERS(open, fortified_open, openat, fortified_openat, creat) \
    INTERPOSE(int, open, const char *path, int flags, ...) { \
        mode_t mode = MODE_AFTER(flags); \
        OPEN(AT_FDCWD, flags, mode, NEXT(open)(path, flags, mode)); \
    } \
    INTERPOSE(int, fortified_open, const char *path, int flags) { \
        OPEN(AT_FDCWD, flags, 0, NEXT(fortified_open)(path, flags)); \
    } \
    INTERPOSE(int, openat, int folder, const char *path, int flags, ...) { \
        mode_t mode = MODE_AFTER(flags); \
        OPEN(folder, flags, mode, NEXT(openat)(folder, path, flags, mode)); \
    } \
    INTERPOSE(int, fortified_openat, int folder, const char *path, int flags) { \
        OPEN(folder, flags, 0, NEXT(fortified_openat)(folder, path, flags)); \
    } \
    INTERPOSE(int, creat, const char *path, mode_t mode) { \
        OPEN(AT_FDCWD, O_WRONLY | O_CREAT | O_TRUNC, mode, NEXT(creat)(path, mode)); \
    }

OPENERS(open, __open_2, openat, __openat_2, creat)
OPENERS(open64, __open64_2, openat64, __openat64_2, creat64)

/* Fills the template with letters that are the same in every life. */
static int64_t invent(char *template, struct name *name, int suffix, int flags, bool is_folder) {
    static const char LETTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    size_t length = strlen(TEMPLATE), tail = length + suffix;
    if (suffix < 0 || strlen(template) < tail) return -EINVAL;
    char *letters = template + strlen(template) - tail;
    if (memcmp(letters, TEMPLATE, length) != 0) return -EINVAL;
    uint64_t key = key_at(DEED_INVENT, name->text, NULL, 0);
    int64_t result = -EEXIST;
    while (result == -EEXIST) {
        uint64_t random = LOOK(key, NULL, 0, unique() >> 1);
        for (size_t i = 0; i < length; i++, random /= strlen(LETTERS)) letters[i] = LETTERS[random % strlen(LETTERS)];
        if (!files_name(AT_FDCWD, template, name)) return -ENOENT;
        result = is_folder ? files_mkdir(name, 0700)
                           : files_open(name, (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL, 0600);
    }
    return result;
}

#define TEMPORARY(function, suffix, flags, arguments, ...) \
    INTERPOSE(int, function, __VA_ARGS__) { \
        struct name name; \
        if (!files_enter_at(AT_FDCWD, template, CHANGES, CALLER, &name)) return NEXT(function) arguments; \
        return files_leave(invent(template, &name, suffix, flags, false)); \
    }

#define TEMPORARIES(mkstemp, mkostemp, mkstemps, mkostemps) \
    TEMPORARY(mkstemp, 0, 0, (template), char *template) \
    TEMPORARY(mkostemp, 0, flags, (template, flags), char *template, int flags) \
    TEMPORARY(mkstemps, suffix, 0, (template, suffix), char *template, int suffix) \
    TEMPORARY(mkostemps, suffix, flags, (template, suffix, flags), char *template, int suffix, int flags)

TEMPORARIES(mkstemp, mkostemp, mkstemps, mkostemps)
TEMPORARIES(mkstemp64, mkostemp64, mkstemps64, mkostemps64)

INTERPOSE(char *, mkdtemp, char *template) {
    struct name name;
    if (!files_enter_at(AT_FDCWD, template, CHANGES, CALLER, &name)) return NEXT(mkdtemp)(template);
    return files_leave(invent(template, &name, 0, 0, true)) < 0 ? NULL : template;
}
