/* One rank of the cluster benchmarks. It obeys a line at a time from launch.py, and answers with three
 * times on the host's monotonic clock: when it began, when its calls returned, and when their work was done.
 * Started as: PROGRAM DIRECTORY RANK RANKS BYTES PUT_BYTES STREAM_OPTIONS */
#include <inttypes.h>

#include "store.h"

/* The ranks' pieces alternate in one variable. */
static int64_t ranks, elements, piece_elements;
static double *array, *copy;

static int64_t place_of(int64_t own) { return own * ranks + rank * piece_elements; }

static double value_at(int64_t step, int64_t place) { return (double)(step * ranks * elements + place); }

static void fill(double *to, int64_t step)
{
    for (int64_t own = 0; own < elements; own += piece_elements) {
        double first = value_at(step, place_of(own));
        for (int i = 0; i < piece_elements; i++)
            to[own + i] = first + i;
    }
}

static double *warm(void)
{
    double *made = aligned_alloc(4096, elements * sizeof *made);
    SYSTEM(made);
    fill(made, -1);
    return made;
}

/* Each of the timed commands gives the time at which its calls returned. */
static double put_step(int64_t step)
{
    millpond_writer *writer;
    int64_t shape = ranks * elements;
    OK(millpond_write(stream, step, &writer));
    for (int64_t own = 0; own < elements; own += piece_elements) {
        int64_t at = place_of(own);
        OK(millpond_put(writer, "a", MILLPOND_F64, 1, &shape, &at, &piece_elements, NULL, array + own, NULL));
    }
    OK(millpond_commit(writer));
    double returned = now();
    finish_step(writer, MILLPOND_COMMITTED);
    return returned;
}

static double put_file(void)
{
    ssize_t bytes = piece_elements * sizeof *array;
    int fd = open(directory, O_WRONLY | O_CREAT, 0600);
    SYSTEM(fd >= 0);
    for (int64_t own = 0; own < elements; own += piece_elements)
        SYSTEM(pwrite(fd, array + own, bytes, place_of(own) * sizeof *array) == bytes);
    double returned = now();
    SYSTEM(fsync(fd) == 0 && close(fd) == 0);
    return returned;
}

/* A rank reads a contiguous share, and so the pieces of all ranks. */
static void get_step(int64_t number)
{
    millpond_step *step;
    int64_t start = rank * elements;
    OK(millpond_step_open(stream, number, &step));
    OK(millpond_read(step, "a", MILLPOND_F64, 1, &start, &elements, NULL, array));
    OK(millpond_step_close(step));
}

static void get_file(void)
{
    int fd = open(directory, O_RDONLY);
    SYSTEM(fd >= 0);
    for (ssize_t bytes = elements * sizeof *array, done = 0, more; done < bytes; done += more)
        SYSTEM((more = pread(fd, (char *)array + done, bytes - done, rank * bytes + done)) > 0);
    close(fd);
}

static void check(int64_t step)
{
    for (int64_t i = 0; i < elements; i++)
        REQUIRE(array[i] == value_at(step, rank * elements + i), "the data came back wrong");
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 7, "run this through `make bench-cluster`");
    directory = argv[1];
    rank = atoi(argv[2]);
    ranks = atoll(argv[3]);
    elements = atoll(argv[4]) / sizeof *array;
    piece_elements = atoll(argv[5]) / sizeof *array;
    REQUIRE(piece_elements > 0 && elements % piece_elements == 0, "the puts must divide the array");
    array = warm();

    char command[16];
    int64_t step;
    mode = command;
    while (scanf("%15s %" SCNd64, command, &step) == 2) {
        double began = now(), returned = 0;
        if (is_mode("open")) {
            OK(millpond_open_group(directory, "bench", rank, ranks, NULL, &store));
            OK(millpond_stream_open(store, "steps", argv[6], &stream));
        } else if (is_mode("fill"))
            fill(array, step);
        else if (is_mode("warm-copy"))
            copy = copy ? copy : warm();
        else if (is_mode("memcpy"))
            memcpy(copy, array, elements * sizeof *array);
        else if (is_mode("put"))
            returned = put_step(step);
        else if (is_mode("put-file"))
            returned = put_file();
        else if (is_mode("get"))
            get_step(step);
        else if (is_mode("get-file"))
            get_file();
        else if (is_mode("check"))
            check(step);
        else if (is_mode("check-copy"))
            REQUIRE(memcmp(copy, array, elements * sizeof *array) == 0, "the copy is wrong");
        else if (is_mode("close"))
            OK(millpond_close(store));
        else
            REQUIRE(!"a known command", command);
        double done = now();
        printf("%.9f %.9f %.9f\n", began, returned ? returned : done, done);
        fflush(stdout);
    }
}
