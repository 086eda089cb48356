/* Some ranks of one group, each with a client of its own, for the benchmark of growth. It obeys and answers as
 * cluster_rank.c does. Started as: PROGRAM DIRECTORY FIRST COUNT RANKS VARIABLES */
#include <inttypes.h>

#include "store.h"

enum { BLOCK_ELEMENTS = 64, LISTINGS = 100 };

static struct client {
    millpond_store *store;
    millpond_stream *stream;
    millpond_writer *writer;
} *clients;
static int64_t first, count, ranks, variables, steps;

static const char *name_of(int64_t variable)
{
    static char name[32];
    snprintf(name, sizeof name, "v%" PRId64, variable);
    return name;
}

static double value_at(int64_t step, int64_t variable, int64_t place)
{
    return (double)((step * variables + variable) * ranks * BLOCK_ELEMENTS + place);
}

static void write_next(void)
{
    double block[BLOCK_ELEMENTS];
    int64_t shape = ranks * BLOCK_ELEMENTS, length = BLOCK_ELEMENTS;
    for (int64_t i = 0; i < count; i++) {
        int64_t start = (first + i) * BLOCK_ELEMENTS;
        OK(millpond_write(clients[i].stream, steps, &clients[i].writer));
        for (int64_t variable = 0; variable < variables; variable++) {
            for (int at = 0; at < BLOCK_ELEMENTS; at++)
                block[at] = value_at(steps, variable, start + at);
            OK(millpond_put(clients[i].writer, name_of(variable), MILLPOND_F64, 1, &shape, &start, &length, NULL,
                            block, NULL));
        }
        OK(millpond_commit(clients[i].writer));
    }
    for (int64_t i = 0; i < count; i++)
        finish_step(clients[i].writer, MILLPOND_COMMITTED);
    steps++;
}

/* Compares the blocks of some ranks, in every variable of the last steps. */
static void read_last(millpond_stream *from, int64_t last, int64_t first_rank, int64_t blocks)
{
    int64_t start = first_rank * BLOCK_ELEMENTS, length = blocks * BLOCK_ELEMENTS;
    double *found = calloc(length, sizeof *found);
    SYSTEM(found);
    for (int64_t number = steps - last; number < steps; number++) {
        millpond_step *step;
        OK(millpond_step_open(from, number, &step));
        for (int64_t variable = 0; variable < variables; variable++) {
            OK(millpond_read(step, name_of(variable), MILLPOND_F64, 1, &start, &length, NULL, found));
            for (int64_t at = 0; at < length; at++)
                REQUIRE(found[at] == value_at(number, variable, start + at), "the data came back wrong");
        }
        OK(millpond_step_close(step));
    }
    free(found);
}

static void list(millpond_stream *of)
{
    int64_t *numbers, listed;
    OK(millpond_steps(of, &numbers, &listed));
    REQUIRE(listed == steps && numbers[listed - 1] == steps - 1, "steps are missing");
    free(numbers);
}

static void reopen(void)
{
    int live;
    OK(millpond_open(directory, "mode=r", &store));
    OK(millpond_store_info(store, NULL, NULL, &live));
    REQUIRE(!live, "this must read the directory");
    OK(millpond_stream_open(store, "steps", NULL, &stream));
    list(stream);
    read_last(stream, steps, 0, ranks);
    OK(millpond_close(store));
}

static void obey(int64_t number)
{
    if (is_mode("open"))
        for (int64_t i = 0; i < count; i++) {
            OK(millpond_open_group(directory, "bench", first + i, ranks, "run=0", &clients[i].store));
            OK(millpond_stream_open(clients[i].store, "steps", "drain=lazy", &clients[i].stream));
        }
    else if (is_mode("write"))
        while (steps < number)
            write_next();
    else if (is_mode("list"))
        for (int i = 0; i < LISTINGS; i++)
            list(clients[0].stream);
    else if (is_mode("read"))
        for (int64_t i = 0; i < count; i++)
            read_last(clients[i].stream, number, first + i, 1);
    else if (is_mode("drain"))
        OK(millpond_drain(clients[0].store));
    else if (is_mode("close"))
        for (int64_t i = 0; i < count; i++)
            OK(millpond_close(clients[i].store));
    else if (is_mode("reopen"))
        reopen();
    else
        REQUIRE(is_mode("nothing"), mode);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 6, "run this through `make bench-scale`");
    directory = argv[1];
    rank = first = atoll(argv[2]);
    count = atoll(argv[3]);
    ranks = atoll(argv[4]);
    variables = atoll(argv[5]);
    SYSTEM(clients = calloc(count, sizeof *clients));

    char command[16];
    int64_t number;
    mode = command;
    while (scanf("%15s %" SCNd64, command, &number) == 2) {
        double began = now();
        obey(number);
        double done = now();
        printf("%.9f %.9f %.9f\n", began, done, done);
        fflush(stdout);
    }
}
