#include "calls.h"

static const int everyone[] = {0, 1, 2, 3};

static int kind_of(MPI_Comm comm) {
    int kind;
    MPI_Topo_test(comm, &kind);
    return kind;
}

static void cartesian(void) {
    MPI_Comm first, grid, column;
    int lengths[3], periodic[3], at[3], found, from, to;
    MPI_Cart_create(WORLD, 3, (int[]){2, 1, 2}, (int[]){false, true, true}, false, &first);
    MPI_Comm_dup(first, &grid);
    MPI_Comm_free(&first);
    MPI_Cartdim_get(grid, &found);
    CHECK(found == 3 && kind_of(grid) == MPI_CART && kind_of(WORLD) == MPI_UNDEFINED);
    MPI_Cart_get(grid, 3, lengths, periodic, at);
    CHECK(lengths[1] == 1 && !periodic[0] && periodic[2] && at[0] == rank / 2 && at[1] == 0 && at[2] == rank % 2);
    MPI_Cart_coords(grid, 2, 3, at);
    CHECK(at[0] == 1 && at[2] == 0);
    MPI_Cart_rank(grid, (int[]){1, 5, -3}, &found);
    CHECK(found == 3);
    MPI_Cart_shift(grid, 0, 1, &from, &to);
    CHECK(rank < 2 ? from == MPI_PROC_NULL && to == rank + 2 : from == rank - 2 && to == MPI_PROC_NULL);
    MPI_Cart_shift(grid, 2, -3, &from, &to);
    CHECK(from == partner && to == partner);

    MPI_Cart_sub(grid, (int[]){true, true, false}, &column);
    MPI_Cart_get(column, 2, lengths, periodic, at);
    CHECK(lengths[0] == 2 && lengths[1] == 1 && periodic[1] && at[0] == rank / 2);
    check_members(&column, 2, (int[]){rank % 2, rank % 2 + 2});
    check_members(&grid, SIZE, everyone);

    MPI_Cart_map(WORLD, 1, (int[]){3}, (int[]){false}, &found);
    CHECK(rank < 3 ? found == rank : !layered || found == MPI_UNDEFINED);
    MPI_Cart_create(WORLD, 1, (int[]){3}, (int[]){false}, false, &grid);
    if (rank < 3) check_members(&grid, 3, everyone);
    CHECK(grid == MPI_COMM_NULL);
}

static void graph(void) {
    MPI_Comm comm;
    int index[] = {2, 3, 4, 6}, edges[] = {1, 3, 0, 3, 0, 2}, got_index[4], got[6], nodes, count;
    MPI_Graph_create(WORLD, SIZE, index, edges, false, &comm);
    MPI_Graphdims_get(comm, &nodes, &count);
    CHECK(kind_of(comm) == MPI_GRAPH && nodes == SIZE && count == 6);
    MPI_Graph_get(comm, 4, 6, got_index, got);
    CHECK(!memcmp(index, got_index, sizeof index) && !memcmp(edges, got, sizeof edges));
    MPI_Graph_neighbors_count(comm, 3, &count);
    MPI_Graph_neighbors(comm, 3, 2, got);
    CHECK(count == 2 && got[0] == 0 && got[1] == 2);
    check_members(&comm, SIZE, everyone);
}

/* A ring, in which the edge from each rank weighs ten more than that rank. */
static void check_ring(MPI_Comm comm) {
    int in, out, weighted, from, to, in_weight, out_weight;
    MPI_Dist_graph_neighbors_count(comm, &in, &out, &weighted);
    CHECK(kind_of(comm) == MPI_DIST_GRAPH && in == 1 && out == 1 && weighted);
    MPI_Dist_graph_neighbors(comm, 1, &from, &in_weight, 1, &to, &out_weight);
    CHECK(from == left && to == right && in_weight == 10 + left && out_weight == 10 + rank);
    check_members(&comm, SIZE, everyone);
}

static void distributed_graph(void) {
    MPI_Comm comm;
    MPI_Dist_graph_create_adjacent(WORLD, 1, &left, (int[]){10 + left}, 1, &right, (int[]){10 + rank}, MPI_INFO_NULL,
                                   false, &comm);
    check_ring(comm);
    MPI_Dist_graph_create(WORLD, rank == 1 ? SIZE : 0, everyone, (int[]){1, 1, 1, 1}, (int[]){1, 2, 3, 0},
                          (int[]){10, 11, 12, 13}, MPI_INFO_NULL, false, &comm);
    check_ring(comm);
}

void topologies(void) {
    cartesian();
    graph();
    distributed_graph();
}
