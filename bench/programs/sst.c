/* One end of an ADIOS2 SST stream, which obeys the commands that clients/streaming.rs has for a writer and a reader.
 * Started as: PROGRAM PATH BYTES write|read */
#include <adios2_c.h>
#include <inttypes.h>

#include "ranks.h"

#define ADIOS(call) REQUIRE((call) == adios2_error_none, "ADIOS2 failed")

static adios2_io *io;
static adios2_engine *engine;
static adios2_variable *variable;
static adios2_step_status status;
static uint64_t *array, next;
static size_t count;

static void put(void)
{
    array[0] = next++;
    ADIOS(adios2_begin_step(engine, adios2_step_mode_append, -1, &status));
    ADIOS(adios2_put(engine, variable, array, adios2_mode_deferred));
    ADIOS(adios2_end_step(engine));
}

static void take(void)
{
    array[count - 1] = 0;
    ADIOS(adios2_begin_step(engine, adios2_step_mode_read, -1, &status));
    ADIOS(adios2_get(engine, adios2_inquire_variable(io, "a"), array, adios2_mode_deferred));
    ADIOS(adios2_end_step(engine));
    REQUIRE(array[0] == next++ && array[count - 1] == 1, "a step is wrong");
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 4, "run this through `make bench-staging`");
    size_t start = 0;
    int writes = strcmp(argv[3], "write") == 0;
    count = atoll(argv[2]) / sizeof *array;
    SYSTEM(array = malloc(count * sizeof *array));
    for (size_t i = 0; i < count; i++)
        array[i] = writes;
    io = adios2_declare_io(adios2_init_serial(), "stream");
    ADIOS(adios2_set_engine(io, "SST"));
    ADIOS(adios2_set_parameters(io, "MarshalMethod=BP5,StatsLevel=0,QueueLimit=4,QueueFullPolicy=Block,"
                                    "DataTransport=WAN,ControlInterface=lo,DataInterface=lo"));
    if (writes)
        variable = adios2_define_variable(io, "a", adios2_type_uint64_t, 1, &count, &start, &count,
                                          adios2_constant_dims_true);

    char command[16];
    int64_t steps;
    mode = command;
    while (scanf("%15s %" SCNd64, command, &steps) == 2) {
        double began = now();
        if (is_mode("open"))
            REQUIRE((engine = adios2_open(io, argv[1], writes ? adios2_mode_write : adios2_mode_read)), "ADIOS2 failed");
        for (size_t i = 1; is_mode("check-taken") && i < count; i++)
            REQUIRE(array[i] == 1, "the data came back wrong");
        while (steps--)
            is_mode("stream") ? put() : take();
        printf("%.9f %.9f %.9f\n", began, now(), now());
        fflush(stdout);
    }
}
