/* job.py on several ranks. */
#include <millpond_mpi.h>
#include <signal.h>
#include <stdio.h>

#define CHECK(call) \
    if (call) { fprintf(stderr, "%s\n", millpond_last_error()); MPI_Abort(MPI_COMM_WORLD, 1); }

int main(int argc, char **argv)
{
    static double T[600];
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int64_t shape = 600, count = shape / size, start = rank * count, step;
    setvbuf(stdout, NULL, _IOLBF, 0);

    millpond_store *store;
    millpond_stream *heat;
    CHECK(millpond_open_mpi("out", MPI_COMM_WORLD, NULL, &store));
    CHECK(millpond_stream_open(store, "heat", "keep=3 drain=lazy", &heat));
    CHECK(millpond_protect(heat, "T", MILLPOND_F64, 1, &shape, &start, &count, NULL, T));
    CHECK(millpond_resume(heat, &step));
    if (rank == 0)
        printf("resumed %d\n", (int)step);
    while (++step < 10) {
        for (int64_t i = 0; i < count; i++)
            T[i] = 2 * T[i] + (double)(start + i + step);
        CHECK(millpond_checkpoint(heat, step));
        if (step == 5 && rank == 0) {
            CHECK(millpond_checkpoint_wait(heat, MILLPOND_COMMITTED, -1));
            puts("killed after 5");
            raise(SIGKILL);
        }
    }
    CHECK(millpond_close(store));
    if (rank == 0)
        puts("finished");
    return MPI_Finalize();
}
