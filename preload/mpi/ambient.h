/* Clocks and randomness: what the program reads from its surroundings is logged, and a replay reads the same. */
#ifndef MILLPOND_AMBIENT_H
#define MILLPOND_AMBIENT_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* Stands in for a function of the C library. The label keeps clear of its prototypes, which vary with its version
 * and with _FORTIFY_SOURCE. `own_NAME` is this definition, and NEXT(NAME) the one that it hides. */
#define INTERPOSE(type, name, ...) \
    __attribute__((visibility("default"))) type own_##name(__VA_ARGS__) __asm__(#name); \
    type own_##name(__VA_ARGS__)
#define NEXT(name) \
    ({ \
        static void *next_##name; \
        (__typeof__(&own_##name))ambient_next(&next_##name, #name); \
    })
void *ambient_next(void **found, const char *name);

/* In an INTERPOSE function: whether the program made the call, rather than MPI, Millpond or an allocator. */
#define BY_PROGRAM() ambient_is_program(__builtin_return_address(0))
bool ambient_is_program(const void *caller);

enum ambient_kind {
    AMBIENT_REALTIME = 1,
    AMBIENT_MONOTONIC,
    AMBIENT_MONOTONIC_RAW,
    AMBIENT_BOOTTIME,
    AMBIENT_PROCESS_CPU,
    AMBIENT_THREAD_CPU,
    AMBIENT_OTHER_CLOCK,
    AMBIENT_WTIME,
    AMBIENT_USAGE,
    AMBIENT_TIMES,
    AMBIENT_HOST,
    AMBIENT_RANDOM,
};

/* replay_ambient, which keeps errno, and is safe against a signal handler that reads a clock meanwhile. */
void ambient_log(enum ambient_kind kind, void *value, uint64_t bytes);

/* Logs `*bytes` random bytes and their number, since a signal can cut a read short. */
void ambient_log_random(void *buffer, uint64_t capacity, int64_t *bytes);

/* The shim over files tells of the opens and reads that are not its own, which may be of /dev/urandom. These return
 * what the program is to get. */
int ambient_opened(const char *path, int fd);
int64_t ambient_read(int fd, void *buffer, uint64_t capacity, int64_t bytes, const void *caller);

/* Logs a reading of a counter that never goes back. A restarted process has used less CPU time, and another node has
 * another uptime, so `lead` keeps how far the log was ahead of the real counter, and later readings go on from it. */
int64_t ambient_steady(enum ambient_kind kind, int64_t real, int64_t *lead);

/* The real clock, in nanoseconds. */
int64_t ambient_real_ns(clockid_t clock);
/* How far the last reading of `clock` that this thread's program got was ahead of the real clock. */
int64_t ambient_shift_ns(clockid_t clock);

struct comm;
/* Gives MPI_Wtime one origin on all members. Collective. */
void ambient_align_clocks(struct comm *world);

#define NS_PER_SECOND 1000000000

#endif
