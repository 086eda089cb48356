/* misfits HOW: two ranks pass a number back and forth, and rank 1 goes wrong half way. Where it is to do so only after a
 * restart, it kills itself first. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *how;

static int is(const char *name)
{
    return strcmp(how, name) == 0;
}

static int life(void)
{
    return atoi(getenv("MILLPOND_REPLAY_LIFE") ?: "1");
}

static void die_once(void)
{
    if (life() == 1)
        raise(SIGKILL);
}

int main(int argc, char **argv)
{
    int rank, number = 0, is_again = life() > 1;
    how = argv[1];
    if (is("absent") && atoi(getenv("MILLPOND_REPLAY_RANK")) == 1)
        return 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (is("input") && rank == 0) {
        for (int word; scanf("%d", &word) == 1; number += word)
            printf("read %d\n", word), fflush(stdout);
        die_once();
    }
    for (int round = 0; round < 10; round++) {
        if (rank == 0) {
            MPI_Send(&number, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
            MPI_Recv(&number, 1, MPI_INT, 1, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            continue;
        }
        int strays = is_again && round == 2;
        MPI_Recv(&number, 1, MPI_INT, 0, strays && is("receive"), MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        int sent = number + 1 + (strays && is("contents"));
        MPI_Send(&sent, 1, MPI_INT, 0, strays && is("tag"), MPI_COMM_WORLD);
        if (round != 5)
            continue;
        if (is("crash"))
            raise(SIGSEGV);
        if (is("abort"))
            MPI_Abort(MPI_COMM_WORLD, 7);
        if (is("status") || is("unfinalized"))
            return is("status") ? 3 : 0;
        if (is("receive") || is("contents") || is("tag"))
            die_once();
    }
    MPI_Finalize();
    if (is("late") && rank == 1)
        sleep(1), die_once();
    if (rank == 0)
        printf("number %d\n", number);
    return 0;
}
