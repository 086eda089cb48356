/* Checks, divides, packs and sends the buffers of a collective. */
#include <stdlib.h>

#include "coll.h"

_Static_assert(sizeof(MPI_Aint) == sizeof(MPI_Count) || sizeof(MPI_Aint) == sizeof(int), "number_at reads either");

/* No handler could mend this: other ranks have gone on, or wait for what this one should pass on. */
static void check_fit(uint64_t bytes, uint64_t capacity) {
    if (UNLIKELY(bytes > capacity))
        layer_stop("%llu bytes came for a buffer of %llu, so the ranks' counts or datatypes differ",
                   (unsigned long long)bytes, (unsigned long long)capacity);
}

uint64_t coll_wait(replay_request request, uint64_t capacity) {
    replay_status status;
    replay_wait(request, &status);
    check_fit(status.bytes, capacity);
    return status.bytes;
}

void *piece_room(struct piece piece) {
    return piece.type->dense ? datatype_start(piece.type, piece.buffer) : layer_allocate(piece_bytes(piece));
}

void *piece_packed(struct piece piece) {
    void *packed = piece_room(piece);
    if (!piece.type->dense) datatype_pack(piece.type, piece.buffer, piece.count, packed);
    return packed;
}

void piece_close(struct piece piece, void *packed, uint64_t bytes) {
    if (piece.type->dense) return;
    datatype_unpack(piece.type, piece.buffer, packed, bytes);
    free(packed);
}

void piece_copy(struct piece to, struct piece from) {
    uint64_t bytes = piece_bytes(from);
    if (bytes == 0 || (to.buffer == from.buffer && to.type == from.type)) return;
    check_fit(bytes, piece_bytes(to));
    void *packed = piece_packed(from);
    datatype_unpack(to.type, to.buffer, packed, bytes);
    piece_close(from, packed, 0);
}

void piece_send(const struct comm *comm, int to, int tag, struct piece piece) {
    if (piece_bytes(piece) == 0) return;
    void *packed = piece_packed(piece);
    coll_send(comm, to, tag, packed, piece_bytes(piece));
    piece_close(piece, packed, 0);
}

void piece_receive(const struct comm *comm, int from, int tag, struct piece piece) {
    if (piece_bytes(piece) == 0) return;
    void *room = piece_room(piece);
    piece_close(piece, room, coll_receive(comm, from, tag, room, piece_bytes(piece)));
}

int layout_check(const struct comm *comm, struct layout *layout, int peers) {
    if (layout->buffer == MPI_IN_PLACE) return layer_error(comm, MPI_ERR_BUFFER, "MPI_IN_PLACE is not allowed here");
    if (layout->shape == LAYOUT_WHOLE || layout->shape == LAYOUT_EVEN)
        return datatype_check(comm, layout->buffer, peers ? layout->count : 0, layout->handle, &layout->type);
    bool typed = layout->shape == LAYOUT_TYPED;
    if (peers && (!layout->counts.array || !layout->places.array || (typed && !layout->handles)))
        return layer_error(comm, MPI_ERR_ARG, "an array of counts, displacements or datatypes is null");
    for (int peer = 0; peer < peers; peer++) {
        MPI_Count count = number_at(layout->counts, peer);
        if (typed && count == 0) continue;
        /* From MPI_BOTTOM, a displacement is an address. */
        uintptr_t start = (uintptr_t)layout->buffer + (typed ? number_at(layout->places, peer) : 0);
        TRY(datatype_check(comm, (void *)start, count, typed ? layout->handles[peer] : layout->handle, &layout->type));
    }
    return MPI_SUCCESS;
}

struct piece layout_piece(const struct layout *layout, int peer) {
    struct piece whole = {(void *)layout->buffer, layout->count, layout->type};
    if (layout->shape == LAYOUT_WHOLE) return whole;
    if (layout->shape == LAYOUT_EVEN) return piece_part(whole, peer * whole.count, whole.count);
    MPI_Count count = number_at(layout->counts, peer), place = number_at(layout->places, peer);
    if (layout->shape == LAYOUT_PLACED) return piece_part(whole, place, count);
    /* Programs leave the datatype of an empty piece null. */
    return (struct piece){(void *)((uintptr_t)whole.buffer + place), count,
                          datatype_find(count ? layout->handles[peer] : MPI_BYTE)};
}

int coll_check_root(const struct comm *comm, int root) {
    if (root >= 0 && root < comm->size) return MPI_SUCCESS;
    return layer_error(comm, MPI_ERR_ROOT, "the root is %d, in a communicator of %d", root, comm->size);
}
