/* ADIOS2 BP5, tuned: every rank writes a file of its own, without statistics, from a deferred put.
 * Each step is a new output, opened and closed off the clock, and removed like the other peers' files. */
#include <adios2_c.h>
#include <ftw.h>
#include <mpi.h>

#include "ranks.h"

#define ADIOS(call) REQUIRE((call) == adios2_error_none, "ADIOS2 failed")

static const size_t shape = RANKS * ELEMENTS, count = ELEMENTS;
static size_t start;
static char path[4096];
static adios2_io *writing, *reading;
static adios2_engine *engine;
static adios2_variable *variable;
static adios2_step_status status;

static void save(const double *array, int step)
{
    (void)step;
    ADIOS(adios2_begin_step(engine, adios2_step_mode_append, -1, &status));
    ADIOS(adios2_put(engine, variable, array, adios2_mode_deferred));
    ADIOS(adios2_end_step(engine));
}

static int remove_entry(const char *entry, const struct stat *file, int kind, struct FTW *walk)
{
    (void)file, (void)kind, (void)walk;
    return remove(entry);
}

static void check(double *array, int step)
{
    ADIOS(adios2_close(engine));
    barrier();
    REQUIRE((engine = adios2_open(reading, path, adios2_mode_read)), "ADIOS2 failed");
    ADIOS(adios2_begin_step(engine, adios2_step_mode_read, -1, &status));
    adios2_variable *stored = adios2_inquire_variable(reading, "a");
    ADIOS(adios2_set_selection(stored, 1, &start, &count));
    ADIOS(adios2_get(engine, stored, array, adios2_mode_sync));
    ADIOS(adios2_end_step(engine));
    ADIOS(adios2_close(engine));
    ADIOS(adios2_remove_all_variables(reading));
    verify(array, ELEMENTS, step);

    barrier();
    SYSTEM(rank != 0 || nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS) == 0);
    barrier();
    REQUIRE((engine = adios2_open(writing, path, adios2_mode_write)), "ADIOS2 failed");
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    begin(argc, argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    start = rank * count;
    snprintf(path, sizeof path, "%s/step.bp", directory);

    adios2_adios *adios = adios2_init_mpi(MPI_COMM_WORLD);
    writing = adios2_declare_io(adios, "write");
    reading = adios2_declare_io(adios, "read");
    ADIOS(adios2_set_engine(writing, "BP5"));
    ADIOS(adios2_set_parameters(writing, "AggregationType=EveryoneWrites,NumAggregators=2,StatsLevel=0"));
    variable = adios2_define_variable(writing, "a", adios2_type_double, 1, &shape, &start, &count,
                                      adios2_constant_dims_true);
    REQUIRE((engine = adios2_open(writing, path, adios2_mode_write)), "ADIOS2 failed");
    run_peer(save, check);
    ADIOS(adios2_close(engine));
    ADIOS(adios2_finalize(adios));
    return MPI_Finalize();
}
