/* What the programs here share. Each checks itself, and rank 0 prints a line for each part that passed. */
#include <mpi.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static int world_rank, world_size;
/* Names the case at hand, for a failure's message. */
static char context[128];

#define CHECK(condition) \
    do { \
        if (condition) break; \
        fprintf(stderr, "rank %d: %s:%d: %s (%s)\n", world_rank, __FILE__, __LINE__, #condition, context); \
        MPI_Abort(MPI_COMM_WORLD, 3); \
    } while (0)

/* Makes a collective call in its blocking form, or if `started` in the other. */
#define CALL(started, blocking, nonblocking, ...) \
    do { \
        MPI_Request request = MPI_REQUEST_NULL; \
        CHECK(((started) ? nonblocking(__VA_ARGS__, &request) : blocking(__VA_ARGS__)) == MPI_SUCCESS); \
        CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS); \
    } while (0)

/* Some cases meet a fault of an MPI, or hold only for the layer. They run if the test says that it is there. */
static inline bool under_layer(void) { return getenv("UNDER_LAYER") != NULL; }

static inline void begin(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
}

static inline int is_first_life(void) { return atoi(getenv("MILLPOND_REPLAY_LIFE") ?: "1") == 1; }

/* With DIE_0=name in the environment, rank 0 is killed when it first gets here with that name. */
static inline void may_die(const char *name) {
    char variable[32];
    snprintf(variable, sizeof variable, "DIE_%d", world_rank);
    const char *wanted = getenv(variable);
    if (wanted && strcmp(wanted, name) == 0 && is_first_life()) raise(SIGKILL);
}

static inline void passed(const char *name) {
    if (world_rank == 0) printf("%s\n", name);
    fflush(stdout);
    may_die(name);
    context[0] = 0;
}

static inline int class_of(int code) {
    MPI_Error_class(code, &code);
    return code;
}
