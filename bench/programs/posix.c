/* One rank of the file benchmarks: a plain POSIX program that knows nothing of Millpond. It obeys lines as
 * cluster_rank.c does. Started as: PROGRAM DIRECTORY RANK BYTES WRITE_BYTES shared|own */
#include <inttypes.h>
#include <sys/stat.h>

#include "ranks.h"

static int shared;
static int64_t elements, piece_elements;
static double *array;

/* In a shared file the ranks' pieces alternate. */
static int64_t place_of(int64_t own) { return shared ? own * RANKS + rank * piece_elements : own; }

static const char *path_of(int64_t step)
{
    static char path[4096];
    snprintf(path, sizeof path, "%s/%" PRId64 ".%d", directory, step, shared ? 0 : rank);
    return path;
}

static double write_file(int64_t step, int synced)
{
    ssize_t bytes = piece_elements * sizeof *array;
    int fd = open(path_of(step), O_WRONLY | O_CREAT, 0600);
    SYSTEM(fd >= 0);
    for (int64_t own = 0; own < elements; own += piece_elements)
        SYSTEM(pwrite(fd, array + own, bytes, place_of(own) * sizeof *array) == bytes);
    double returned = now();
    SYSTEM(!synced || fsync(fd) == 0);
    SYSTEM(close(fd) == 0);
    return returned;
}

static void read_file(int64_t step)
{
    ssize_t bytes = piece_elements * sizeof *array;
    struct stat found;
    int fd = open(path_of(step), O_RDONLY);
    SYSTEM(fd >= 0 && fstat(fd, &found) == 0);
    REQUIRE(found.st_size == elements * (shared ? RANKS : 1) * (off_t)sizeof *array, "the size is wrong");
    for (int64_t own = 0; own < elements; own += piece_elements)
        SYSTEM(pread(fd, array + own, bytes, place_of(own) * sizeof *array) == bytes);
    SYSTEM(close(fd) == 0);
}

/* Calls on a small file under the working directory, which is outside the store. */
static int call_elsewhere(int64_t count)
{
    static char folder[4000], whole[4096], page[4096];
    const char *relative = "elsewhere";
    struct stat found;
    int fd, known = 1, kept = open(relative, O_RDWR);
    FILE *stream;
    SYSTEM(kept >= 0 && getcwd(folder, sizeof folder));
    snprintf(whole, sizeof whole, "%s/%s", folder, relative);
#define REPEAT(name, calls)                                                                        \
    if (is_mode(name))                                                                             \
        for (int64_t i = 0; i < count; i++)                                                        \
            SYSTEM(calls);                                                                         \
    else
    REPEAT("stat", stat(whole, &found) == 0)
    REPEAT("stat-relative", stat(relative, &found) == 0)
    REPEAT("open", (fd = open(whole, O_RDONLY)) >= 0 && close(fd) == 0)
    REPEAT("open-relative", (fd = open(relative, O_RDONLY)) >= 0 && close(fd) == 0)
    REPEAT("fopen", (stream = fopen(whole, "r")) && fgetc(stream) != EOF && fclose(stream) == 0)
    REPEAT("pwrite", pwrite(kept, page, sizeof page, 0) == sizeof page)
    REPEAT("pread", pread(kept, page, 1, 0) == 1)
    known = 0;
    close(kept);
    return known;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 6, "run this through `make bench-files`");
    directory = argv[1];
    rank = atoi(argv[2]);
    elements = atoll(argv[3]) / sizeof *array;
    piece_elements = atoll(argv[4]) / sizeof *array;
    shared = strcmp(argv[5], "shared") == 0;
    REQUIRE(piece_elements > 0 && elements % piece_elements == 0, "the writes must divide the array");
    double *copy = aligned_alloc(4096, elements * sizeof *array);
    SYSTEM((array = aligned_alloc(4096, elements * sizeof *array)) && copy);

    char command[16];
    int64_t step;
    mode = command;
    while (scanf("%15s %" SCNd64, command, &step) == 2) {
        double began = now(), returned = 0;
        if (is_mode("fill"))
            compute(array, elements, step);
        else if (is_mode("memcpy"))
            memcpy(copy, array, elements * sizeof *array);
        else if (is_mode("check-copy"))
            verify(copy, elements, step);
        else if (is_mode("put") || is_mode("put-synced"))
            returned = write_file(step, is_mode("put-synced"));
        else if (is_mode("get"))
            read_file(step);
        else if (is_mode("check"))
            verify(array, elements, step);
        else if (is_mode("remove"))
            SYSTEM((shared && rank > 0) || unlink(path_of(step)) == 0);
        else if (is_mode("hold"))
            SYSTEM(open(path_of(step), O_WRONLY | O_CREAT, 0600) >= 0);
        else
            REQUIRE(call_elsewhere(step), command);
        double done = now();
        printf("%.9f %.9f %.9f\n", began, returned ? returned : done, done);
        fflush(stdout);
    }
}
