/* Bad arguments and truncation, under handlers that return. */
#include "calls.h"

static MPI_Comm handled_comm;
static int handled_class, handled_rank;

static int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static void handle(MPI_Comm *comm, int *code, ...) {
    handled_comm = *comm;
    handled_class = class_of(*code);
    /* MPICH holds its lock here, and aborts a call that takes it. */
    handled_rank = rank;
    if (layered) MPI_Comm_rank(*comm, &handled_rank);
}

static void bad_arguments(void) {
    int value = 0;
    MPI_Datatype uncommitted;
    MPI_Comm world = WORLD;
    MPI_Group group, made;
    CHECK(class_of(MPI_Send(&value, 1, MPI_INT, SIZE, 0, WORLD)) == MPI_ERR_RANK);
    CHECK(class_of(MPI_Send(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD)) == MPI_ERR_RANK);
    CHECK(class_of(MPI_Send(&value, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD)) == MPI_ERR_TAG);
    CHECK(class_of(MPI_Send(&value, -1, MPI_INT, 0, 0, WORLD)) == MPI_ERR_COUNT);
    CHECK(class_of(MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD)) == MPI_ERR_BUFFER);
    CHECK(class_of(MPI_Send(&value, 1, MPI_INT, 0, 0, MPI_COMM_NULL)) == MPI_ERR_COMM);
    CHECK(class_of(MPI_Recv(&value, 1, MPI_DATATYPE_NULL, 0, 0, WORLD, IGNORE)) == MPI_ERR_TYPE);
    MPI_Type_vector(2, 1, 2, MPI_BYTE, &uncommitted);
    CHECK(class_of(MPI_Send(&value, 1, uncommitted, 0, 0, WORLD)) == MPI_ERR_TYPE);
    MPI_Type_free(&uncommitted);
    CHECK(class_of(MPI_Comm_free(&world)) == MPI_ERR_COMM);
    CHECK(class_of(MPI_Cartdim_get(WORLD, &value)) == MPI_ERR_TOPOLOGY);
    CHECK(!layered || MPI_Comm_remote_size(WORLD, &value) == MPI_ERR_COMM);
    CHECK(class_of(MPI_Group_size(MPI_GROUP_NULL, &value)) == MPI_ERR_GROUP);
    MPI_Comm_group(WORLD, &group);
    CHECK(class_of(MPI_Group_incl(group, 1, (int[]){SIZE}, &made)) == MPI_ERR_RANK);
    MPI_Group_free(&group);
}

/* A real MPI may crash on these. */
static void stale_handles(void) {
    int value = 0;
    MPI_Request request, stale;
    MPI_Comm comm, freed;
    MPI_Isend(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &request);
    CHECK(MPI_Start(&request) == MPI_ERR_REQUEST);
    stale = request;
    MPI_Wait(&request, IGNORE);
    CHECK(MPI_Wait(&stale, IGNORE) == MPI_ERR_REQUEST && MPI_Test(&stale, &value, IGNORE) == MPI_ERR_REQUEST);
    CHECK(MPI_Cancel(&request) == MPI_ERR_REQUEST);
    MPI_Comm_dup(WORLD, &comm);
    freed = comm;
    MPI_Comm_free(&comm);
    CHECK(MPI_Comm_size(freed, &value) == MPI_ERR_COMM);
}

static void truncation(void) {
    int out[3] = {1, 2, 3}, in[3] = {0};
    MPI_Request request;
    for (int i = 0; i < 2; i++) MPI_Send(out, 3, MPI_INT, partner, 1, WORLD);
    CHECK(class_of(MPI_Recv(in, 2, MPI_INT, partner, 1, WORLD, IGNORE)) == MPI_ERR_TRUNCATE && in[2] == 0);
    MPI_Irecv(in, 2, MPI_INT, partner, 1, WORLD, &request);
    CHECK(class_of(MPI_Wait(&request, IGNORE)) == MPI_ERR_TRUNCATE);
}

/* Open MPI 4 hangs on this. */
static void truncation_among_several(void) {
    int out[3] = {1, 2, 3}, in[3] = {0};
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Send(out, 3, MPI_INT, partner, 2, WORLD);
    MPI_Send(out, 1, MPI_INT, partner, 2, WORLD);
    MPI_Irecv(in, 1, MPI_INT, partner, 2, WORLD, &requests[0]);
    MPI_Irecv(in + 2, 1, MPI_INT, partner, 2, WORLD, &requests[1]);
    CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS && in[1] == 0 && in[2] == 1);
    CHECK(statuses[0].MPI_ERROR == MPI_ERR_TRUNCATE && statuses[1].MPI_ERROR == MPI_SUCCESS);
}

static void own_handler_is_inherited(void) {
    MPI_Errhandler handler;
    MPI_Comm comm, part;
    MPI_Comm_create_errhandler(handle, &handler);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    MPI_Comm_split(comm, 0, 0, &part);
    MPI_Send(&rank, 1, MPI_INT, 0, -5, part);
    CHECK(handled_comm == part && handled_class == MPI_ERR_TAG && handled_rank == rank);
    MPI_Comm_call_errhandler(comm, MPI_ERR_OTHER);
    CHECK(handled_comm == comm && handled_class == MPI_ERR_OTHER);
    MPI_Comm_free(&part);
    MPI_Comm_free(&comm);
}

void errors(void) {
    own_handler_is_inherited();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    bad_arguments();
    if (layered) stale_handles();
    truncation();
    if (layered) truncation_among_several();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
}
