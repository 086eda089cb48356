/* The ping-pong of two ranks with two events for each message: a receive from any source, and a wait for any request.
 * Prints the seconds of half a round trip. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void receive(int expected, MPI_Request *requests)
{
    int number, chosen;
    MPI_Irecv(&number, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Waitany(2, requests, &chosen, MPI_STATUS_IGNORE);
    if (chosen != 0 || number != expected)
        MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv)
{
    int rank, rounds = atoi(argv[1]), never;
    double began = 0;
    MPI_Request requests[2];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* A wait for one request has one outcome, and would log nothing. */
    MPI_Irecv(&never, 1, MPI_INT, 1 - rank, 1, MPI_COMM_WORLD, &requests[1]);
    for (int round = -rounds / 10; round < rounds; round++) {
        if (round == 0)
            began = MPI_Wtime();
        if (rank == 1)
            receive(round, requests);
        MPI_Send(&round, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD);
        if (rank == 0)
            receive(round, requests);
    }
    if (rank == 0)
        printf("%g\n", (MPI_Wtime() - began) / rounds / 2);
    MPI_Cancel(&requests[1]);
    MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
    MPI_Finalize();
    return 0;
}
