/* Reductions. The order in which operands combine depends only on the call, the size of the communicator and the
 * count, so every run gives the same bits. It is the order of the ranks wherever the operator does not commute. */
#ifndef MILLPOND_REDUCE_H
#define MILLPOND_REDUCE_H

#include "coll.h"

#pragma GCC visibility push(hidden)

/* ---- Operators and operands (reduce_operator.c) ---- */

struct op {
    MPI_Op handle;
    bool commutes;
    /* The datatypes that it was last found to be defined for. */
    MPI_Datatype checked[4];
    unsigned checks;
    /* The program's handle counts as one. */
    uint64_t holders;
};

/* Raises MPI_ERR_OP unless `handle` is an operator that is defined for `type`. */
int op_check(const struct comm *comm, MPI_Op handle, const struct datatype *type, struct op **op);
struct op *op_hold(struct op *op);
void op_release(struct op *op);
/* right = left op right */
void op_apply(const struct op *op, struct piece left, struct piece right);

/* Memory for operands, laid out as the program's are, since that is what an operator expects. */
struct scratch {
    void *allocated;
    _Alignas(16) char small[256];
};

/* A piece like `model`. One scratch gives one piece, and ends by scratch_free. */
struct piece scratch_piece(struct scratch *scratch, struct piece model);
void scratch_free(struct scratch *scratch);

/* ---- Direct algorithms (reduce_direct.c) ---- */

struct reduction {
    struct comm *comm;
    struct op *op;
    /* This rank's operand, and where its result goes. They have one buffer under MPI_IN_PLACE. */
    struct piece mine, result;
};

/* Sends this rank's operand to the ranks from `first` to before `end`, but for itself. */
void reduce_send(const struct reduction *reduction, int tag, int first, int end);
/* Combines the operands of the first `ranks` ranks into the result. This rank's sends must have been made. */
int reduce_collect(const struct reduction *reduction, int tag, int ranks, MPI_Request *request);

/* ---- The calls (reduce.c). `request` is NULL in blocking ones. ---- */

struct operands {
    const void *mine;
    void *result;
    MPI_Count count;
    MPI_Datatype type;
    MPI_Op op;
};

int reduce_to_root(struct operands operands, int root, MPI_Comm handle, MPI_Request *request);
int reduce_to_all(struct operands operands, MPI_Comm handle, MPI_Request *request);
/* With `counts` NULL, each rank gets `operands.count` elements. */
int reduce_scatter(struct operands operands, const struct numbers *counts, MPI_Comm handle, MPI_Request *request);
int reduce_scan(struct operands operands, bool inclusive, MPI_Comm handle, MPI_Request *request);

#pragma GCC visibility pop

#endif
