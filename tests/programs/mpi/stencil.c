/* A ring of cells with checkpoints, and a probe of it in a second stream: stencil STEPS PERIOD [MICROSECONDS].
 * Rank 0 prints a checksum at the end. Each life of each rank notes where it resumes in the file resumed.RANK. */
#include <fcntl.h>
#include <inttypes.h>
#include <millpond_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CELLS = 4096 };

static void check(int status)
{
    if (status != MILLPOND_OK) {
        fprintf(stderr, "stencil: %s\n", millpond_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* Any lost, repeated or stale value changes all that follow. */
static void advance(uint64_t *cells, int left, int right)
{
    static uint64_t old[CELLS + 2];
    MPI_Sendrecv(&cells[1], 1, MPI_UINT64_T, left, 0, &cells[CELLS + 1], 1, MPI_UINT64_T, right, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(&cells[CELLS], 1, MPI_UINT64_T, right, 1, &cells[0], 1, MPI_UINT64_T, left, 1, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    memcpy(old, cells, sizeof old);
    for (int x = 1; x <= CELLS; x++)
        cells[x] = 3 * old[x - 1] + 6364136223846793005u * old[x] + (old[x + 1] >> 7) + 1;
}

/* By system calls, since the layer would replay a write through libc, and no life repeats another's note. */
static void note_resume(int rank, int64_t step)
{
    char name[32], line[32];
    snprintf(name, sizeof name, "resumed.%d", rank);
    long bytes = snprintf(line, sizeof line, "%" PRId64 "\n", step);
    long file = syscall(SYS_openat, AT_FDCWD, name, O_WRONLY | O_CREAT | O_APPEND, 0666);
    if (syscall(SYS_write, file, line, bytes) != bytes || syscall(SYS_close, file))
        MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc < 3)
        MPI_Abort(MPI_COMM_WORLD, 2);
    int64_t steps = atoll(argv[1]), period = atoll(argv[2]), pause = argc > 3 ? atoll(argv[3]) : 0, step;
    int64_t shape = (int64_t)CELLS * size, start = (int64_t)CELLS * rank, count = CELLS, halo = 1;
    int64_t probe_shape = size, probe_start = rank, one = 1;

    static uint64_t cells[CELLS + 2];
    for (int x = 1; x <= CELLS; x++)
        cells[x] = start + x;

    millpond_store *store;
    millpond_stream *state, *probes;
    check(millpond_open_mpi("out", MPI_COMM_WORLD, NULL, &store));
    check(millpond_stream_open(store, "state", "keep=1", &state));
    check(millpond_stream_open(store, "probes", NULL, &probes));
    check(millpond_protect(state, "cells", MILLPOND_U64, 1, &shape, &start, &count, &halo, cells));
    check(millpond_protect(probes, "first", MILLPOND_U64, 1, &probe_shape, &probe_start, &one, NULL, &cells[1]));
    check(millpond_resume(state, &step));
    check(millpond_rewind(probes, step));
    note_resume(rank, step);

    while (++step < steps) {
        advance(cells, (rank + size - 1) % size, (rank + 1) % size);
        if (pause)
            usleep(pause);
        if ((step + 1) % period == 0) {
            check(millpond_checkpoint(probes, step));
            check(millpond_checkpoint(state, step));
        }
    }

    uint64_t own = 0, sum = 0;
    for (int x = 1; x <= CELLS; x++)
        own += cells[x] * (2 * (start + x) + 1);
    MPI_Reduce(&own, &sum, 1, MPI_UINT64_T, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("checksum %016" PRIx64 "\n", sum);
    check(millpond_close(store));
    return MPI_Finalize();
}
