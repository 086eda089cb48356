/* The wait and test families, persistent requests, cancelling and freeing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

#include "calls.h"

/* More than the layer keeps on its stack. */
enum { MANY = 150 };
enum way { WAITANY, WAITSOME, TEST, TESTANY, TESTSOME, TESTALL, WAYS };

static void check_active(uint64_t expected) {
    uint64_t (*active)(void) = (uint64_t (*)(void))dlsym(RTLD_DEFAULT, "millpond_mpi_active_requests");
    CHECK(!layered || (active && active() == expected));
}

/* Returns how many requests one call completed. */
static int complete(enum way way, int count, MPI_Request *all, int *indices, MPI_Status *statuses) {
    int done = 1;
    if (way == WAITANY) MPI_Waitany(count, all, indices, statuses);
    if (way == WAITSOME) MPI_Waitsome(count, all, &done, indices, statuses);
    if (way == TESTANY) MPI_Testany(count, all, indices, &done, statuses);
    if (way == TESTSOME) MPI_Testsome(count, all, &done, indices, statuses);
    if (way == TEST) {
        for (*indices = 0; all[*indices] == MPI_REQUEST_NULL;) ++*indices;
        MPI_Test(&all[*indices], &done, statuses);
    }
    if (way == TESTALL) {
        MPI_Testall(count, all, &done, statuses);
        for (int i = 0; i < count; i++) indices[i] = i;
        return done ? count : 0;
    }
    return done;
}

static void each_completes_once(enum way way, int count) {
    int in[MANY], indices[MANY];
    MPI_Request all[MANY];
    MPI_Status statuses[MANY];
    for (int i = 0; i < count; i++) MPI_Irecv(&in[i], 1, MPI_INT, MPI_ANY_SOURCE, i, WORLD, &all[i]);
    check_active(count);
    for (int i = count - 1; i >= 0; i--) MPI_Send(&i, 1, MPI_INT, partner, i, WORLD);
    for (int open = count, done; open; open -= done) {
        done = complete(way, count, all, indices, statuses);
        for (int i = 0; i < done; i++) {
            int at = indices[i];
            CHECK(in[at] == at && all[at] == MPI_REQUEST_NULL);
            CHECK(statuses[i].MPI_TAG == at && statuses[i].MPI_SOURCE == partner);
            in[at] = -1;
        }
    }
    check_active(0);
}

static void null_and_inactive(void) {
    int index, flag, count, indices[2];
    MPI_Request all[2] = {MPI_REQUEST_NULL};
    MPI_Status status, statuses[2];
    MPI_Recv_init(&index, 1, MPI_INT, partner, 0, WORLD, &all[1]);
    check_active(0);
    MPI_Waitany(2, all, &index, &status);
    CHECK(index == MPI_UNDEFINED && status.MPI_SOURCE == MPI_ANY_SOURCE && status.MPI_TAG == MPI_ANY_TAG);
    MPI_Testany(2, all, &index, &flag, &status);
    CHECK(flag && index == MPI_UNDEFINED);
    MPI_Waitsome(2, all, &count, indices, statuses);
    CHECK(count == MPI_UNDEFINED);
    MPI_Testsome(0, all, &count, indices, statuses);
    CHECK(count == MPI_UNDEFINED);
    MPI_Testall(2, all, &flag, statuses);
    CHECK(flag && all[1] != MPI_REQUEST_NULL);
    MPI_Wait(&all[1], &status);
    CHECK(count_of(&status, MPI_INT) == 0 && status.MPI_TAG == MPI_ANY_TAG);
    MPI_Request_free(&all[1]);
    CHECK(all[1] == MPI_REQUEST_NULL);
}

static void persistent(void) {
    int in[2], out;
    MPI_Request all[4];
    MPI_Status statuses[4];
    MPI_Recv_init(&in[0], 1, MPI_INT, left, 1, WORLD, &all[0]);
    MPI_Recv_init(&in[1], 1, MPI_INT, MPI_ANY_SOURCE, 2, WORLD, &all[1]);
    MPI_Send_init(&out, 1, MPI_INT, right, 1, WORLD, &all[2]);
    MPI_Ssend_init(&out, 1, MPI_INT, left, 2, WORLD, &all[3]);
    for (int round = 0; round < 3; round++) {
        out = 10 * round + rank;
        MPI_Start(&all[0]);
        MPI_Startall(3, all + 1);
        MPI_Waitall(4, all, statuses);
        CHECK(in[0] == 10 * round + left && in[1] == 10 * round + right && statuses[1].MPI_SOURCE == right);
    }
    for (int i = 0; i < 4; i++) MPI_Request_free(&all[i]);
}

static void looking_does_not_complete(void) {
    int in = -1, flag;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&in, 1, MPI_INT, partner, 3, WORLD, &request);
    MPI_Request_get_status(request, &flag, &status);
    CHECK(!flag);
    MPI_Barrier(WORLD);
    MPI_Send(&rank, 1, MPI_INT, partner, 3, WORLD);
    while (!flag) MPI_Request_get_status(request, &flag, &status);
    CHECK(in == partner && status.MPI_TAG == 3);
#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
    int index;
    MPI_Request_get_status_any(1, &request, &index, &flag, &status);
    CHECK(flag && index == 0);
#endif
    check_active(1);
    MPI_Wait(&request, &status);
    CHECK(status.MPI_SOURCE == partner && count_of(&status, MPI_INT) == 1);
}

static void cancelling(void) {
    int in = -1, cancelled;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&in, 1, MPI_INT, MPI_ANY_SOURCE, 4, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled && in == -1);
    MPI_Barrier(WORLD);

    MPI_Irecv(&in, 1, MPI_INT, partner, 4, WORLD, &request);
    MPI_Ssend(&rank, 1, MPI_INT, partner, 4, WORLD);
    MPI_Sendrecv(NULL, 0, MPI_INT, partner, 5, NULL, 0, MPI_INT, partner, 5, WORLD, IGNORE);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(!cancelled && in == partner);
}

static void freed_requests_still_deliver(void) {
    static int out[2], dense[2], spread[3];
    MPI_Request request;
    MPI_Datatype every_other;
    MPI_Type_vector(2, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    out[0] = rank + 1, out[1] = rank + 2;
    MPI_Irecv(dense, 2, MPI_INT, partner, 6, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Irecv(spread, 1, every_other, partner, 6, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Type_free(&every_other);
    MPI_Issend(out, 2, MPI_INT, partner, 6, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Ssend(out, 2, MPI_INT, partner, 6, WORLD);
    MPI_Sendrecv(NULL, 0, MPI_INT, partner, 7, NULL, 0, MPI_INT, partner, 7, WORLD, IGNORE);
    CHECK(dense[1] == partner + 2 && spread[0] == partner + 1 && spread[1] == 0 && spread[2] == partner + 2);
    check_active(0);
}

void requests(void) {
    for (int way = 0; way < WAYS; way++) {
        each_completes_once(way, 3);
        each_completes_once(way, MANY);
    }
    MPI_Barrier(WORLD);
    null_and_inactive();
    persistent();
    looking_does_not_complete();
    cancelling();
    freed_requests_still_deliver();
}
