/* The life of a request, apart from waiting for it. */
#include "request.h"

#include <string.h>

/* What request_make adds to a request. */
struct compound {
    request_finish *finish;
    void *state;
    /* None if the request's own engine request is the only part. */
    int count;
    replay_request parts[];
};

struct table request_table = TABLE_EMPTY;
struct request *request_pool, *request_orphans;
uint64_t request_active_count;

uint64_t millpond_mpi_active_requests(void) { return request_active_count; }

void request_fill_pool(void) {
    struct request *request = layer_allocate(sizeof *request);
    *request = (struct request){.stage = POOLED};
    if (REAL(Recv_init)(NULL, 0, MPI_BYTE, 0, 0, comm_private, &request->handle) != MPI_SUCCESS)
        layer_stop("the MPI has no room for more than %u requests", request_table.count);
    table_put(&request_table, (uintptr_t)request->handle, request);
    request_pool = request;
}

void request_finish_all(void) {
    for (size_t at = 0; at <= request_table.mask; at++) {
        struct request *request = request_table.slots[at].value;
        if (request) REAL(Request_free)(&request->handle);
    }
}

MPI_Request request_make(struct comm *comm, const replay_request *parts, int count, request_finish *finish,
                         void *state) {
    struct request *request = request_new(&(struct transfer){.comm = comm}, SEND, false);
    int joined = count > 1 ? count : 0;
    if (joined || finish) {
        request->compound = layer_allocate(sizeof(struct compound) + (size_t)joined * sizeof *parts);
        *request->compound = (struct compound){finish, state, joined};
        if (joined) memcpy(request->compound->parts, parts, (size_t)joined * sizeof *parts);
    }
    request_activate(request, joined ? replay_join(parts, count) : count ? parts[0] : REPLAY_DONE);
    return request->handle;
}

void request_settle_compound(struct request *request) {
    struct compound *compound = request->compound;
    request->compound = NULL;
    for (int i = 0; i < compound->count; i++) replay_wait(compound->parts[i], NULL);
    if (compound->finish) request->error = compound->finish(compound->state, &request->status);
    free(compound);
}

/* A program learns from some later message that a freed receive is complete, so look before every call returns. */
void request_tend_orphans(void) {
    /* Settling may run the program's callbacks, whose calls come here again. */
    struct request *rest = request_orphans;
    request_orphans = NULL;
    while (rest) {
        struct request *orphan = rest;
        rest = orphan->next;
        int32_t chosen;
        if (replay_choose(REPLAY_ONE, false, &orphan->engine, 1, &chosen)) {
            request_settle(orphan);
            request_recycle(orphan);
            request_active_count--;
        } else {
            orphan->next = request_orphans;
            request_orphans = orphan;
        }
    }
}

static int find_not_null(const MPI_Request *handle, struct request **request) {
    TRY(request_find(handle ? *handle : MPI_REQUEST_NULL, request));
    return *request ? MPI_SUCCESS : layer_error(NULL, MPI_ERR_REQUEST, "the request is null");
}

SERVE(Request_free, (MPI_Request *handle), (handle)) {
    struct request *request;
    TRY(find_not_null(handle, &request));
    *handle = MPI_REQUEST_NULL;
    if (request->stage == PENDING && (request->transfer.packed || request->compound)) {
        request->next = request_orphans;
        request_orphans = request;
        return MPI_SUCCESS;
    }
    if (request_is_active(request)) {
        if (request->engine != REPLAY_DONE) replay_forget(request->engine);
        request_active_count--;
    }
    request_recycle(request);
    return MPI_SUCCESS;
}

SERVE(Cancel, (MPI_Request *handle), (handle)) {
    struct request *request;
    TRY(find_not_null(handle, &request));
    if (request->stage == PENDING && request->mode == RECEIVE && request->engine != REPLAY_DONE)
        replay_cancel(request->engine);
    return MPI_SUCCESS;
}

static int start_all(int count, MPI_Request *handles) {
    if (count < 0) return layer_error(NULL, MPI_ERR_COUNT, "the count is %d", count);
    for (int i = 0; i < count; i++) {
        struct request *request;
        TRY(find_not_null(handles ? &handles[i] : NULL, &request));
        if (!request->persistent || request->stage != INACTIVE)
            return layer_error(request->transfer.comm, MPI_ERR_REQUEST, "the request is active or not persistent");
        request_start(request);
    }
    return MPI_SUCCESS;
}

SERVE_AS(Start, (MPI_Request *handle), (handle), start_all(1, handle));
SERVE_AS(Startall, (int count, MPI_Request handles[]), (count, handles), start_all(count, handles));
