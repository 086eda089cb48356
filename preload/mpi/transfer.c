/* The parts of a transfer that are off the fast path. */
#include "transfer.h"

int transfer_tag_max;

void transfer_start(void) {
    /* The engine takes any tag, but the program sees the real MPI's bound. */
    int *bound, found;
    REAL(Comm_get_attr)(MPI_COMM_WORLD, MPI_TAG_UB, &bound, &found);
    transfer_tag_max = found ? *bound : INT32_MAX;
}

replay_request transfer_send_packed(const struct transfer *transfer, enum mode mode) {
    void *packed = layer_allocate(transfer_bytes(transfer));
    datatype_pack(transfer->type, transfer->buffer, transfer->count, packed);
    replay_request sent = transfer_send_bytes(transfer, mode, packed);
    free(packed);
    return sent;
}

int transfer_fail(const struct transfer *transfer, int code, int raised) {
    if (code != MPI_ERR_TRUNCATE || !transfer->type)
        return layer_error(transfer->comm, raised, "a request failed with error %d", code);
    return layer_error(transfer->comm, raised, "a message of %llu bytes does not fit the receive's %llu",
                       (unsigned long long)transfer->arrived_bytes, (unsigned long long)transfer_bytes(transfer));
}
