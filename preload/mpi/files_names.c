/* The C library's calls that change names, or look at them. */
#include "files.h"

/* Of struct statx, which older headers lack. */
#define STATX_BYTES 256

static bool exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

/* Whether the call is settled without being made. `witness` is a name that it makes or ends, if a second try would
 * fail on its own earlier success. */
static bool is_done(enum deed deed, uint64_t key, const struct name *name, const char *witness, int64_t *result) {
    struct note note;
    enum replay_found found = note_find(key, &note);
    *result = note.result;
    /* A program that has resumed makes sure of its folders. */
    if (found == REPLAY_MISSING && deed == DEED_MKDIR && exists(name->text)) return *result = -EEXIST, true;
    if (found == REPLAY_MISSING) files_refuse(name->text, "it was not changed here before");
    int64_t exists_now = witness && found == REPLAY_NEW && exists(witness), existed = exists_now;
    bool perhaps_again = witness && note_intent(key, &existed);
    if (found == REPLAY_LOGGED) return true;
    bool makes = deed == DEED_MKDIR || deed == DEED_LINK;
    if (perhaps_again && existed != exists_now && exists_now == makes) return note_keep(key, note), true;
    replay_stabilize();
    return false;
}

#define ONCE(deed, name, other, witness, call) \
    ({ \
        uint64_t key = key_at(deed, (name)->text, other, 0); \
        int64_t result; \
        if (!is_done(deed, key, name, witness, &result)) \
            result = note_keep(key, (struct note){.result = files_result(call)}); \
        result; \
    })

int64_t files_mkdir(const struct name *name, mode_t mode) {
    return ONCE(DEED_MKDIR, name, NULL, name->text, mkdir(name->text, mode));
}

/* Defines a function whose parameters include `path`. In `logged`, `call` is the real one. */
#define ON_PATH(function, access, folder, logged, arguments, ...) \
    INTERPOSE(int, function, __VA_ARGS__) { \
        struct name name; \
        if (!files_enter_at(folder, path, access, CALLER, &name)) return NEXT(function) arguments; \
        return files_leave(logged(NEXT(function) arguments)); \
    }

static int64_t moved(int64_t result, const char *from, const char *to) {
    if (result == 0) handles_rename(from, to);
    return result;
}

#define MAKES_FOLDER(call) ONCE(DEED_MKDIR, &name, NULL, name.text, call)
#define LINKS(call) ONCE(DEED_LINK, &name, NULL, name.text, call)
#define REMOVES(call) moved(ONCE(DEED_REMOVE, &name, NULL, name.text, call), name.text, NULL)
#define RESIZES(call) ONCE(DEED_RESIZE, &name, NULL, NULL, call)
#define SETS_MODE(call) ONCE(DEED_MODE, &name, NULL, NULL, call)
#define SETS_TIMES(call) ONCE(DEED_TIMES, &name, NULL, NULL, call)

ON_PATH(mkdir, CHANGES, AT_FDCWD, MAKES_FOLDER, (path, mode), const char *path, mode_t mode)
ON_PATH(mkdirat, CHANGES, at, MAKES_FOLDER, (at, path, mode), int at, const char *path, mode_t mode)
ON_PATH(link, CHANGES, AT_FDCWD, LINKS, (old, path), const char *old, const char *path)
ON_PATH(linkat, CHANGES, at, LINKS, (old_at, old, at, path, flags), int old_at, const char *old, int at,
        const char *path, int flags)
ON_PATH(symlink, CHANGES, AT_FDCWD, LINKS, (target, path), const char *target, const char *path)
ON_PATH(symlinkat, CHANGES, at, LINKS, (target, at, path), const char *target, int at, const char *path)
ON_PATH(unlink, CHANGES, AT_FDCWD, REMOVES, (path), const char *path)
ON_PATH(unlinkat, CHANGES, at, REMOVES, (at, path, flags), int at, const char *path, int flags)
ON_PATH(remove, CHANGES, AT_FDCWD, REMOVES, (path), const char *path)
ON_PATH(rmdir, CHANGES, AT_FDCWD, REMOVES, (path), const char *path)
ON_PATH(truncate, CHANGES, AT_FDCWD, RESIZES, (path, bytes), const char *path, off_t bytes)
ON_PATH(truncate64, CHANGES, AT_FDCWD, RESIZES, (path, bytes), const char *path, off_t bytes)
ON_PATH(chmod, CHANGES, AT_FDCWD, SETS_MODE, (path, mode), const char *path, mode_t mode)
ON_PATH(fchmodat, CHANGES, at, SETS_MODE, (at, path, mode, flags), int at, const char *path, mode_t mode, int flags)
ON_PATH(utime, CHANGES, AT_FDCWD, SETS_TIMES, (path, times), const char *path, const void *times)
ON_PATH(utimes, CHANGES, AT_FDCWD, SETS_TIMES, (path, times), const char *path, const void *times)
ON_PATH(utimensat, CHANGES, at, SETS_TIMES, (at, path, times, flags), int at, const char *path, const void *times,
        int flags)

#define RENAMES(old_at, call) \
    ({ \
        struct name from; \
        files_name(old_at, old, &from) \
            ? moved(ONCE(DEED_RENAME, &name, from.text, from.text, call), from.text, name.text) \
            : files_result(call); \
    })
#define RENAMES_HERE(call) RENAMES(AT_FDCWD, call)
#define RENAMES_AT(call) RENAMES(old_at, call)

ON_PATH(rename, CHANGES, AT_FDCWD, RENAMES_HERE, (old, path), const char *old, const char *path)
ON_PATH(renameat, CHANGES, at, RENAMES_AT, (old_at, old, at, path), int old_at, const char *old, int at,
        const char *path)
ON_PATH(renameat2, CHANGES, at, RENAMES_AT, (old_at, old, at, path, flags), int old_at, const char *old, int at,
        const char *path, unsigned flags)

#define SEES(deed, detail, out, bytes, call) LOOK(key_at(deed, name.text, NULL, detail), out, bytes, files_result(call))
#define STATS(call) SEES(DEED_STAT, 0, status, sizeof *status, call)
#define STATS_MORE(call) SEES(DEED_STATX, 0, status, STATX_BYTES, call)
#define TESTS(call) SEES(DEED_ACCESS, how, NULL, 0, call)

#define STATUS(wide) \
    ON_PATH(stat##wide, LOOKS, AT_FDCWD, STATS, (path, status), const char *path, struct stat *status) \
    ON_PATH(lstat##wide, LOOKS, AT_FDCWD, STATS, (path, status), const char *path, struct stat *status) \
    ON_PATH(fstatat##wide, LOOKS, at, STATS, (at, path, status, flags), int at, const char *path, \
            struct stat *status, int flags) \
    ON_PATH(__xstat##wide, LOOKS, AT_FDCWD, STATS, (version, path, status), int version, const char *path, \
            struct stat *status) \
    ON_PATH(__lxstat##wide, LOOKS, AT_FDCWD, STATS, (version, path, status), int version, const char *path, \
            struct stat *status) \
    ON_PATH(__fxstatat##wide, LOOKS, at, STATS, (version, at, path, status, flags), int version, int at, \
            const char *path, struct stat *status, int flags)

STATUS()
STATUS(64)
ON_PATH(statx, LOOKS, at, STATS_MORE, (at, path, flags, mask, status), int at, const char *path, int flags,
        unsigned mask, void *status)
ON_PATH(access, LOOKS, AT_FDCWD, TESTS, (path, how), const char *path, int how)
ON_PATH(faccessat, LOOKS, at, TESTS, (at, path, how, flags), int at, const char *path, int how, int flags)
