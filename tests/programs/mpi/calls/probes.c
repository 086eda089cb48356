/* Probes and matched probes. */
#include "calls.h"

static void looking(MPI_Comm comm, int other) {
    int out[3] = {1, 2, 3}, in[3], flag;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &flag, &status);
    CHECK(!flag);
    MPI_Barrier(comm);
    MPI_Send(out, 3, MPI_INT, other, 8, comm);
    MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &status);
    CHECK(status.MPI_SOURCE == other && status.MPI_TAG == 8 && count_of(&status, MPI_INT) == 3);
    while (!flag) MPI_Iprobe(other, 8, comm, &flag, IGNORE);
    MPI_Recv(in, 3, MPI_INT, other, 8, comm, IGNORE);
    CHECK(in[2] == 3);
}

static void claiming(MPI_Comm comm, int other) {
    int in[3], flag = false;
    MPI_Message first, second;
    MPI_Request request;
    MPI_Status status;
    for (int i = 0; i < 3; i++) MPI_Send(&i, 1, MPI_INT, other, 9, comm);
    MPI_Mprobe(MPI_ANY_SOURCE, 9, comm, &first, &status);
    CHECK(status.MPI_SOURCE == other && count_of(&status, MPI_INT) == 1);
    while (!flag) MPI_Improbe(other, MPI_ANY_TAG, comm, &flag, &second, IGNORE);
    MPI_Recv(&in[2], 1, MPI_INT, other, 9, comm, IGNORE);
    second = MPI_Message_f2c(MPI_Message_c2f(second));
    MPI_Imrecv(&in[1], 1, MPI_INT, &second, &request);
    MPI_Mrecv(&in[0], 1, MPI_INT, &first, &status);
    CHECK(status.MPI_SOURCE == other && status.MPI_TAG == 9 && first == MPI_MESSAGE_NULL);
    MPI_Wait(&request, &status);
    CHECK(status.MPI_SOURCE == other && in[0] == 0 && in[1] == 1 && in[2] == 2);
}

static void nobody(void) {
    int in;
    MPI_Message message;
    MPI_Request request;
    MPI_Status status;
    MPI_Probe(MPI_PROC_NULL, 0, WORLD, &status);
    CHECK(status.MPI_SOURCE == MPI_PROC_NULL);
    MPI_Mprobe(MPI_PROC_NULL, 0, WORLD, &message, IGNORE);
    CHECK(message == MPI_MESSAGE_NO_PROC);
    MPI_Mrecv(&in, 1, MPI_INT, &message, &status);
    CHECK(status.MPI_SOURCE == MPI_PROC_NULL && count_of(&status, MPI_INT) == 0);
    MPI_Mprobe(MPI_PROC_NULL, 0, WORLD, &message, IGNORE);
    MPI_Imrecv(&in, 1, MPI_INT, &message, &request);
    MPI_Wait(&request, IGNORE);
}

void probes(void) {
    /* Its ranks differ from the world's, which a status must not show. */
    MPI_Comm reversed;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    looking(reversed, SIZE - 1 - partner);
    claiming(reversed, SIZE - 1 - partner);
    claiming(WORLD, partner);
    nobody();
    MPI_Comm_free(&reversed);
}
