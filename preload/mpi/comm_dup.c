/* Duplicates of communicators. */
#include <stdlib.h>

#include "comm.h"

static struct comm *alike(const struct comm *comm, MPI_Comm stand_in, struct contexts contexts) {
    struct comm *copy = comm_new(stand_in, comm->ranks, comm->size, contexts);
    if (comm->inter) comm_set_remote(copy, comm->peers, comm->peer_count);
    return copy;
}

struct comm *comm_duplicate(struct comm *comm) { return alike(comm, comm_stand_in(comm), contexts_agree(comm)); }

/* Duplicating the stand-in runs the attributes' copy callbacks, with the handle that the program knows. */
static int copy_with_attributes(const struct comm *comm, const MPI_Info *info, struct contexts contexts,
                                struct comm **copy) {
    MPI_Comm stand_in;
    const char *call = layer_step_out();
    int result = info ? REAL(Comm_dup_with_info)(comm->handle, *info, &stand_in)
                      : REAL(Comm_dup)(comm->handle, &stand_in);
    layer_step_in(call);
    if (result != MPI_SUCCESS) return result;
    *copy = alike(comm, stand_in, contexts);
    (*copy)->topology = topology_copy(comm->topology);
    return MPI_SUCCESS;
}

static int duplicate(MPI_Comm handle, const MPI_Info *info, MPI_Comm *made) {
    struct comm *comm, *copy;
    *made = MPI_COMM_NULL;
    TRY(comm_find(handle, &comm));
    TRY(copy_with_attributes(comm, info, contexts_agree(comm), &copy));
    *made = copy->handle;
    return MPI_SUCCESS;
}

SERVE_AS(Comm_dup, (MPI_Comm handle, MPI_Comm *made), (handle, made), duplicate(handle, NULL, made));
SERVE_AS(Comm_dup_with_info, (MPI_Comm handle, MPI_Info info, MPI_Comm *made), (handle, info, made),
         duplicate(handle, &info, made));

/* A duplicate that waits for its contexts. */
struct pending {
    struct comm *copy;
    struct contexts contexts;
};

static int finish_duplicate(void *state, MPI_Status *status) {
    (void)status;
    struct pending *pending = state;
    pending->copy->context = pending->contexts.point_to_point;
    pending->copy->collective_context = pending->contexts.collective;
    comm_release(pending->copy);
    free(pending);
    return MPI_SUCCESS;
}

static int begin_duplicate(MPI_Comm handle, const MPI_Info *info, MPI_Comm *made, MPI_Request *request) {
    struct comm *comm, *copy;
    *made = MPI_COMM_NULL;
    TRY(comm_find(handle, &comm));
    TRY(copy_with_attributes(comm, info, (struct contexts){0, 0}, &copy));
    struct pending *pending = layer_allocate(sizeof *pending);
    pending->copy = comm_hold(copy);

    /* No tree, since a member may not pass on what it has not waited for. */
    struct comm everyone = comm_everyone(comm);
    struct contexts *contexts = &pending->contexts;
    replay_request told = REPLAY_DONE;
    if (everyone.rank) {
        told = replay_receive(everyone.ranks[0], comm->collective_context, TAG_RESERVED, contexts, sizeof *contexts);
    } else {
        *contexts = contexts_draw();
        for (int i = 1; i < everyone.size; i++)
            replay_send(everyone.ranks[i], comm->collective_context, TAG_RESERVED, contexts, sizeof *contexts);
    }
    free(everyone.ranks);
    *request = request_make(comm, &told, 1, finish_duplicate, pending);
    *made = copy->handle;
    return MPI_SUCCESS;
}

SERVE_AS(Comm_idup, (MPI_Comm handle, MPI_Comm *made, MPI_Request *request), (handle, made, request),
         begin_duplicate(handle, NULL, made, request));
#if HAS_MPI_4_CALLS
SERVE_AS(Comm_idup_with_info, (MPI_Comm handle, MPI_Info info, MPI_Comm *made, MPI_Request *request),
         (handle, info, made, request), begin_duplicate(handle, &info, made, request));
#endif
