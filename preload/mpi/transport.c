/* Carries the engine's messages through the real MPI. */
#include "transport.h"

#include <stdlib.h>

#include "layer.h"

static MPI_Comm world;
/* By slot. */
static MPI_Request *requests;
static MPI_Status *statuses;
static int *indices, slots;

static void *resize(void *items, size_t bytes) {
    if (!(items = realloc(items, bytes))) layer_stop("no memory for %zu bytes", bytes);
    return items;
}

static MPI_Request *request_of(int slot) {
    if (slot >= slots) {
        requests = resize(requests, (size_t)(slot + 1) * sizeof *requests);
        statuses = resize(statuses, (size_t)(slot + 1) * sizeof *statuses);
        indices = resize(indices, (size_t)(slot + 1) * sizeof *indices);
        while (slots <= slot) requests[slots++] = MPI_REQUEST_NULL;
    }
    return &requests[slot];
}

/* On the engine's own thread too, the calls that the real MPI makes must pass through the layer. */
#define INSIDE(call) \
    ({ \
        bool was_inside = layer_inside; \
        layer_inside = true; \
        int inside_result = (call); \
        layer_inside = was_inside; \
        inside_result; \
    })

static int32_t start_send(int32_t slot, int32_t to, const void *data, int32_t bytes) {
    if (INSIDE(REAL(Isend)(data, bytes, MPI_BYTE, to, 0, world, request_of(slot))) == MPI_SUCCESS) return 0;
    requests[slot] = MPI_REQUEST_NULL;
    return -1;
}

static int32_t start_receive(int32_t slot, void *buffer, int32_t capacity) {
    return INSIDE(REAL(Irecv)(buffer, capacity, MPI_BYTE, MPI_ANY_SOURCE, 0, world, request_of(slot))) != MPI_SUCCESS;
}

static int32_t test(replay_ended *ended) {
    int count, result = INSIDE(REAL(Testsome)(slots, requests, &count, indices, statuses));
    if (result != MPI_SUCCESS && result != MPI_ERR_IN_STATUS) return -1;
    if (count == MPI_UNDEFINED) return 0;
    for (int i = 0; i < count; i++) {
        int bytes = -1;
        if (result == MPI_SUCCESS || statuses[i].MPI_ERROR == MPI_SUCCESS) {
            INSIDE(REAL(Get_count)(&statuses[i], MPI_BYTE, &bytes));
            /* A send's status has no count. */
            if (bytes < 0) bytes = 0;
        }
        ended[i] = (replay_ended){indices[i], bytes};
        requests[indices[i]] = MPI_REQUEST_NULL;
    }
    return count;
}

void transport_offer(void) {
    int rank, size;
    if (REAL(Comm_dup)(MPI_COMM_WORLD, &world) != MPI_SUCCESS) layer_stop("the MPI's transport did not start");
    PMPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    REAL(Comm_rank)(world, &rank);
    REAL(Comm_size)(world, &size);
    replay_offer_transport(&(replay_transport){start_send, start_receive, test}, rank, size);
}
