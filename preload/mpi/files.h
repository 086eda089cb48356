/* The shim over the C library's calls on files. Each is made once, however often its rank replays.
 *
 * A replay takes the answers from the log, and touches no file. Its descriptors are placeholders, each of which
 * becomes the file at the first call that the log lacks. Results are as from the kernel: -errno for a failure. */
#ifndef MILLPOND_FILES_H
#define MILLPOND_FILES_H

#define _GNU_SOURCE
/* The fortified headers define some of the interposed functions inline. */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "ambient.h"
#include "files_engine.h"
#include "layer.h"

#pragma GCC visibility push(hidden)

static inline int64_t files_result(int64_t returned) { return returned < 0 ? -errno : returned; }

/* ---- Which calls are logged (files_scope.c) ---- */

/* Set while this thread is in the shim, whose own calls go straight through. */
extern _Thread_local bool files_inside __attribute__((tls_model("initial-exec")));
/* When the rank's first life began, in seconds. */
extern int64_t files_epoch;

/* A path, made absolute. */
struct name {
    char text[PATH_MAX];
};

enum access { LOOKS, CHANGES };

/* Right after replay_start. */
void files_start(void);
/* Whether this is the process that has the handles, and not a child of it. */
bool files_is_owner(void);
bool files_name(int folder, const char *path, struct name *name);
/* Enters the shim if a call on this path, made from `caller`, is to be logged. */
bool files_enter_at(int folder, const char *path, enum access access, const void *caller, struct name *name);
void files_enter(void);
/* Leaves the shim, and turns a result into what the C library returns. */
int64_t files_leave(int64_t result);
/* Ends the job rather than let a replay do harm. */
__attribute__((cold)) _Noreturn void files_refuse(const char *path, const char *why);

#define CALLER __builtin_return_address(0)

/* ---- Notes (files_log.c) ---- */

enum deed {
    DEED_BEGIN, DEED_OPEN, DEED_CLOSE, DEED_LOOSEN, DEED_READ, DEED_STAT, DEED_STATX, DEED_ACCESS, DEED_INVENT,
    DEED_INTEND, DEED_SYNC,
    /* From here on they change files. */
    DEED_CREATE, DEED_WRITE, DEED_RESIZE, DEED_MODE, DEED_TIMES, DEED_RENAME, DEED_REMOVE, DEED_MKDIR, DEED_LINK,
};

struct note {
    int64_t result, position;
    /* What the call asked for, or what it filled. */
    const void *data;
    uint64_t bytes;
};

uint64_t key_of(enum deed deed, uint64_t subject, uint64_t detail);
/* For a call on a path, between the rank's present call and its next. `other` may be NULL. */
uint64_t key_at(enum deed deed, const char *path, const char *other, uint64_t detail);
enum replay_found note_find(uint64_t key, struct note *note);
/* Returns the note's result. */
int64_t note_keep(uint64_t key, struct note note);
/* Logs `*state` before a change that must not be made twice. True if an earlier life got as far, and may have died
 * just after the change. `*state` is then what that one saw. */
bool note_intent(uint64_t key, int64_t *state);
/* Evaluates `call`, which fills `out` and changes nothing, unless the log has its answer. */
#define LOOK(key, out, size, call) \
    ({ \
        uint64_t look_key = (key); \
        struct note seen; \
        enum replay_found look_found = note_find(look_key, &seen); \
        if (look_found != REPLAY_LOGGED) seen = (struct note){.result = (call)}; \
        note_look(look_key, look_found, seen, out, size); \
    })
int64_t note_look(uint64_t key, enum replay_found found, struct note note, void *out, uint64_t bytes);

/* ---- Open files (files_handle.c) ---- */

/* What is the same in every life, and so goes into checkpoints. */
struct standing {
    uint64_t id, calls, inode;
    int64_t position;
    int32_t flags;
};

/* An open file, which its descriptors share. */
struct handle {
    struct standing at;
    /* NULL once this rank has removed it. */
    char *path;
    /* 0 for one that was open at the checkpoint, and that this life has yet to open. */
    int descriptors;
    /* Its descriptors are the file's, and the kernel has its position. */
    bool is_real;
    /* The log has its close, so its placeholder takes what is written past the shim. */
    bool is_sink;
    /* It is used past the shim, so only its close is logged. */
    bool is_loose;
    bool is_fragile, was_empty;
    /* Since the jump to a checkpoint: it has made no call; the program may have a wrong idea of its position; and it
     * was closed before that checkpoint. */
    bool has_jumped, is_displaced, is_stale;
    struct handle *next;
};

#define HANDLES_MAX (1 << 20)
extern struct handle *handles, *handle_table[HANDLES_MAX];

static inline struct handle *handle_of(int fd) {
    return (unsigned)fd < HANDLES_MAX ? __atomic_load_n(&handle_table[fd], __ATOMIC_RELAXED) : NULL;
}

static inline bool handle_writes(const struct handle *handle) { return (handle->at.flags & O_ACCMODE) != O_RDONLY; }

/* Enters the shim if calls on this descriptor are logged. */
struct handle *handle_enter(int fd);
/* Enters it if the descriptor has a handle at all. */
struct handle *handle_enter_any(int fd);
/* Whether this thread's calls can be logged. */
bool handle_may_log(void);
struct handle *handle_make(struct standing at, const char *path);
/* Gives a handle that is not real its first descriptor. */
int handle_stand_in(struct handle *handle, int flags);
void handle_attach(struct handle *handle, int fd);
/* For a descriptor that has been closed. Takes and returns the result of that. */
int64_t handle_detach(int fd, int64_t result);
/* -1 if it has none. */
int handle_descriptor(const struct handle *handle);
int64_t handle_position(const struct handle *handle);
void handle_make_real(struct handle *handle);
void handle_loosen(struct handle *handle, bool is_mapped);
/* After a name has changed. `to` is NULL for a removal. */
void handles_rename(const char *from, const char *to);

/* ---- Opening (files_open.c) and names (files_names.c) ---- */

int64_t files_open(const struct name *name, int flags, mode_t mode);
int64_t files_mkdir(const struct name *name, mode_t mode);

/* ---- Contents (files_data.c) ---- */

#define AT_POSITION INT64_MIN
int64_t data_read(struct handle *handle, int fd, const struct iovec *parts, int count, int64_t offset);
int64_t data_write(struct handle *handle, int fd, const struct iovec *parts, int count, int64_t offset);
int64_t data_seek(struct handle *handle, int fd, int64_t offset, int whence, const void *caller);
int64_t data_resize(struct handle *handle, int fd, int64_t bytes, const void *caller);
int64_t data_stat(struct handle *handle, int fd, struct stat *status);
/* Evaluates `call`, which does no harm if it is made again, unless the log has its result. */
#define DATA_ONCE(handle, fd, deed, call) \
    ({ \
        uint64_t once_key; \
        struct note once; \
        data_recall(handle, deed, &once_key, &once) ? once.result \
                                                    : (replay_stabilize(), data_done(handle, fd, once_key, call)); \
    })
bool data_recall(struct handle *handle, enum deed deed, uint64_t *key, struct note *note);
int64_t data_done(struct handle *handle, int fd, uint64_t key, int64_t result);

/* ---- Streams (files_stdio.c) and checkpoints (files_checkpoint.c) ---- */

void streams_flush(void);
extern const struct replay_hooks files_hooks;

#pragma GCC visibility pop

#endif
