/* What the writers share. DEATHS lists the step at which rank 0 kills itself in each of its lives. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <mpi.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) perror(#condition), MPI_Abort(MPI_COMM_WORLD, 9); \
    } while (0)

static inline long number(const char *variable) { return getenv(variable) ? atol(getenv(variable)) : 0; }

static inline void meet(int rank, int step) {
    char *deaths = getenv("DEATHS");
    long fatal = 0;
    for (long life = number("MILLPOND_REPLAY_LIFE"); deaths && life > 0; life--) fatal = strtol(deaths, &deaths, 10);
    if (rank == 0 && step == fatal) raise(SIGKILL);
    usleep(number("PAUSE_US"));
    MPI_Barrier(MPI_COMM_WORLD);
}
