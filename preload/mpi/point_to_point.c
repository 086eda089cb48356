/* Sends and receives: blocking, non-blocking and persistent. */
#include "request.h"

FAST int send_now(enum mode mode, const void *buffer, MPI_Count count, MPI_Datatype type, int peer, int tag,
                  MPI_Comm comm) {
    struct transfer transfer;
    TRY(transfer_check(&transfer, mode, buffer, count, type, peer, tag, comm));
    replay_request sent = transfer_send(&transfer, mode);
    if (sent != REPLAY_DONE) replay_wait(sent, NULL);
    return MPI_SUCCESS;
}

FAST int receive_now(void *buffer, MPI_Count count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
                     MPI_Status *status) {
    struct transfer transfer;
    TRY(transfer_check(&transfer, RECEIVE, buffer, count, type, peer, tag, comm));
    return transfer_receive(&transfer, transfer_post(&transfer), status);
}

static int open_request(const struct transfer *transfer, enum mode mode, bool persistent, MPI_Request *handle) {
    if (UNLIKELY(!handle)) return layer_error(transfer->comm, MPI_ERR_ARG, "the request's address is null");
    struct request *request = request_new(transfer, mode, persistent);
    if (!persistent) request_start(request);
    *handle = request->handle;
    return MPI_SUCCESS;
}

static int begin(enum mode mode, bool persistent, const void *buffer, MPI_Count count, MPI_Datatype type, int peer,
                 int tag, MPI_Comm comm, MPI_Request *handle) {
    struct transfer transfer;
    TRY(transfer_check(&transfer, mode, buffer, count, type, peer, tag, comm));
    return open_request(&transfer, mode, persistent, handle);
}

/* A send never waits and has its own copy, so sending first is safe even if the receive replaces the buffer. Gives
 * the receive, not yet posted. */
static int exchange(struct transfer *in, const void *sent, MPI_Count sent_count, MPI_Datatype sent_type, int to,
                    int sent_tag, void *buffer, MPI_Count count, MPI_Datatype type, int from, int tag, MPI_Comm comm) {
    struct transfer out;
    TRY(transfer_check(&out, SEND, sent, sent_count, sent_type, to, sent_tag, comm));
    TRY(transfer_check(in, RECEIVE, buffer, count, type, from, tag, comm));
    transfer_send(&out, SEND);
    return MPI_SUCCESS;
}

#define TRANSFER(COUNT) COUNT count, MPI_Datatype type, int peer, int tag, MPI_Comm comm
#define TRANSFER_ARGUMENTS buffer, count, type, peer, tag, comm

#define BLOCKING_SEND(COUNT) (const void *buffer, TRANSFER(COUNT))
#define REQUESTED_SEND(COUNT) (const void *buffer, TRANSFER(COUNT), MPI_Request *handle)
#define SERVE_SENDS(blocking, immediate, mode) \
    SERVE_COUNTED(blocking, BLOCKING_SEND, (TRANSFER_ARGUMENTS), send_now(mode, TRANSFER_ARGUMENTS)); \
    SERVE_COUNTED(immediate, REQUESTED_SEND, (TRANSFER_ARGUMENTS, handle), \
                  begin(mode, false, TRANSFER_ARGUMENTS, handle)); \
    SERVE_COUNTED(blocking##_init, REQUESTED_SEND, (TRANSFER_ARGUMENTS, handle), \
                  begin(mode, true, TRANSFER_ARGUMENTS, handle))

SERVE_SENDS(Send, Isend, SEND);
SERVE_SENDS(Bsend, Ibsend, SEND);
SERVE_SENDS(Rsend, Irsend, SEND);
SERVE_SENDS(Ssend, Issend, SYNCHRONOUS_SEND);

#define BLOCKING_RECEIVE(COUNT) (void *buffer, TRANSFER(COUNT), MPI_Status *status)
#define REQUESTED_RECEIVE(COUNT) (void *buffer, TRANSFER(COUNT), MPI_Request *handle)

