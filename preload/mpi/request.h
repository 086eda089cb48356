/* Requests, for the files that start and complete them. */
#ifndef MILLPOND_REQUEST_H
#define MILLPOND_REQUEST_H

#include "transfer.h"

#pragma GCC visibility push(hidden)

/* A request is SETTLED once the engine is done with it, and until the program has been told. */
enum stage { POOLED, INACTIVE, PENDING, SETTLED };

struct request {
    /* A real persistent receive that is never started. It stays with this struct from use to use. */
    MPI_Request handle;
    enum stage stage;
    enum mode mode;
    bool persistent;
    replay_request engine;
    /* Holds its communicator and datatype. One from request_make has only the communicator. */
    struct transfer transfer;
    struct compound *compound;
    /* The outcome, once settled. */
    int error;
    MPI_Status status;
    /* In the pool, or among the orphans. */
    struct request *next;
};

extern struct table request_table;
extern struct request *request_pool;
extern uint64_t request_active_count;

void request_fill_pool(void);
void request_settle_compound(struct request *request);
/* Give the stand-ins back, which an MPI would otherwise report as leaks. */
void request_finish_all(void);
void probe_finish(void);

/* Gives NULL for MPI_REQUEST_NULL, and raises MPI_ERR_REQUEST for a handle that is no request. */
FAST int request_find(MPI_Request handle, struct request **request) {
    *request = NULL;
    if (handle == MPI_REQUEST_NULL) return MPI_SUCCESS;
    *request = table_find(&request_table, (uintptr_t)handle);
    if (UNLIKELY(!*request || (*request)->stage == POOLED))
        return layer_error(NULL, MPI_ERR_REQUEST, "the request is completed, freed or invalid");
    return MPI_SUCCESS;
}

FAST bool request_is_active(const struct request *request) { return request && request->stage >= PENDING; }

/* An inactive request. */
FAST struct request *request_new(const struct transfer *transfer, enum mode mode, bool persistent) {
    if (UNLIKELY(!request_pool)) request_fill_pool();
    struct request *request = request_pool;
    request_pool = request->next;
    request->stage = INACTIVE;
    request->mode = mode;
    request->persistent = persistent;
    request->transfer = *transfer;
    comm_hold(transfer->comm);
    if (transfer->type) datatype_hold(transfer->type);
    return request;
}

FAST void request_activate(struct request *request, replay_request engine) {
    request->engine = engine;
    request->stage = PENDING;
    request_active_count++;
}

FAST void request_start(struct request *request) {
    struct transfer *transfer = &request->transfer;
    request_activate(request, request->mode == RECEIVE ? transfer_post(transfer)
                                                       : transfer_send(transfer, request->mode));
}

FAST void request_recycle(struct request *request) {
    comm_release(request->transfer.comm);
    if (request->transfer.type) datatype_release(request->transfer.type);
    request->stage = POOLED;
    request->next = request_pool;
    request_pool = request;
}

FAST void status_empty(MPI_Status *status) {
    status_set(status, MPI_ANY_SOURCE, MPI_ANY_TAG, 0, false);
    if (status != MPI_STATUS_IGNORE) status->MPI_ERROR = MPI_SUCCESS;
}

/* Waits for an active request, and leaves it active. */
FAST void request_settle(struct request *request) {
    if (request->stage == SETTLED) return;
    request->error = MPI_SUCCESS;
    if (request->mode == RECEIVE) {
        request->error = transfer_await(&request->transfer, request->engine, &request->status);
    } else {
        status_empty(&request->status);
        if (request->engine != REPLAY_DONE) replay_wait(request->engine, NULL);
        if (request->compound) request_settle_compound(request);
    }
    request->engine = REPLAY_DONE;
    request->stage = SETTLED;
}

#pragma GCC visibility pop

#endif
