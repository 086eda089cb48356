/* Probes, and the messages that matched probes claim. */
#include "request.h"

struct message {
    /* A real empty message from this process to itself. It stays with this struct from use to use. */
    MPI_Message handle;
    MPI_Request handle_send;
    /* Held, and NULL while in the pool. */
    struct comm *comm;
    replay_request claim;
    int source;
    struct message *next;
};

/* Apart from the tag of the requests' stand-ins. */
enum { STAND_IN_TAG = 1 };

static struct table messages = TABLE_EMPTY;
static struct message *pool;

static MPI_Message message_new(struct comm *comm, replay_request claim, int source) {
    struct message *message = pool;
    if (message) {
        pool = message->next;
    } else {
        message = layer_allocate(sizeof *message);
        if (REAL(Isend)(NULL, 0, MPI_BYTE, 0, STAND_IN_TAG, comm_private, &message->handle_send) != MPI_SUCCESS ||
            REAL(Mprobe)(0, STAND_IN_TAG, comm_private, &message->handle, MPI_STATUS_IGNORE) != MPI_SUCCESS)
            layer_stop("the MPI has no room for more than %u matched messages", messages.count);
        table_put(&messages, (uintptr_t)message->handle, message);
    }
    message->comm = comm_hold(comm);
    message->claim = claim;
    message->source = source;
    request_active_count++;
    return message->handle;
}

void probe_finish(void) {
    for (size_t at = 0; at <= messages.mask; at++) {
        struct message *message = messages.slots[at].value;
        if (!message) continue;
        REAL(Mrecv)(NULL, 0, MPI_BYTE, &message->handle, MPI_STATUS_IGNORE);
        REAL(Wait)(&message->handle_send, MPI_STATUS_IGNORE);
    }
}

/* Claims the message unless `message` is NULL. */
static int probe(bool block, int peer, int tag, MPI_Comm handle, int *flag, MPI_Message *message, MPI_Status *status) {
    struct comm *comm;
    TRY(comm_find(handle, &comm));
    TRY(envelope_check(comm, RECEIVE, peer, tag));
    if (peer == MPI_PROC_NULL) {
        *flag = true;
        if (message) *message = MPI_MESSAGE_NO_PROC;
        status_set(status, MPI_PROC_NULL, MPI_ANY_TAG, 0, false);
        return MPI_SUCCESS;
    }
    replay_status found;
    replay_request claim;
    *flag = replay_probe(engine_source(comm, peer), comm->context, engine_tag(tag), block, &found,
                         message ? &claim : NULL) != 0;
    if (!*flag) {
        /* Open MPI's Fortran binding converts it either way. */
        if (message) *message = MPI_MESSAGE_NULL;
        return MPI_SUCCESS;
    }
    int source = matched_source(comm, peer, &found);
    if (message) *message = message_new(comm, claim, source);
    status_set(status, source, found.tag, found.bytes, false);
    return MPI_SUCCESS;
}

SERVE_AS(Probe, (int peer, int tag, MPI_Comm comm, MPI_Status *status), (peer, tag, comm, status),
         probe(true, peer, tag, comm, &(int){0}, NULL, status));
SERVE_AS(Iprobe, (int peer, int tag, MPI_Comm comm, int *flag, MPI_Status *status), (peer, tag, comm, flag, status),
         probe(false, peer, tag, comm, flag, NULL, status));
SERVE_AS(Mprobe, (int peer, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status),
         (peer, tag, comm, message, status), probe(true, peer, tag, comm, &(int){0}, message, status));
SERVE_AS(Improbe, (int peer, int tag, MPI_Comm comm, int *flag, MPI_Message *message, MPI_Status *status),
         (peer, tag, comm, flag, message, status), probe(false, peer, tag, comm, flag, message, status));

/* Turns a claimed message into a posted receive. The caller releases its communicator. */
static int accept(struct transfer *transfer, replay_request *posted, void *buffer, MPI_Count count, MPI_Datatype type,
                  MPI_Message *handle) {
    *transfer = (struct transfer){.comm = &comm_world, .buffer = buffer, .count = count, .peer = MPI_PROC_NULL};
    *posted = REPLAY_DONE;
    if (handle && *handle == MPI_MESSAGE_NO_PROC) {
        comm_hold(transfer->comm);
    } else {
        struct message *message = handle ? table_find(&messages, (uintptr_t)*handle) : NULL;
        if (!message || !message->comm)
            return layer_error(NULL, MPI_ERR_REQUEST, "the message is null, received or invalid");
        TRY(datatype_check(message->comm, buffer, count, type, &transfer->type));
        transfer->comm = message->comm;
        transfer->peer = message->source;
        *posted = message->claim;
        replay_receive_claimed(*posted, transfer_target(transfer), transfer_bytes(transfer));
        request_active_count--;
        message->comm = NULL;
        message->next = pool;
        pool = message;
    }
    *handle = MPI_MESSAGE_NULL;
    return MPI_SUCCESS;
}

static int receive_now(void *buffer, MPI_Count count, MPI_Datatype type, MPI_Message *message, MPI_Status *status) {
    struct transfer transfer;
    replay_request posted;
    TRY(accept(&transfer, &posted, buffer, count, type, message));
    int result = transfer_receive(&transfer, posted, status);
    comm_release(transfer.comm);
    return result;
}

static int begin_receive(void *buffer, MPI_Count count, MPI_Datatype type, MPI_Message *message, MPI_Request *handle) {
    struct transfer transfer;
    replay_request posted;
    TRY(accept(&transfer, &posted, buffer, count, type, message));
    struct request *request = request_new(&transfer, RECEIVE, false);
    request_activate(request, posted);
    comm_release(transfer.comm);
    *handle = request->handle;
    return MPI_SUCCESS;
}

#define BLOCKING(COUNT) (void *buffer, COUNT count, MPI_Datatype type, MPI_Message *message, MPI_Status *status)
#define REQUESTED(COUNT) (void *buffer, COUNT count, MPI_Datatype type, MPI_Message *message, MPI_Request *handle)

SERVE_COUNTED(Mrecv, BLOCKING, (buffer, count, type, message, status),
              receive_now(buffer, count, type, message, status));
SERVE_COUNTED(Imrecv, REQUESTED, (buffer, count, type, message, handle),
              begin_receive(buffer, count, type, message, handle));
