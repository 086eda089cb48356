/* Communicators of some of another's members. */
#include <stdlib.h>
#include <string.h>

#include "collective.h"
#include "comm.h"

/* Beyond every int, so that any node's number is a colour. */
#define NO_COLOUR INT64_MAX

/* What each member tells all others. It has no padding, since a replay must send the same bytes. */
struct wish {
    int64_t colour;
    int32_t key, place;
    /* The first member's serve every colour. */
    struct contexts contexts;
};

static int by_key(const void *first, const void *second) {
    const struct wish *a = first, *b = second;
    if (a->key != b->key) return a->key < b->key ? -1 : 1;
    return a->place < b->place ? -1 : a->place > b->place;
}

/* Writes the world ranks of those who chose `colour`, among the `count` from place `first` on. Returns how many. */
static int pick(const struct comm *everyone, const struct wish *wishes, int64_t colour, int first, int count,
                int *ranks) {
    int size = 0;
    for (int i = 0; i < everyone->size; i++)
        if (wishes[i].colour == colour && wishes[i].place >= first && wishes[i].place < first + count)
            ranks[size++] = everyone->ranks[wishes[i].place];
    return size;
}

static MPI_Comm split(const struct comm *comm, int64_t colour, int key) {
    struct comm everyone = comm_everyone(comm);
    struct wish mine = {colour, key, everyone.rank, {0, 0}};
    struct wish *wishes = layer_allocate((size_t)everyone.size * sizeof mine);
    if (!everyone.rank) mine.contexts = contexts_draw();
    coll_allgather_bytes(&everyone, &mine, wishes, sizeof mine);
    struct contexts contexts = wishes[0].contexts;
    qsort(wishes, (size_t)everyone.size, sizeof mine, by_key);

    int *ranks = ranks_allocate(everyone.size), first = everyone.rank - comm->rank;
    int size = pick(&everyone, wishes, colour, first, comm->size, ranks);
    int remote = pick(&everyone, wishes, colour, first ? 0 : comm->size, everyone.size - comm->size, ranks + size);
    MPI_Comm made = MPI_COMM_NULL;
    if (colour != NO_COLOUR && (remote || !comm->inter)) {
        made = comm_stand_in(comm);
        struct comm *part = comm_new(made, ranks, size, contexts);
        if (remote) comm_set_remote(part, ranks + size, remote);
    }
    free(ranks);
    free(wishes);
    free(everyone.ranks);
    return made;
}

SERVE(Comm_split, (MPI_Comm handle, int colour, int key, MPI_Comm *made), (handle, colour, key, made)) {
    struct comm *comm;
    *made = MPI_COMM_NULL;
    TRY(comm_find(handle, &comm));
    if (colour < 0 && colour != MPI_UNDEFINED) return layer_error(comm, MPI_ERR_ARG, "the colour is %d", colour);
    *made = split(comm, colour == MPI_UNDEFINED ? NO_COLOUR : colour, key);
    return MPI_SUCCESS;
}

static bool means_node(int kind, MPI_Info info) {
#if HAS_MPI_4_CALLS
    char resource[32];
    int length = sizeof resource, found = false;
    if (kind == MPI_COMM_TYPE_HW_GUIDED && info != MPI_INFO_NULL)
        PMPI_Info_get_string(info, "mpi_hw_resource_type", &length, resource, &found);
    if (found && !strcmp(resource, "mpi_shared_memory")) return true;
#endif
    (void)info;
    return kind == MPI_COMM_TYPE_SHARED;
}

SERVE(Comm_split_type, (MPI_Comm handle, int kind, int key, MPI_Info info, MPI_Comm *made),
      (handle, kind, key, info, made)) {
    struct comm *comm;
    *made = MPI_COMM_NULL;
    TRY(comm_find(handle, &comm));
    if (kind != MPI_UNDEFINED && !means_node(kind, info)) layer_refuse(NULL, "a split by anything but the node");
    *made = split(comm, kind == MPI_UNDEFINED ? NO_COLOUR : replay_node(comm_world.rank), key);
    return MPI_SUCCESS;
}

static int find_subgroup(const struct comm *comm, MPI_Group handle, const struct group **group) {
    TRY(group_find(comm, handle, group));
    int *places = ranks_places(comm->ranks, comm->size), strangers = 0;
    for (int i = 0; i < (*group)->size; i++) strangers += places[(*group)->ranks[i]] == MPI_UNDEFINED;
    free(places);
    if (strangers) return layer_error(comm, MPI_ERR_GROUP, "%d of the group are not in the communicator", strangers);
    return MPI_SUCCESS;
}

SERVE(Comm_create, (MPI_Comm handle, MPI_Group members, MPI_Comm *made), (handle, members, made)) {
    struct comm *comm;
    const struct group *group;
    *made = MPI_COMM_NULL;
    TRY(comm_find(handle, &comm));
    TRY(find_subgroup(comm, members, &group));
    if (comm->inter) {
        *made = split(comm, group->rank == MPI_UNDEFINED ? NO_COLOUR : 0, group->rank);
        return MPI_SUCCESS;
    }
    struct contexts contexts = contexts_agree(comm);
    if (group->rank != MPI_UNDEFINED)
        *made = comm_new(comm_stand_in(comm), group->ranks, group->size, contexts)->handle;
    return MPI_SUCCESS;
}

SERVE(Comm_create_group, (MPI_Comm handle, MPI_Group members, int tag, MPI_Comm *made), (handle, members, tag, made)) {
    struct comm *comm;
    const struct group *group;
    *made = MPI_COMM_NULL;
    TRY(comm_find_intra(handle, &comm));
    TRY(find_subgroup(comm, members, &group));
    if (tag < 0) return layer_error(comm, MPI_ERR_TAG, "the tag is %d", tag);
    if (group->rank == MPI_UNDEFINED) return MPI_SUCCESS;
    /* The tag tells concurrent threads apart. With one at a time, any two processes meet in the same order. */
    struct comm meeting = {.size = group->size, .ranks = (int *)group->ranks, .peers = (int *)group->ranks,
                           .collective_context = CONTEXT_MEETING};
    *made = comm_new(comm_stand_in(comm), group->ranks, group->size, contexts_agree(&meeting))->handle;
    return MPI_SUCCESS;
}
