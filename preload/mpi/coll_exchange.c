/* The receives of a direct collective. */
#include <stdlib.h>

#include "coll.h"

struct arrival {
    struct piece piece;
    void *room;
};

struct exchange {
    struct comm *comm;
    void (*then)(void *);
    void *state;
    int count;
    struct arrival *arrivals;
    replay_request parts[];
};

struct exchange *exchange_begin(struct comm *comm, int receives_max) {
    struct exchange *exchange =
        layer_allocate(sizeof *exchange + receives_max * (sizeof(replay_request) + sizeof(struct arrival)));
    *exchange = (struct exchange){.comm = comm, .arrivals = (struct arrival *)(exchange->parts + receives_max)};
    return exchange;
}

void exchange_receive(struct exchange *exchange, int from, int tag, struct piece piece) {
    if (piece_bytes(piece) == 0) return;
    void *room = piece_room(piece);
    datatype_hold(piece.type);
    exchange->arrivals[exchange->count] = (struct arrival){piece, room};
    exchange->parts[exchange->count++] = coll_post(exchange->comm, from, tag, room, piece_bytes(piece));
}

void exchange_then(struct exchange *exchange, void (*then)(void *), void *state) {
    exchange->then = then;
    exchange->state = state;
}

static int finish(struct exchange *exchange, bool wait) {
    for (int i = 0; i < exchange->count; i++) {
        struct arrival arrival = exchange->arrivals[i];
        uint64_t bytes = piece_bytes(arrival.piece);
        piece_close(arrival.piece, arrival.room, wait ? coll_wait(exchange->parts[i], bytes) : bytes);
        datatype_release(arrival.piece.type);
    }
    if (exchange->then) exchange->then(exchange->state);
    free(exchange);
    return MPI_SUCCESS;
}

static int finish_request(void *exchange, MPI_Status *status) {
    (void)status;
    return finish(exchange, false);
}

int exchange_end(struct exchange *exchange, MPI_Request *request) {
    if (!request) return finish(exchange, true);
    *request = request_make(exchange->comm, exchange->parts, exchange->count, finish_request, exchange);
    return MPI_SUCCESS;
}
