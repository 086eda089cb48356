/* Communicators between two groups of one job. */
#include <stdlib.h>

#include "collective.h"
#include "comm.h"

/* What the leaders tell each other, and then their groups. It has no padding. */
struct introduction {
    struct contexts contexts;
    int64_t size;
};

static void swap(int leader, const void *mine, uint64_t my_bytes, void *theirs, uint64_t their_bytes) {
    replay_send(leader, CONTEXT_MEETING, TAG_RESERVED, mine, my_bytes);
    replay_wait(replay_receive(leader, CONTEXT_MEETING, TAG_RESERVED, theirs, their_bytes), NULL);
}

static int find_leader(const struct comm *comm, MPI_Comm bridge_handle, int rank, int *world_rank) {
    struct comm *bridge;
    TRY(comm_find(bridge_handle, &bridge));
    if (rank < 0 || rank >= bridge->peer_count)
        return layer_error(comm, MPI_ERR_RANK, "there is no remote leader %d among %d", rank, bridge->peer_count);
    *world_rank = bridge->peers[rank];
    if (ranks_place(comm->ranks, comm->size, *world_rank) != MPI_UNDEFINED)
        return layer_error(comm, MPI_ERR_RANK, "the remote leader %d is in the local group", rank);
    return MPI_SUCCESS;
}

SERVE(Intercomm_create, (MPI_Comm handle, int leader, MPI_Comm bridge, int remote_leader, int tag, MPI_Comm *made),
      (handle, leader, bridge, remote_leader, tag, made)) {
    struct comm *comm;
    *made = MPI_COMM_NULL;
    TRY(comm_find_intra(handle, &comm));
    if (leader < 0 || leader >= comm->size)
        return layer_error(comm, MPI_ERR_RANK, "there is no local leader %d among %d", leader, comm->size);
    bool leads = comm->rank == leader;
    int other = 0;
    struct introduction remote;
    if (leads) {
        if (tag < 0) return layer_error(comm, MPI_ERR_TAG, "the tag is %d", tag);
        TRY(find_leader(comm, bridge, remote_leader, &other));
        struct introduction local = {contexts_draw(), comm->size};
        swap(other, &local, sizeof local, &remote, sizeof remote);
        if (comm_world.rank < other) remote.contexts = local.contexts;
    }
    coll_bcast_bytes(comm, &remote, sizeof remote, leader);

    int *ranks = ranks_allocate((int)remote.size);
    uint64_t bytes = (uint64_t)remote.size * sizeof(int);
    if (leads) swap(other, comm->ranks, (uint64_t)comm->size * sizeof(int), ranks, bytes);
    coll_bcast_bytes(comm, ranks, bytes, leader);
    *made = comm_stand_in(comm);
    comm_set_remote(comm_new(*made, comm->ranks, comm->size, remote.contexts), ranks, (int)remote.size);
    free(ranks);
    return MPI_SUCCESS;
}

static int find_inter(MPI_Comm handle, struct comm **comm) {
    TRY(comm_find(handle, comm));
    return (*comm)->inter ? MPI_SUCCESS : layer_error(*comm, MPI_ERR_COMM, "it is not an intercommunicator");
}

SERVE(Intercomm_merge, (MPI_Comm handle, int high, MPI_Comm *made), (handle, high, made)) {
    struct comm *comm;
    *made = MPI_COMM_NULL;
    TRY(find_inter(handle, &comm));
    struct comm everyone = comm_everyone(comm);
    bool first_high = high, second_high = high;
    coll_bcast_bytes(&everyone, &first_high, sizeof first_high, 0);
    coll_bcast_bytes(&everyone, &second_high, sizeof second_high, everyone.size - 1);

    int first_size = everyone.rank == comm->rank ? comm->size : comm->peer_count;
    int shift = first_high && !second_high ? first_size : 0, *ranks = ranks_allocate(everyone.size);
    for (int i = 0; i < everyone.size; i++) ranks[i] = everyone.ranks[(i + shift) % everyone.size];
    *made = comm_new(comm_stand_in(comm), ranks, everyone.size, contexts_agree(comm))->handle;
    free(ranks);
    free(everyone.ranks);
    return MPI_SUCCESS;
}

SERVE(Comm_test_inter, (MPI_Comm handle, int *flag), (handle, flag)) {
    struct comm *comm;
    TRY(comm_find(handle, &comm));
    *flag = comm->inter;
    return MPI_SUCCESS;
}

SERVE(Comm_remote_size, (MPI_Comm handle, int *size), (handle, size)) {
    struct comm *comm;
    TRY(find_inter(handle, &comm));
    *size = comm->peer_count;
    return MPI_SUCCESS;
}

SERVE(Comm_remote_group, (MPI_Comm handle, MPI_Group *group), (handle, group)) {
    struct comm *comm;
    TRY(find_inter(handle, &comm));
    *group = group_new(comm->peers, comm->peer_count);
    return MPI_SUCCESS;
}
