/* The collectives' entry points: blocking and non-blocking, each also with large counts. */
#include "reduce.h"

/* PARAMETERS takes the types of a count and of a displacement, and gives the parameters before the communicator.
 * The arguments after `function` are what it takes before the communicator and the request. */
#define BOTH(name, started, parameters, arguments, function, ...) \
    SERVE_AS(name, (SPREAD parameters, MPI_Comm comm), (SPREAD arguments, comm), function(__VA_ARGS__, comm, NULL)); \
    SERVE_AS(started, (SPREAD parameters, MPI_Comm comm, MPI_Request *request), (SPREAD arguments, comm, request), \
             request ? function(__VA_ARGS__, comm, request) : no_request())
#if HAS_LARGE_COUNTS
#define COLLECTIVE(name, started, PARAMETERS, ...) \
    BOTH(name##_c, started##_c, PARAMETERS(MPI_Count, MPI_Aint), __VA_ARGS__); \
    BOTH(name, started, PARAMETERS(int, int), __VA_ARGS__)
#else
#define COLLECTIVE(name, started, PARAMETERS, ...) BOTH(name, started, PARAMETERS(int, int), __VA_ARGS__)
#endif

/* Each names the parameters NAME, NAME_count or NAME_counts, NAME_places, and NAME_type or NAME_types. */
#define COUNTED(Count, name) void *name, Count name##_count, MPI_Datatype name##_type
#define PLACED(Count, Place, name) \
    void *name, const Count name##_counts[], const Place name##_places[], MPI_Datatype name##_type
#define TYPED(Count, Place, name) \
    void *name, const Count name##_counts[], const Place name##_places[], const MPI_Datatype name##_types[]
#define COUNTED_NAMES(name) name, name##_count, name##_type
#define PLACED_NAMES(name) name, name##_counts, name##_places, name##_type
#define TYPED_NAMES(name) name, name##_counts, name##_places, name##_types

#define WHOLE_LAYOUT(name) &(struct layout){LAYOUT_WHOLE, name, name##_count, .handle = name##_type}
#define EVEN_LAYOUT(name) &(struct layout){LAYOUT_EVEN, name, name##_count, .handle = name##_type}
#define PLACED_LAYOUT(name) \
    &(struct layout){LAYOUT_PLACED, name, 0, NUMBERS(name##_counts), NUMBERS(name##_places), .handle = name##_type}
#define TYPED_LAYOUT(name) \
    &(struct layout){LAYOUT_TYPED, name, 0, NUMBERS(name##_counts), NUMBERS(name##_places), .handles = name##_types}

static int no_request(void) { return layer_error(NULL, MPI_ERR_ARG, "the request's address is null"); }

SERVE_AS(Barrier, (MPI_Comm comm), (comm), coll_synchronize(comm, NULL));
SERVE_AS(Ibarrier, (MPI_Comm comm, MPI_Request *request), (comm, request),
         request ? coll_synchronize(comm, request) : no_request());

#define BCAST(Count, Place) (COUNTED(Count, data), int root)
COLLECTIVE(Bcast, Ibcast, BCAST, (COUNTED_NAMES(data), root), coll_bcast, WHOLE_LAYOUT(data), root);

#define ROOTED(Count, Place) (const COUNTED(Count, out), COUNTED(Count, in), int root)
COLLECTIVE(Gather, Igather, ROOTED, (COUNTED_NAMES(out), COUNTED_NAMES(in), root),
           coll_gather, WHOLE_LAYOUT(out), EVEN_LAYOUT(in), root);
COLLECTIVE(Scatter, Iscatter, ROOTED, (COUNTED_NAMES(out), COUNTED_NAMES(in), root),
           coll_scatter, EVEN_LAYOUT(out), WHOLE_LAYOUT(in), root);

#define GATHERV(Count, Place) (const COUNTED(Count, out), PLACED(Count, Place, in), int root)
COLLECTIVE(Gatherv, Igatherv, GATHERV, (COUNTED_NAMES(out), PLACED_NAMES(in), root),
           coll_gather, WHOLE_LAYOUT(out), PLACED_LAYOUT(in), root);

#define SCATTERV(Count, Place) (const PLACED(Count, Place, out), COUNTED(Count, in), int root)
COLLECTIVE(Scatterv, Iscatterv, SCATTERV, (PLACED_NAMES(out), COUNTED_NAMES(in), root),
           coll_scatter, PLACED_LAYOUT(out), WHOLE_LAYOUT(in), root);

#define ALL(Count, Place) (const COUNTED(Count, out), COUNTED(Count, in))
COLLECTIVE(Allgather, Iallgather, ALL, (COUNTED_NAMES(out), COUNTED_NAMES(in)),
           coll_allgather, WHOLE_LAYOUT(out), EVEN_LAYOUT(in));
COLLECTIVE(Neighbor_allgather, Ineighbor_allgather, ALL, (COUNTED_NAMES(out), COUNTED_NAMES(in)),
           coll_neighbours, WHOLE_LAYOUT(out), EVEN_LAYOUT(in));
COLLECTIVE(Alltoall, Ialltoall, ALL, (COUNTED_NAMES(out), COUNTED_NAMES(in)),
           coll_alltoall, EVEN_LAYOUT(out), EVEN_LAYOUT(in));
COLLECTIVE(Neighbor_alltoall, Ineighbor_alltoall, ALL, (COUNTED_NAMES(out), COUNTED_NAMES(in)),
           coll_neighbours, EVEN_LAYOUT(out), EVEN_LAYOUT(in));

#define ALLGATHERV(Count, Place) (const COUNTED(Count, out), PLACED(Count, Place, in))
COLLECTIVE(Allgatherv, Iallgatherv, ALLGATHERV, (COUNTED_NAMES(out), PLACED_NAMES(in)),
           coll_allgather, WHOLE_LAYOUT(out), PLACED_LAYOUT(in));
COLLECTIVE(Neighbor_allgatherv, Ineighbor_allgatherv, ALLGATHERV, (COUNTED_NAMES(out), PLACED_NAMES(in)),
           coll_neighbours, WHOLE_LAYOUT(out), PLACED_LAYOUT(in));

#define ALLTOALLV(Count, Place) (const PLACED(Count, Place, out), PLACED(Count, Place, in))
COLLECTIVE(Alltoallv, Ialltoallv, ALLTOALLV, (PLACED_NAMES(out), PLACED_NAMES(in)),
           coll_alltoall, PLACED_LAYOUT(out), PLACED_LAYOUT(in));
COLLECTIVE(Neighbor_alltoallv, Ineighbor_alltoallv, ALLTOALLV, (PLACED_NAMES(out), PLACED_NAMES(in)),
           coll_neighbours, PLACED_LAYOUT(out), PLACED_LAYOUT(in));

#define ALLTOALLW(Count, Place) (const TYPED(Count, Place, out), TYPED(Count, Place, in))
COLLECTIVE(Alltoallw, Ialltoallw, ALLTOALLW, (TYPED_NAMES(out), TYPED_NAMES(in)),
           coll_alltoall, TYPED_LAYOUT(out), TYPED_LAYOUT(in));

#define NEIGHBOR_ALLTOALLW(Count, Place) ALLTOALLW(Count, MPI_Aint)
COLLECTIVE(Neighbor_alltoallw, Ineighbor_alltoallw, NEIGHBOR_ALLTOALLW, (TYPED_NAMES(out), TYPED_NAMES(in)),
           coll_neighbours, TYPED_LAYOUT(out), TYPED_LAYOUT(in));

#define OPERANDS(count) ((struct operands){mine, result, count, type, op})

#define REDUCE(Count, Place) (const void *mine, void *result, Count count, MPI_Datatype type, MPI_Op op, int root)
COLLECTIVE(Reduce, Ireduce, REDUCE, (mine, result, count, type, op, root), reduce_to_root, OPERANDS(count), root);

#define ALLREDUCE(Count, Place) (const void *mine, void *result, Count count, MPI_Datatype type, MPI_Op op)
COLLECTIVE(Allreduce, Iallreduce, ALLREDUCE, (mine, result, count, type, op), reduce_to_all, OPERANDS(count));
COLLECTIVE(Scan, Iscan, ALLREDUCE, (mine, result, count, type, op), reduce_scan, OPERANDS(count), true);
COLLECTIVE(Exscan, Iexscan, ALLREDUCE, (mine, result, count, type, op), reduce_scan, OPERANDS(count), false);
COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, ALLREDUCE, (mine, result, count, type, op),
           reduce_scatter, OPERANDS(count), NULL);

#define REDUCE_SCATTER(Count, Place) \
    (const void *mine, void *result, const Count counts[], MPI_Datatype type, MPI_Op op)
COLLECTIVE(Reduce_scatter, Ireduce_scatter, REDUCE_SCATTER, (mine, result, counts, type, op),
           reduce_scatter, OPERANDS(0), &NUMBERS(counts));
