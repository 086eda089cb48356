/* What the benchmark's programs share: two ranks, a barrier, a clock, their data, and samples.
 * Each is started as: PROGRAM BARRIER_FILE RANK MODE DIRECTORY. speed.py is the same for Python. */
#ifndef BENCH_RANKS_H
#define BENCH_RANKS_H

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { RANKS = 2, BYTES = 256 << 20, ELEMENTS = BYTES / sizeof(double), TIMED_STEPS = 3 };

static int rank;
static const char *mode, *directory;
static _Atomic int64_t *arrivals;

#define REQUIRE(condition, why)                                                                    \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: rank %d: %s: %s\n", __FILE__, __LINE__, rank, #condition, why); \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define SYSTEM(condition) REQUIRE(condition, strerror(errno))

static inline void begin(int argc, char **argv)
{
    REQUIRE(argc == 5, "run this through `make bench`");
    int fd = open(argv[1], O_RDWR);
    SYSTEM(fd >= 0);
    arrivals = mmap(NULL, RANKS * sizeof *arrivals, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    SYSTEM(arrivals != MAP_FAILED);
    close(fd);
    rank = atoi(argv[2]);
    mode = argv[3];
    directory = argv[4];
}

static inline int is_mode(const char *name) { return strcmp(mode, name) == 0; }

/* Sleeps until both are here, to leave the cores to background work, then spins to leave together. */
static inline void barrier(void)
{
    int64_t mine = ++arrivals[rank];
    while (arrivals[1 - rank] < mine)
        usleep(200);
    mine = ++arrivals[rank];
    while (arrivals[1 - rank] < mine)
        continue;
}

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline double start_together(void)
{
    barrier();
    return now();
}

static inline void sample(const char *name, double value)
{
    printf("sample %d %s %.9g\n", rank, name, value);
    fflush(stdout);
}

/* Takes the sample once the other rank is done too, so that nothing runs beside its timed part. */
static inline void sample_together(const char *name, double seconds)
{
    barrier();
    if (name)
        sample(name, seconds);
}

/* Every element of every rank and step has a value of its own. */
static inline double first_value(int64_t step) { return (double)(step * RANKS + rank) * ELEMENTS; }

static inline void compute(double *array, int count, int64_t step)
{
    double first = first_value(step);
    for (int i = 0; i < count; i++)
        array[i] = first + i;
}

static inline void verify(const double *array, int count, int64_t step)
{
    double first = first_value(step);
    for (int i = 0; i < count; i++)
        REQUIRE(array[i] == first + i, "the data came back wrong");
}

static inline double *warm_array(void)
{
    double *array = aligned_alloc(4096, BYTES);
    SYSTEM(array);
    compute(array, ELEMENTS, -1);
    return array;
}

/* The limit that everything is compared with. */
static inline void sample_memcpy(double *to, double *from)
{
    compute(from, ELEMENTS, -2);
    double start = start_together();
    memcpy(to, from, BYTES);
    sample_together("memcpy", now() - start);
    verify(to, ELEMENTS, -2);
}

static inline const char *file_of(int64_t step)
{
    static char path[4096];
    snprintf(path, sizeof path, "%s/%lld.%d", directory, (long long)step, rank);
    return path;
}

static inline void write_all(int fd, const double *array)
{
    for (ssize_t done = 0, more; done < BYTES; done += more)
        SYSTEM((more = write(fd, (const char *)array + done, BYTES - done)) > 0);
}

static inline void read_all(int fd, double *array)
{
    for (ssize_t done = 0, more; done < BYTES; done += more)
        SYSTEM((more = read(fd, (char *)array + done, BYTES - done)) > 0);
}

/* Lets the disk finish, so that one sample's writes do not slow the next. */
static inline void settle(void)
{
    int fd = open(directory, O_RDONLY);
    SYSTEM(fd >= 0 && syncfs(fd) == 0);
    close(fd);
}

/* A peer's steps, of which the first two are not timed. `check` reads one back. */
static inline void run_peer(void (*save)(const double *, int step), void (*check)(double *, int step))
{
    double *array = warm_array(), *copy = warm_array();
    for (int step = 0; step < 2 + TIMED_STEPS; step++) {
        sample_memcpy(copy, array);
        compute(array, ELEMENTS, step);
        double start = start_together();
        save(array, step);
        sample_together(step < 2 ? NULL : "blocked", now() - start);
        check(copy, step);
        settle();
    }
    free(array);
    free(copy);
}

#endif
