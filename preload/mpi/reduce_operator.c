/* Applies the real MPI's operators, and keeps them for as long as a reduction needs them. */
#include <limits.h>
#include <stdlib.h>

#include "reduce.h"

#define CHECKED_MAX (sizeof((struct op *)0)->checked / sizeof(MPI_Datatype))

static struct table op_table = TABLE_EMPTY;

static bool is_checked(const struct op *op, MPI_Datatype type) {
    for (unsigned i = 0; i < CHECKED_MAX && i < op->checks; i++)
        if (op->checked[i] == type) return true;
    return false;
}

int op_check(const struct comm *comm, MPI_Op handle, const struct datatype *type, struct op **found) {
    struct op *op = *found = table_find(&op_table, (uintptr_t)handle);
    if (op && is_checked(op, type->handle)) return MPI_SUCCESS;
    /* MPI_Reduce_local would object too, but only on the ranks that combine, and after their sends. */
    char nothing[2];
    if (REAL(Reduce)(nothing, nothing + 1, 0, type->handle, handle, 0, comm_private) != MPI_SUCCESS)
        return layer_error(comm, MPI_ERR_OP, "the operator is null, or not defined for this datatype");
    if (!op) {
        int commutes = 0;
        PMPI_Op_commutative(handle, &commutes);
        op = *found = layer_allocate(sizeof *op);
        *op = (struct op){.handle = handle, .commutes = commutes, .holders = 1};
        table_put(&op_table, (uintptr_t)handle, op);
    }
    op->checked[op->checks++ % CHECKED_MAX] = type->handle;
    return MPI_SUCCESS;
}

struct op *op_hold(struct op *op) {
    op->holders++;
    return op;
}

void op_release(struct op *op) {
    if (--op->holders > 0) return;
    REAL(Op_free)(&op->handle);
    free(op);
}

SERVE(Op_free, (MPI_Op *handle), (handle)) {
    struct op *op = handle ? table_remove(&op_table, (uintptr_t)*handle) : NULL;
    if (!op) return REAL(Op_free)(handle);
    if (op->holders == 1) {
        free(op);
        return REAL(Op_free)(handle);
    }
    op_release(op);
    *handle = MPI_OP_NULL;
    return MPI_SUCCESS;
}

void op_apply(const struct op *op, struct piece left, struct piece right) {
    const char *call = layer_step_out();
    for (MPI_Count done = 0; done < right.count; done += INT_MAX) {
        int count = right.count - done < INT_MAX ? (int)(right.count - done) : INT_MAX;
        PMPI_Reduce_local(piece_part(left, done, count).buffer, piece_part(right, done, count).buffer, count,
                          right.type->handle, op->handle);
    }
    layer_step_in(call);
}

struct piece scratch_piece(struct scratch *scratch, struct piece model) {
    const struct datatype *type = model.type;
    MPI_Aint low = type->true_lb, high = low + type->true_extent;
    if (!type->dense) {
        /* An operator may assign whole structures, with their padding. */
        MPI_Aint lb, extent;
        PMPI_Type_get_extent(type->handle, &lb, &extent);
        if (lb < low) low = lb;
        if (lb + extent > high) high = lb + extent;
    }
    MPI_Aint last = model.count ? (model.count - 1) * type->extent : 0;
    *(last < 0 ? &low : &high) += last;
    low &= ~(MPI_Aint)15;
    size_t bytes = high - low;
    scratch->allocated = bytes > sizeof scratch->small ? layer_allocate(bytes) : NULL;
    model.buffer = (void *)((uintptr_t)(scratch->allocated ? scratch->allocated : scratch->small) - low);
    return model;
}

void scratch_free(struct scratch *scratch) { free(scratch->allocated); }
