/* What the shim over files asks of libmillpond_rank.so. All of it may be called before replay_start. */
#ifndef MILLPOND_FILES_ENGINE_H
#define MILLPOND_FILES_ENGINE_H

#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(default)

/* Who runs: the first thread, in the program or in the store's library; another thread; or a forked child. */
enum replay_caller { REPLAY_PROGRAM, REPLAY_STORE, REPLAY_OTHER_THREAD, REPLAY_CHILD };
enum replay_caller replay_caller(void);
/* How many calls the rank has made of engine.h, the same in every replay. Any thread may ask. */
uint64_t replay_tick(void);
/* Whether an earlier life may have come this far. Any thread may ask. */
bool replay_may_repeat(void);

/* A note is an answer that a replay finds by its key, which is not 0, and is odd for a change. It counts as no call,
 * so a replay that looks at other files still matches its messages. Only the first thread may use these. */
enum replay_found {
    REPLAY_LOGGED,
    /* No earlier life got further. */
    REPLAY_NEW,
    /* An earlier life got further, and noted no such thing. */
    REPLAY_MISSING,
};
/* Takes the oldest note of earlier lives with this key. It is valid until the next call. */
enum replay_found replay_find(uint64_t key, const void **note, uint64_t *bytes);
/* Whether there is one to take. */
bool replay_foresee(uint64_t key);
void replay_note(uint64_t key, const void *note, uint64_t bytes);
/* Returns once all that has been logged would survive the loss of this node. */
void replay_stabilize(void);

struct replay_hooks {
    /* At the end of the start-up and before each checkpoint, in every life. */
    void (*flush)(void);
    /* What goes into a checkpoint, and comes back when the rank jumps there. These two may use no notes. */
    const void *(*save)(uint64_t *bytes);
    void (*load)(const void *saved, uint64_t bytes);
};
void replay_on_checkpoints(const struct replay_hooks *hooks);

#pragma GCC visibility pop

#endif
