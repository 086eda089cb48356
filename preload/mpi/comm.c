/* What a communicator is, and what a program may ask of it. */
#include "comm.h"

#include <stdlib.h>
#include <string.h>

#include "collective.h"

struct comm comm_world;
struct table comm_table = TABLE_EMPTY;
MPI_Comm comm_private;

static struct comm describe(MPI_Comm handle, int *ranks, int size, int world_rank, struct contexts contexts) {
    return (struct comm){.handle = handle, .rank = ranks_place(ranks, size, world_rank), .size = size, .ranks = ranks,
                         .context = contexts.point_to_point, .collective_context = contexts.collective,
                         .peer_count = size, .peers = ranks, .holders = 1};
}

struct comm *comm_new(MPI_Comm stand_in, const int *ranks, int size, struct contexts contexts) {
    struct comm *comm = layer_allocate(sizeof *comm);
    *comm = describe(stand_in, ranks_copy(ranks, size), size, comm_world.rank, contexts);
    table_put(&comm_table, (uintptr_t)stand_in, comm);
    return comm;
}

void comm_set_remote(struct comm *comm, const int *ranks, int size) {
    comm->inter = true;
    comm->peers = ranks_copy(ranks, size);
    comm->peer_count = size;
}

void comm_start(int rank, int size) {
    int *ranks = ranks_allocate(size);
    for (int i = 0; i < size; i++) ranks[i] = i;
    struct contexts contexts = {CONTEXT_WORLD, CONTEXT_WORLD_COLLECTIVE};
    comm_world = describe(MPI_COMM_WORLD, ranks, size, rank, contexts);
    comm_new(MPI_COMM_SELF, &rank, 1, (struct contexts){CONTEXT_SELF, CONTEXT_SELF_COLLECTIVE});
    REAL(Comm_dup)(MPI_COMM_SELF, &comm_private);
    PMPI_Comm_set_errhandler(comm_private, MPI_ERRORS_RETURN);
}

MPI_Comm comm_stand_in(const struct comm *parent) {
    MPI_Comm handle;
    if (REAL(Comm_split)(comm_private, 0, 0, &handle) != MPI_SUCCESS)
        layer_stop("the MPI has no room for more than %u communicators: free some", comm_table.count);
    MPI_Errhandler handler;
    PMPI_Comm_get_errhandler(parent->handle, &handler);
    PMPI_Comm_set_errhandler(handle, handler);
    PMPI_Errhandler_free(&handler);
    return handle;
}

struct comm comm_everyone(const struct comm *comm) {
    int remote = comm->inter ? comm->peer_count : 0, size = comm->size + remote;
    bool remote_first = comm->inter && comm->peers[0] < comm->ranks[0];
    int *ranks = ranks_allocate(size);
    memcpy(ranks + (remote_first ? remote : 0), comm->ranks, (size_t)comm->size * sizeof(int));
    memcpy(ranks + (remote_first ? 0 : comm->size), comm->peers, (size_t)remote * sizeof(int));
    struct contexts contexts = {comm->context, comm->collective_context};
    return describe(comm->handle, ranks, size, comm_world.rank, contexts);
}

struct contexts contexts_draw(void) {
    uint64_t first = replay_unique();
    return (struct contexts){first, replay_unique()};
}

struct contexts contexts_agree(const struct comm *comm) {
    struct comm everyone = comm_everyone(comm);
    struct contexts contexts = everyone.rank ? (struct contexts){0, 0} : contexts_draw();
    coll_bcast_bytes(&everyone, &contexts, sizeof contexts, 0);
    free(everyone.ranks);
    return contexts;
}

void comm_destroy(struct comm *comm) {
    if (comm->handle != MPI_COMM_NULL) {
        table_remove(&comm_table, (uintptr_t)comm->handle);
        REAL(Comm_free)(&comm->handle);
    }
    if (comm->inter) free(comm->peers);
    free(comm->ranks);
    free(comm->places);
    free(comm->topology);
    free(comm);
}

static int comm_free(MPI_Comm *handle) {
    struct comm *comm;
    TRY(comm_find(*handle, &comm));
    if (*handle == MPI_COMM_WORLD || *handle == MPI_COMM_SELF)
        return layer_error(comm, MPI_ERR_COMM, "a predefined communicator cannot be freed");
    /* Attributes go now, but a request that is still pending needs the error handler later. */
    MPI_Comm freed = *handle, successor = comm->holders > 1 ? comm_stand_in(comm) : MPI_COMM_NULL;
    const char *call = layer_step_out();
    int result = REAL(Comm_free)(&freed);
    layer_step_in(call);
    if (result != MPI_SUCCESS) {
        if (successor != MPI_COMM_NULL) REAL(Comm_free)(&successor);
        return result;
    }
    table_remove(&comm_table, (uintptr_t)comm->handle);
    comm->handle = successor;
    comm_release(comm);
    *handle = MPI_COMM_NULL;
    return MPI_SUCCESS;
}

SERVE_AS(Comm_free, (MPI_Comm *handle), (handle), comm_free(handle));
/* All processes are of one job, and stay connected. */
SERVE_AS(Comm_disconnect, (MPI_Comm *handle), (handle), comm_free(handle));

/* Threaded programs ask these two of the world from any thread, whatever their level, and it does no harm. */
#define SERVE_CONSTANT(name, field) \
    EXPORT int MPI_##name(MPI_Comm handle, int *field) { \
        if (handle == MPI_COMM_WORLD && layer_running && !layer_inside) { \
            *field = comm_world.field; \
            return MPI_SUCCESS; \
        } \
        if (!layer_enter("MPI_" #name)) return REAL(name)(handle, field); \
        struct comm *comm; \
        int result = comm_find(handle, &comm); \
        if (result == MPI_SUCCESS) *field = comm->field; \
        return layer_leave(result); \
    } \
    EXPORT_PROFILED(name)

SERVE_CONSTANT(Comm_rank, rank);
SERVE_CONSTANT(Comm_size, size);

MPI_Group comm_group(const struct comm *comm) { return group_new(comm->ranks, comm->size); }

SERVE(Comm_group, (MPI_Comm handle, MPI_Group *group), (handle, group)) {
    struct comm *comm;
    TRY(comm_find(handle, &comm));
    *group = comm_group(comm);
    return MPI_SUCCESS;
}

SERVE(Comm_compare, (MPI_Comm first, MPI_Comm second, int *result), (first, second, result)) {
    struct comm *a, *b;
    TRY(comm_find(first, &a));
    TRY(comm_find(second, &b));
    int local = ranks_compare(a->ranks, a->size, b->ranks, b->size);
    int remote = ranks_compare(a->peers, a->peer_count, b->peers, b->peer_count);
    if (a == b) *result = MPI_IDENT;
    else if (local == MPI_UNEQUAL || remote == MPI_UNEQUAL) *result = MPI_UNEQUAL;
    else *result = local == MPI_IDENT && remote == MPI_IDENT ? MPI_CONGRUENT : MPI_SIMILAR;
    return MPI_SUCCESS;
}
