/* What the chapters of this program share. It runs on four ranks, and prints the same under any MPI or the layer. */
#ifndef CALLS_H
#define CALLS_H

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE

enum { SIZE = 4 };

/* `partner` pairs 0 with 1 and 2 with 3. `left` and `right` make a ring. */
extern int rank, partner, left, right;
/* For the few checks of what MPI leaves open, or of what one of the real MPIs gets wrong. */
extern bool layered;

void fail(const char *file, int line, const char *condition);
int count_of(const MPI_Status *status, MPI_Datatype type);
/* Checks that messages in `comm` reach its members, which are these world ranks, and frees it. */
void check_members(MPI_Comm *comm, int size, const int *world_ranks);

void messages(void), requests(void), probes(void), datatypes(void), groups(void), communicators(void);
void intercommunicators(void), topologies(void), attributes(void), errors(void);

#endif
