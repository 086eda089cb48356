/* One send or receive, from its arguments to the engine and back. Inline, since it is all of the fast path. */
#ifndef MILLPOND_TRANSFER_H
#define MILLPOND_TRANSFER_H

#include <stdlib.h>

#include "comm.h"

#pragma GCC visibility push(hidden)

#define FAST static inline __attribute__((always_inline))

/* A buffered or ready send is a standard one, because the engine's log takes every message at once. */
enum mode { SEND, SYNCHRONOUS_SEND, RECEIVE };

struct transfer {
    struct comm *comm;
    struct datatype *type;
    void *buffer;
    MPI_Count count;
    int peer, tag;
    /* Where a posted receive's bytes arrive, unless its datatype is dense. */
    void *packed;
    /* The length of the message that a receive matched. */
    uint64_t arrived_bytes;
};

extern int transfer_tag_max;
void transfer_start(void);
replay_request transfer_send_packed(const struct transfer *transfer, enum mode mode);
/* Raises `code`, with which the transfer ended, as `raised`. */
int transfer_fail(const struct transfer *transfer, int code, int raised);

FAST int envelope_check(const struct comm *comm, enum mode mode, int peer, int tag) {
    if (UNLIKELY((unsigned)peer >= (unsigned)comm->peer_count && peer != MPI_PROC_NULL &&
                 !(mode == RECEIVE && peer == MPI_ANY_SOURCE)))
        return layer_error(comm, MPI_ERR_RANK, "there is no rank %d among %d", peer, comm->peer_count);
    if (UNLIKELY((unsigned)tag > (unsigned)transfer_tag_max && !(mode == RECEIVE && tag == MPI_ANY_TAG)))
        return layer_error(comm, MPI_ERR_TAG, "tag %d is not between 0 and %d", tag, transfer_tag_max);
    return MPI_SUCCESS;
}

FAST int32_t engine_source(const struct comm *comm, int peer) {
    return peer == MPI_ANY_SOURCE ? REPLAY_ANY : comm->peers[peer];
}

FAST int32_t engine_tag(int tag) { return tag == MPI_ANY_TAG ? REPLAY_ANY : tag; }

/* The rank in `comm` that sent what a receive or probe from `peer` found. */
FAST int matched_source(struct comm *comm, int peer, const replay_status *found) {
    return peer == MPI_ANY_SOURCE ? comm_place(comm, found->source) : peer;
}

FAST uint64_t transfer_bytes(const struct transfer *transfer) {
    return (uint64_t)transfer->count * transfer->type->size;
}

FAST int transfer_check(struct transfer *transfer, enum mode mode, const void *buffer, MPI_Count count,
                        MPI_Datatype type, int peer, int tag, MPI_Comm comm) {
    TRY(comm_find(comm, &transfer->comm));
    TRY(datatype_check(transfer->comm, buffer, count, type, &transfer->type));
    transfer->buffer = (void *)buffer;
    transfer->count = count;
    transfer->peer = peer;
    transfer->tag = tag;
    transfer->packed = NULL;
    return envelope_check(transfer->comm, mode, peer, tag);
}

FAST replay_request transfer_send_bytes(const struct transfer *transfer, enum mode mode, const void *data) {
    const struct comm *comm = transfer->comm;
    int32_t to = comm->peers[transfer->peer];
    if (mode == SYNCHRONOUS_SEND)
        return replay_send_synchronous(to, comm->context, transfer->tag, data, transfer_bytes(transfer));
    replay_send(to, comm->context, transfer->tag, data, transfer_bytes(transfer));
    return REPLAY_DONE;
}

FAST replay_request transfer_send(const struct transfer *transfer, enum mode mode) {
    if (UNLIKELY(transfer->peer == MPI_PROC_NULL)) return REPLAY_DONE;
    if (UNLIKELY(!transfer->type->dense)) return transfer_send_packed(transfer, mode);
    return transfer_send_bytes(transfer, mode, datatype_start(transfer->type, transfer->buffer));
}

/* Where the engine is to put a receive's bytes. */
FAST void *transfer_target(struct transfer *transfer) {
    if (UNLIKELY(!transfer->type->dense)) return transfer->packed = layer_allocate(transfer_bytes(transfer));
    return datatype_start(transfer->type, transfer->buffer);
}

FAST replay_request transfer_post(struct transfer *transfer) {
    if (UNLIKELY(transfer->peer == MPI_PROC_NULL)) return REPLAY_DONE;
    return replay_receive(engine_source(transfer->comm, transfer->peer), transfer->comm->context,
                          engine_tag(transfer->tag), transfer_target(transfer), transfer_bytes(transfer));
}

/* Waits for a posted receive. Returns an error class, not yet raised. */
FAST int transfer_await(struct transfer *transfer, replay_request posted, MPI_Status *status) {
    if (UNLIKELY(transfer->peer == MPI_PROC_NULL)) {
        status_set(status, MPI_PROC_NULL, MPI_ANY_TAG, 0, false);
        return MPI_SUCCESS;
    }
    replay_status found;
    replay_wait(posted, &found);
    uint64_t capacity = transfer_bytes(transfer);
    transfer->arrived_bytes = found.cancelled ? 0 : found.bytes;
    uint64_t bytes = transfer->arrived_bytes < capacity ? transfer->arrived_bytes : capacity;
    if (UNLIKELY(transfer->packed)) {
        datatype_unpack(transfer->type, transfer->buffer, transfer->packed, bytes);
        free(transfer->packed);
        transfer->packed = NULL;
    }
    if (UNLIKELY(found.cancelled)) status_set(status, MPI_ANY_SOURCE, MPI_ANY_TAG, 0, true);
    else status_set(status, matched_source(transfer->comm, transfer->peer, &found), found.tag, bytes, false);
    return transfer->arrived_bytes > capacity ? MPI_ERR_TRUNCATE : MPI_SUCCESS;
}

/* The same for a blocking call, which raises the error. */
FAST int transfer_receive(struct transfer *transfer, replay_request posted, MPI_Status *status) {
    int code = transfer_await(transfer, posted, status);
    return UNLIKELY(code != MPI_SUCCESS) ? transfer_fail(transfer, code, code) : MPI_SUCCESS;
}

#pragma GCC visibility pop

#endif