SERVE_COUNTED(Recv, BLOCKING_RECEIVE, (TRANSFER_ARGUMENTS, status), receive_now(TRANSFER_ARGUMENTS, status));
SERVE_COUNTED(Irecv, REQUESTED_RECEIVE, (TRANSFER_ARGUMENTS, handle),
              begin(RECEIVE, false, TRANSFER_ARGUMENTS, handle));
SERVE_COUNTED(Recv_init, REQUESTED_RECEIVE, (TRANSFER_ARGUMENTS, handle),
              begin(RECEIVE, true, TRANSFER_ARGUMENTS, handle));

#define EXCHANGE(COUNT) \
    const void *sent, COUNT sent_count, MPI_Datatype sent_type, int to, int sent_tag, void *buffer, TRANSFER(COUNT)
#define EXCHANGE_ARGUMENTS sent, sent_count, sent_type, to, sent_tag, TRANSFER_ARGUMENTS
#define REPLACE(COUNT) \
    void *buffer, COUNT count, MPI_Datatype type, int to, int sent_tag, int peer, int tag, MPI_Comm comm
#define REPLACE_ARGUMENTS buffer, count, type, to, sent_tag, peer, tag, comm
#define REPLACE_AS_EXCHANGE buffer, count, type, to, sent_tag, TRANSFER_ARGUMENTS

static int exchange_now(EXCHANGE(MPI_Count), MPI_Status *status) {
    struct transfer in;
    TRY(exchange(&in, EXCHANGE_ARGUMENTS));
    return transfer_receive(&in, transfer_post(&in), status);
}

#define BLOCKING_EXCHANGE(COUNT) (EXCHANGE(COUNT), MPI_Status *status)
#define BLOCKING_REPLACE(COUNT) (REPLACE(COUNT), MPI_Status *status)

SERVE_COUNTED(Sendrecv, BLOCKING_EXCHANGE, (EXCHANGE_ARGUMENTS, status), exchange_now(EXCHANGE_ARGUMENTS, status));
SERVE_COUNTED(Sendrecv_replace, BLOCKING_REPLACE, (REPLACE_ARGUMENTS, status),
              exchange_now(REPLACE_AS_EXCHANGE, status));

#if HAS_MPI_4_CALLS
static int begin_exchange(EXCHANGE(MPI_Count), MPI_Request *handle) {
    struct transfer in;
    TRY(exchange(&in, EXCHANGE_ARGUMENTS));
    return open_request(&in, RECEIVE, false, handle);
}

#define REQUESTED_EXCHANGE(COUNT) (EXCHANGE(COUNT), MPI_Request *handle)
#define REQUESTED_REPLACE(COUNT) (REPLACE(COUNT), MPI_Request *handle)

SERVE_COUNTED(Isendrecv, REQUESTED_EXCHANGE, (EXCHANGE_ARGUMENTS, handle), begin_exchange(EXCHANGE_ARGUMENTS, handle));
SERVE_COUNTED(Isendrecv_replace, REQUESTED_REPLACE, (REPLACE_ARGUMENTS, handle),
              begin_exchange(REPLACE_AS_EXCHANGE, handle));
#endif

#if HAS_MPI_4_1_CALLS
/* An attached buffer never holds a message. */
static int begin_flush(MPI_Comm comm, MPI_Request *handle) {
    struct comm *found;
    TRY(comm_find(comm, &found));
    *handle = request_make(found, NULL, 0, NULL, NULL);
    return MPI_SUCCESS;
}

SERVE_AS(Buffer_iflush, (MPI_Request *handle), (handle), begin_flush(MPI_COMM_WORLD, handle));
SERVE_AS(Comm_iflush_buffer, (MPI_Comm comm, MPI_Request *handle), (comm, handle), begin_flush(comm, handle));
#endif
