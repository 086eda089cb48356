/* Graph and distributed graph topologies. */
#include <stdlib.h>
#include <string.h>

#include "collective.h"
#include "comm.h"

static void copy_some(int *to, int room, const int *from, int count) {
    for (int i = 0; i < count && i < room; i++) to[i] = from[i];
}

static int check_ranks(const struct comm *comm, const int *ranks, int count, int size) {
    if (count < 0) return layer_error(comm, MPI_ERR_ARG, "there are %d edges", count);
    for (int i = 0; i < count; i++)
        if (ranks[i] < 0 || ranks[i] >= size)
            return layer_error(comm, MPI_ERR_RANK, "there is no rank %d among %d", ranks[i], size);
    return MPI_SUCCESS;
}

static int check_graph(const struct comm *comm, int nodes, const int *index, const int *edges) {
    if (nodes < 0 || nodes > comm->size)
        return layer_error(comm, MPI_ERR_ARG, "a graph of %d does not fit %d ranks", nodes, comm->size);
    for (int node = 0, first = 0; node < nodes; first = index[node++])
        TRY(check_ranks(comm, edges + first, index[node] - first, nodes));
    return MPI_SUCCESS;
}

SERVE(Graph_create, (MPI_Comm handle, int nodes, const int index[], const int edges[], int reorder, MPI_Comm *made),
      (handle, nodes, index, edges, reorder, made)) {
    (void)reorder;
    struct comm *comm;
    *made = MPI_COMM_NULL;
    TRY(comm_find_intra(handle, &comm));
    TRY(check_graph(comm, nodes, index, edges));
    struct topology *graph = topology_new(MPI_GRAPH, nodes, nodes ? index[nodes - 1] : 0, false);
    copy_some(graph->values, nodes, index, nodes);
    copy_some(graph->values + nodes, graph->second_count, edges, graph->second_count);
    *made = topology_apply(comm, nodes, graph);
    return MPI_SUCCESS;
}

SERVE(Graph_map, (MPI_Comm handle, int nodes, const int index[], const int edges[], int *rank),
      (handle, nodes, index, edges, rank)) {
    struct comm *comm;
    TRY(comm_find_intra(handle, &comm));
    TRY(check_graph(comm, nodes, index, edges));
    *rank = comm->rank < nodes ? comm->rank : MPI_UNDEFINED;
    return MPI_SUCCESS;
}

SERVE(Graphdims_get, (MPI_Comm handle, int *nodes, int *edges), (handle, nodes, edges)) {
    struct comm *comm;
    TRY(topology_find(handle, MPI_GRAPH, &comm));
    *nodes = comm->topology->first_count;
    *edges = comm->topology->second_count;
    return MPI_SUCCESS;
}

SERVE(Graph_get, (MPI_Comm handle, int index_room, int edge_room, int index[], int edges[]),
      (handle, index_room, edge_room, index, edges)) {
    struct comm *comm;
    TRY(topology_find(handle, MPI_GRAPH, &comm));
    const struct topology *graph = comm->topology;
    copy_some(index, index_room, graph->values, graph->first_count);
    copy_some(edges, edge_room, graph->values + graph->first_count, graph->second_count);
    return MPI_SUCCESS;
}

static int neighbours_of(MPI_Comm handle, int rank, int *count, int room, int *neighbours) {
    struct comm *comm;
    TRY(topology_find(handle, MPI_GRAPH, &comm));
    TRY(check_ranks(comm, &rank, 1, comm->size));
    const int *index = comm->topology->values, *edges = index + comm->size;
    int first = rank ? index[rank - 1] : 0;
    *count = index[rank] - first;
    copy_some(neighbours, room, edges + first, *count);
    return MPI_SUCCESS;
}

SERVE_AS(Graph_neighbors_count, (MPI_Comm handle, int rank, int *count), (handle, rank, count),
         neighbours_of(handle, rank, count, 0, NULL));
SERVE_AS(Graph_neighbors, (MPI_Comm handle, int rank, int room, int neighbours[]), (handle, rank, room, neighbours),
         neighbours_of(handle, rank, &(int){0}, room, neighbours));

SERVE(Dist_graph_create_adjacent,
      (MPI_Comm handle, int in, const int sources[], const int *in_weights, int out, const int destinations[],
       const int *out_weights, MPI_Info info, int reorder, MPI_Comm *made),
      (handle, in, sources, in_weights, out, destinations, out_weights, info, reorder, made)) {
    (void)info, (void)reorder;
    struct comm *comm;
    *made = MPI_COMM_NULL;
    TRY(comm_find_intra(handle, &comm));
    TRY(check_ranks(comm, sources, in, comm->size));
    TRY(check_ranks(comm, destinations, out, comm->size));
    bool weighted = in_weights != MPI_UNWEIGHTED && out_weights != MPI_UNWEIGHTED;
    struct topology *graph = topology_new(MPI_DIST_GRAPH, in, out, weighted);
    copy_some(graph->values, in, sources, in);
    copy_some(graph->values + in, out, destinations, out);
    if (weighted) {
        copy_some(graph->values + in + out, in, in_weights, in);
        copy_some(graph->values + in + out + in, out, out_weights, out);
    }
    *made = topology_apply(comm, comm->size, graph);
    return MPI_SUCCESS;
}

