/* Heat on a square plate, split by rows, with a checkpoint every 100 steps. Kill it, and start it again
 * on any number of ranks:
 *
 *     mpicc heat.c -o heat $(pkg-config --cflags --libs millpond)
 *     mpirun -n 4 ./heat out 100000
 */
#include <millpond_mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 128, WIDTH = N + 2, STEPS_PER_CHECKPOINT = 100 };

typedef double row[WIDTH];

static void check(int status)
{
    if (status != MILLPOND_OK) {
        fprintf(stderr, "heat: %s\n", millpond_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void advance(row *from, row *to, int64_t rows, int above, int below)
{
    MPI_Sendrecv(from[1], WIDTH, MPI_DOUBLE, above, 0, from[rows + 1], WIDTH, MPI_DOUBLE, below, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(from[rows], WIDTH, MPI_DOUBLE, below, 0, from[0], WIDTH, MPI_DOUBLE, above, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int64_t y = 1; y <= rows; y++)
        for (int x = 1; x <= N; x++)
            to[y][x] = (from[y - 1][x] + from[y + 1][x] + from[y][x - 1] + from[y][x + 1]) / 4;
}

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 3 || size > N) {
        fprintf(stderr, "usage: heat DIRECTORY LAST_STEP, on at most %d ranks\n", N);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    int above = rank > 0 ? rank - 1 : MPI_PROC_NULL, below = rank + 1 < size ? rank + 1 : MPI_PROC_NULL;
    int64_t last = atoll(argv[2]), first_row = N * rank / size, rows = N * (rank + 1) / size - first_row;
    int64_t shape[] = {N, N}, start[] = {first_row, 0}, count[] = {rows, N}, halo[] = {1, 1}, step;

    /* The halo holds the neighbours' rows and the boundary: the left edge is hot. */
    row *T = calloc(rows + 2, sizeof(row)), *next = calloc(rows + 2, sizeof(row));
    if (!T || !next)
        MPI_Abort(MPI_COMM_WORLD, 1);
    for (int64_t y = 1; y <= rows; y++)
        T[y][0] = next[y][0] = 100;

    millpond_store *store;
    millpond_stream *heat;
    check(millpond_open_mpi(argv[1], MPI_COMM_WORLD, NULL, &store));
    check(millpond_stream_open(store, "heat", "keep=3", &heat));
    check(millpond_protect(heat, "T", MILLPOND_F64, 2, shape, start, count, halo, T));
    check(millpond_resume(heat, &step));
    if (step < 0)
        step = 0;
    else if (rank == 0)
        printf("resumed from step %lld\n", (long long)step);

    while (step < last) {
        advance(T, next, rows, above, below);
        row *old = T;
        T = next;
        next = old;
        if (++step % STEPS_PER_CHECKPOINT == 0 || step == last) {
            /* The arrays have changed places. */
            check(millpond_protect(heat, "T", MILLPOND_F64, 2, shape, start, count, halo, T));
            check(millpond_checkpoint(heat, step));
        }
    }

    check(millpond_close(store));
    free(T);
    free(next);
    return MPI_Finalize();
}
