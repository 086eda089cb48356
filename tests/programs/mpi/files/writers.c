/* Writes files in most ways that C has. A replay that repeated or dropped any call would leave them different. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

#include "steps.h"

static int rank, size;

static const char *own(const char *stem, int index) {
    static char names[2][64];
    static int turn;
    sprintf(names[turn ^= 1], "%s.%d.%d", stem, rank, index);
    return names[turn];
}

static void put(const char *path, const char *mode, long value) {
    FILE *file = fopen(path, mode);
    CHECK(file && fprintf(file, "%ld\n", value) > 0 && fclose(file) == 0);
}

static long get(const char *path) {
    long value;
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    CHECK(fscanf(file, "%ld", &value) == 1 && fclose(file) == 0);
    return value;
}

static void change_names(int step) {
    char temporary[] = "temporary.XXXXXX";
    int fd = mkstemp(temporary);
    CHECK(dprintf(fd, "%d\n", step) > 0 && fchmod(fd, 0644) == 0 && close(fd) == 0);
    CHECK(rename(temporary, own("restart", step)) == 0);
    if (step > 2) CHECK(unlink(own("restart", step - 2)) == 0);

    CHECK((remove(own("again", 0)) == 0) == (step > 1));
    put(own("again", 0), "wx", step);
    CHECK(mkdir(own("folder", step), 0777) == 0 && access(own("folder", step + 1), F_OK) != 0);
    if (step > 1) CHECK(rmdir(own("folder", step - 1)) == 0);
    if (step % 2 == 0) CHECK(symlink(own("again", 0), own("link", step)) == 0);
}

static void copy(const char *from, const char *to) {
    int in = open(from, O_RDONLY), out = creat(to, 0644);
    struct stat status;
    CHECK(fstat(in, &status) == 0 && sendfile(out, in, NULL, status.st_size) == status.st_size);
    CHECK(close(in) == 0 && close(out) == 0);
}

int main(int count, char **words) {
    FILE *early = NULL;
    if (getenv("EARLY")) CHECK(early = fopen(getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK"), "w"));
    if (early) CHECK(fputs("before MPI_Init\n", early) >= 0 && fflush(early) == 0);
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    FILE *stream = fopen(own("stream", 0), "w"), *appended = fopen(own("appended", 0), "a");
    FILE *moving = fopen(own("moving", 0), "w");
    int common = open("common", O_WRONLY | O_CREAT | O_APPEND, 0644), slots = open("slots", O_WRONLY | O_CREAT, 0644);
    int sums = open(own("sums", 0), O_RDWR | O_CREAT | O_EXCL, 0644);
    CHECK(stream && appended && moving && common >= 0 && slots >= 0 && sums >= 0);
    CHECK(freopen(own("output", 0), "w", stdout));

    for (int step = 1, steps = atoi(words[1]); step <= steps; step++) {
        for (int i = 0; i < 500; i++) fprintf(stream, "%d %d at %ld\n", step, i, i ? 0 : ftell(stream));
        fprintf(appended, "%d\n", step);
        if (step % 3 == 0) fflush(appended), fflush(stdout);
        printf("%d\n", step);
        if (early) fprintf(early, "%d\n", step);
        CHECK(dprintf(common, "rank %d, step %d\n", rank, step) > 0);
        put(own("reopened", 0), "a", step);
        put(own("counter", 0), "w", get(own("counter", 0)) + step);
        change_names(step);

        CHECK(fprintf(moving, "%d\n", step) > 0 && fflush(moving) == 0);
        if (step % 4 == 0) CHECK(rename(own("moving", step / 4 - 1), own("moving", step / 4)) == 0);
        if (step % 5 == 0) copy(own("reopened", 0), own("copy", step));

        long sum = 0;
        CHECK(pread(sums, &sum, sizeof sum, 0) == (step > 1 ? (ssize_t)sizeof sum : 0));
        sum += step + lseek(sums, 0, SEEK_END);
        CHECK(pwrite(sums, &sum, sizeof sum, 0) == sizeof sum && ftruncate(sums, sizeof sum + step % 7) == 0);
        /* Each slot is written by one rank after another. */
        CHECK(pwrite(slots, &sum, sizeof sum, (rank + step) % size * sizeof sum) == sizeof sum && fsync(slots) == 0);

        /* One rank begins a file, and another finishes it. */
        char handed[32];
        sprintf(handed, "handed.%d", step);
        if (rank == 0) put(handed, "w", step);
        meet(rank, step);
        if (rank == 1) put(handed, "a", get(handed) + 1);
    }
    CHECK(fclose(appended) == 0 && close(sums) == 0);
    MPI_Finalize();
    /* The other streams are left to exit. */
    put(own("reopened", 0), "a", -1);
}