struct edge {
    int from, to, weight;
};

/* Collective: every member's edges, padded to one length with edges from and to -1. */
static struct edge *gather_edges(struct comm *comm, const struct edge *mine, int count, size_t *total) {
    int *counts = ranks_allocate(comm->size), most = 0;
    coll_allgather_bytes(comm, &count, counts, sizeof count);
    for (int i = 0; i < comm->size; i++) most = counts[i] > most ? counts[i] : most;
    free(counts);
    size_t bytes = (size_t)most * sizeof *mine;
    struct edge *padded = memset(layer_allocate(bytes), 0xff, bytes), *all = layer_allocate(bytes * (size_t)comm->size);
    memcpy(padded, mine, (size_t)count * sizeof *mine);
    coll_allgather_bytes(comm, padded, all, bytes);
    free(padded);
    *total = (size_t)most * (size_t)comm->size;
    return all;
}

static struct topology *edges_at(int rank, const struct edge *edges, size_t count, bool weighted) {
    int in = 0, out = 0;
    for (size_t i = 0; i < count; i++) {
        in += edges[i].to == rank;
        out += edges[i].from == rank;
    }
    struct topology *graph = topology_new(MPI_DIST_GRAPH, in, out, weighted);
    int *source = graph->values, *destination = source + in;
    for (size_t i = 0; i < count; i++) {
        if (edges[i].to == rank) {
            if (weighted) source[in + out] = edges[i].weight;
            *source++ = edges[i].from;
        }
        if (edges[i].from == rank) {
            if (weighted) destination[in + out] = edges[i].weight;
            *destination++ = edges[i].to;
        }
    }
    return graph;
}

SERVE(Dist_graph_create,
      (MPI_Comm handle, int nodes, const int sources[], const int degrees[], const int destinations[],
       const int *weights, MPI_Info info, int reorder, MPI_Comm *made),
      (handle, nodes, sources, degrees, destinations, weights, info, reorder, made)) {
    (void)info, (void)reorder;
    struct comm *comm;
    int count = 0;
    *made = MPI_COMM_NULL;
    TRY(comm_find_intra(handle, &comm));
    TRY(check_ranks(comm, sources, nodes, comm->size));
    for (int node = 0; node < nodes; count += degrees[node++])
        TRY(check_ranks(comm, destinations + count, degrees[node], comm->size));

    bool weighted = weights != MPI_UNWEIGHTED;
    struct edge *mine = layer_allocate((size_t)count * sizeof *mine);
    for (int node = 0, at = 0; node < nodes; node++)
        for (int i = 0; i < degrees[node]; i++, at++)
            mine[at] = (struct edge){sources[node], destinations[at], weighted ? weights[at] : 0};
    size_t total;
    struct edge *all = gather_edges(comm, mine, count, &total);
    *made = topology_apply(comm, comm->size, edges_at(comm->rank, all, total, weighted));
    free(mine);
    free(all);
    return MPI_SUCCESS;
}

SERVE(Dist_graph_neighbors_count, (MPI_Comm handle, int *in, int *out, int *weighted), (handle, in, out, weighted)) {
    struct comm *comm;
    TRY(topology_find(handle, MPI_DIST_GRAPH, &comm));
    *in = comm->topology->first_count;
    *out = comm->topology->second_count;
    *weighted = comm->topology->weighted;
    return MPI_SUCCESS;
}

SERVE(Dist_graph_neighbors,
      (MPI_Comm handle, int in_room, int sources[], int *in_weights, int out_room, int destinations[],
       int *out_weights),
      (handle, in_room, sources, in_weights, out_room, destinations, out_weights)) {
    struct comm *comm;
    TRY(topology_find(handle, MPI_DIST_GRAPH, &comm));
    const struct topology *graph = comm->topology;
    int in = graph->first_count, out = graph->second_count;
    copy_some(sources, in_room, graph->values, in);
    copy_some(destinations, out_room, graph->values + in, out);
    if (!graph->weighted) return MPI_SUCCESS;
    if (in_weights != MPI_UNWEIGHTED) copy_some(in_weights, in_room, graph->values + in + out, in);
    if (out_weights != MPI_UNWEIGHTED) copy_some(out_weights, out_room, graph->values + in + out + in, out);
    return MPI_SUCCESS;
}
