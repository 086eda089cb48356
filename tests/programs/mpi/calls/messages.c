/* Sends in every mode, and how receives match them. */
#include "calls.h"

static void every_mode(void) {
    static char room[4 * (MPI_BSEND_OVERHEAD + sizeof(int))];
    int in[8], out[8], bytes;
    MPI_Request receives[8], sends[4];
    MPI_Buffer_attach(room, sizeof room);
    for (int i = 0; i < 8; i++) {
        out[i] = 10 * rank + i;
        MPI_Irecv(&in[i], 1, MPI_INT, left, i, WORLD, &receives[i]);
    }
    MPI_Barrier(WORLD);
    MPI_Send(&out[0], 1, MPI_INT, right, 0, WORLD);
    MPI_Bsend(&out[1], 1, MPI_INT, right, 1, WORLD);
    MPI_Ssend(&out[2], 1, MPI_INT, right, 2, WORLD);
    MPI_Rsend(&out[3], 1, MPI_INT, right, 3, WORLD);
    MPI_Isend(&out[4], 1, MPI_INT, right, 4, WORLD, &sends[0]);
    MPI_Ibsend(&out[5], 1, MPI_INT, right, 5, WORLD, &sends[1]);
    MPI_Issend(&out[6], 1, MPI_INT, right, 6, WORLD, &sends[2]);
    MPI_Irsend(&out[7], 1, MPI_INT, right, 7, WORLD, &sends[3]);
    MPI_Waitall(4, sends, (MPI_Status[4]){0});
    MPI_Status statuses[8];
    MPI_Waitall(8, receives, statuses);
    for (int i = 0; i < 8; i++)
        CHECK(in[i] == 10 * left + i && statuses[i].MPI_SOURCE == left && statuses[i].MPI_TAG == i);
    void *detached;
    MPI_Buffer_detach(&detached, &bytes);
    CHECK(detached == room && bytes == sizeof room);
}

static void synchronous_send_waits_for_its_receive(void) {
    int in, done;
    MPI_Request request;
    MPI_Issend(&rank, 1, MPI_INT, partner, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &done, IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(&in, 1, MPI_INT, partner, 0, WORLD, IGNORE);
    MPI_Wait(&request, IGNORE);
    CHECK(in == partner && request == MPI_REQUEST_NULL);
}

static void wildcards_keep_each_senders_order(void) {
    int next[SIZE] = {0}, in;
    MPI_Status status;
    for (int i = 0; rank && i < 20; i++) MPI_Send(&i, 1, MPI_INT, 0, 100 * rank + i, WORLD);
    for (int i = 0; !rank && i < 20 * (SIZE - 1); i++) {
        status.MPI_ERROR = 77;
        MPI_Recv(&in, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(in == next[status.MPI_SOURCE]++ && status.MPI_TAG == 100 * status.MPI_SOURCE + in);
        CHECK(!layered || status.MPI_ERROR == 77);
    }
    MPI_Barrier(WORLD);
}

static void exchanges_of_every_length(void) {
    enum { MOST = 1 << 20 };
    int *data = malloc(MOST * sizeof *data);
    MPI_Status status;
    for (int count = 0; count <= MOST; count = count ? 32 * count : 1) {
        for (int i = 0; i < count; i++) data[i] = rank + i;
        MPI_Sendrecv_replace(data, count, MPI_INT, right, 1, left, 1, WORLD, &status);
        CHECK(count_of(&status, MPI_INT) == count);
        for (int i = 0; i < count; i++) CHECK(data[i] == left + i);
    }
    MPI_Sendrecv("abc", 3, MPI_CHAR, rank, 2, data, 8, MPI_CHAR, rank, 2, WORLD, &status);
    CHECK(count_of(&status, MPI_CHAR) == 3 && count_of(&status, MPI_SHORT) == MPI_UNDEFINED && !memcmp(data, "abc", 3));
    free(data);
}

static void nobody(void) {
    int value = 5;
    MPI_Status status;
    MPI_Request request;
    MPI_Ssend(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    MPI_Recv(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    CHECK(value == 5 && status.MPI_SOURCE == MPI_PROC_NULL && status.MPI_TAG == MPI_ANY_TAG);
    CHECK(count_of(&status, MPI_INT) == 0);
    MPI_Irecv(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &request);
    MPI_Wait(&request, &status);
    CHECK(value == 5 && (!layered || status.MPI_SOURCE == MPI_PROC_NULL));
}

static void calls_of_mpi_4(void) {
#if MPI_VERSION >= 4
    int in = -1;
    MPI_Count count;
    MPI_Status status;
    MPI_Request request;
    MPI_Irecv_c(&in, 1, MPI_INT, left, 3, WORLD, &request);
    MPI_Send_c(&rank, 1, MPI_INT, right, 3, WORLD);
    MPI_Wait(&request, &status);
    MPI_Get_count_c(&status, MPI_INT, &count);
    CHECK(in == left && count == 1);
    MPI_Isendrecv(&rank, 1, MPI_INT, left, 4, &in, 1, MPI_INT, right, 4, WORLD, &request);
    MPI_Wait(&request, IGNORE);
    CHECK(in == right);
    MPI_Isendrecv_replace_c(&in, 1, MPI_INT, right, 5, left, 5, WORLD, &request);
    MPI_Wait(&request, IGNORE);
    CHECK(in == rank);
#endif
}

void messages(void) {
    every_mode();
    synchronous_send_waits_for_its_receive();
    wildcards_keep_each_senders_order();
    exchanges_of_every_length();
    nobody();
    calls_of_mpi_4();
}
