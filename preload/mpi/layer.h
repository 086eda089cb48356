/* What the files of the MPI layer share.
 *
 * The real MPI runs as a singleton, unless together.c starts it. It keeps datatypes, operators, infos, attributes and
 * error handlers. Every communicator, group, request and message is the layer's own, and its handle is that of a real
 * stand-in, because the Fortran bindings convert handles and look into them. */
#ifndef MILLPOND_LAYER_H
#define MILLPOND_LAYER_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#include <mpi.h>

#include "engine.h"

/* How many requests have been started and are not over, plus the messages that a matched probe has claimed and no
 * receive has taken. A request that was freed while active counts only if the layer has still to unpack it. */
uint64_t millpond_mpi_active_requests(void);
#pragma GCC visibility pop

#include "table.h"

/* Programs still make deprecated calls, so the layer names them. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
/* Lets the compiler reach what follows without the global offset table. */
#pragma GCC visibility push(hidden)

/* Open MPI 5 calls itself MPI 3.1, and has the calls of MPI 4 but for the large counts. */
#if MPI_VERSION >= 4 || (defined(OMPI_MAJOR_VERSION) && OMPI_MAJOR_VERSION >= 5)
#define HAS_MPI_4_CALLS 1
#else
#define HAS_MPI_4_CALLS 0
#endif
#define HAS_LARGE_COUNTS (MPI_VERSION >= 4)
#define HAS_MPI_4_1_CALLS (MPI_VERSION * 10 + MPI_SUBVERSION >= 41)

#define EXPORT __attribute__((visibility("default")))
#define SPREAD(...) __VA_ARGS__
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
/* Returns from the calling function unless `call` gives MPI_SUCCESS. */
#define TRY(call) \
    do { \
        int tried = (call); \
        if (UNLIKELY(tried != MPI_SUCCESS)) return tried; \
    } while (0)

/* ---- Entering and leaving (layer.c) ---- */

/* The real MPI's function: REAL(Comm_dup)(a, &b). One that the layer does not export is simply called as PMPI_X. */
#define REAL(name) \
    ({ \
        static __typeof__(PMPI_##name) *real_function; \
        if (UNLIKELY(!real_function)) real_function = layer_real("PMPI_" #name); \
        real_function; \
    })
/* The next library's `symbol`. Stops the job if there is none. */
void *layer_real(const char *symbol);

/* Between MPI_Init and MPI_Finalize. */
extern bool layer_running;
/* The call that some thread is in, or NULL, and whether that thread is this one. */
extern const char *_Atomic layer_call;
extern _Thread_local bool layer_inside __attribute__((tls_model("initial-exec")));
/* Freed receives that are still to be unpacked. */
extern struct request *request_orphans;

_Noreturn void layer_collide(const char *call, const char *other);
void request_tend_orphans(void);

/* Returns false for a call that belongs to the real MPI: one that it makes itself on the layer's behalf, or one
 * outside MPI_Init and MPI_Finalize. */
static inline bool layer_enter(const char *call) {
    if (UNLIKELY(layer_inside || !layer_running)) return false;
    const char *other = atomic_exchange_explicit(&layer_call, call, memory_order_acquire);
    if (UNLIKELY(other)) layer_collide(call, other);
    layer_inside = true;
    return true;
}

/* Brackets whatever may run the program's callbacks, whose MPI calls must be served and not passed through:
 * `const char *call = layer_step_out(); ...; layer_step_in(call);` */
static inline const char *layer_step_out(void) {
    const char *call = atomic_load_explicit(&layer_call, memory_order_relaxed);
    layer_inside = false;
    atomic_store_explicit(&layer_call, NULL, memory_order_release);
    return call;
}

static inline void layer_step_in(const char *call) { layer_enter(call); }

static inline int layer_leave(int result) {
    if (UNLIKELY(request_orphans)) request_tend_orphans();
    layer_step_out();
    return result;
}

/* Exports PMPI_name as another name of MPI_name, which the same file defines. Fortran bindings call either. */
#define EXPORT_PROFILED(name) EXPORT __typeof__(MPI_##name) PMPI_##name __attribute__((alias("MPI_" #name)))

/* Exports MPI_name and PMPI_name, which return `expression`:
 *     SERVE_AS(Barrier, (MPI_Comm handle), (handle), barrier(handle, NULL)); */
#define SERVE_AS(name, parameters, arguments, expression) \
    EXPORT int MPI_##name parameters { \
        if (!layer_enter("MPI_" #name)) return REAL(name) arguments; \
        return layer_leave(expression); \
    } \
    EXPORT_PROFILED(name)

/* The same with a body: SERVE(Barrier, (MPI_Comm handle), (handle)) { ...; return MPI_SUCCESS; } */
#define SERVE(name, parameters, arguments) \
    static inline int serve_##name parameters; \
    SERVE_AS(name, parameters, arguments, serve_##name arguments); \
    static inline int serve_##name parameters

/* SERVE_AS for a call and its large-count form. PARAMETERS names a macro that takes the type of a count and gives the
 * parameters, in parentheses. */
#if HAS_LARGE_COUNTS
#define SERVE_COUNTED(name, PARAMETERS, arguments, expression) \
    SERVE_AS(name##_c, PARAMETERS(MPI_Count), arguments, expression); \
    SERVE_AS(name, PARAMETERS(int), arguments, expression)
#else
#define SERVE_COUNTED(name, PARAMETERS, arguments, expression) SERVE_AS(name, PARAMETERS(int), arguments, expression)
#endif

/* Exports `symbol` and P`symbol`, which stop the job: REFUSE(MPI_Put, "one-sided communication"). They need no
 * prototype, so one list does for every MPI, whichever of the calls it has. */
#define REFUSE(symbol, what) \
    EXPORT int refuse_##symbol(void) __asm__(#symbol); \
    int refuse_##symbol(void) { layer_refuse(#symbol, what); } \
    EXPORT int refuse_P##symbol(void) __asm__("P" #symbol) __attribute__((alias(#symbol)))

/* ---- Errors and memory (errors.c) ---- */

struct comm;

/* Raises the class `code` through the handler of `comm`, or of the world if that is NULL, and returns it if the
 * handler does. The text says what was wrong; the rank and the call's name are added. */
__attribute__((cold, format(printf, 3, 4))) int layer_error(const struct comm *comm, int code, const char *format, ...);
/* Ends the job. The rank and the call's name are added. */
__attribute__((cold, format(printf, 1, 2))) _Noreturn void layer_stop(const char *format, ...);
/* Ends the job because `what` cannot be replayed. `call` may be NULL for the current one. */
__attribute__((cold)) _Noreturn void layer_refuse(const char *call, const char *what);
/* Like malloc, but never NULL. */
__attribute__((malloc, returns_nonnull)) void *layer_allocate(size_t bytes);

/* ---- Communicators (comm.c) ---- */

/* Tags from here up, in a communicator's `collective_context`, are for making communicators. */
#define TAG_RESERVED (1 << 30)

struct comm {
    /* What the program holds, and a real communicator of one process. */
    MPI_Comm handle;
    int rank, size;
    /* The world rank of each member. */
    int *ranks;
    uint64_t context, collective_context;
    /* Whom point-to-point calls address: the members, or an intercommunicator's remote group. */
    int peer_count;
    int *peers;
    bool inter;
    /* Each world rank's place in `peers`, made on first use. */
    int *places;
    struct topology *topology;
    /* The program's handle counts as one. */
    uint64_t holders;
};

extern struct comm comm_world;
extern struct table comm_table;
/* A real communicator of the layer's own, whose errors return. */
extern MPI_Comm comm_private;

/* Raises MPI_ERR_COMM for a handle that is no communicator. */
static inline int comm_find(MPI_Comm handle, struct comm **comm) {
    *comm = handle == MPI_COMM_WORLD ? &comm_world : table_find(&comm_table, (uintptr_t)handle);
    if (*comm) return MPI_SUCCESS;
    layer_error(NULL, MPI_ERR_COMM, "the communicator is null, freed or invalid");
    return MPI_ERR_COMM;
}

/* The same for a collective call, which is refused on an intercommunicator. */
static inline int comm_find_intra(MPI_Comm handle, struct comm **comm) {
    TRY(comm_find(handle, comm));
    if (UNLIKELY((*comm)->inter)) layer_refuse(NULL, "a collective call on an intercommunicator");
    return MPI_SUCCESS;
}

/* Keeps `comm` beyond MPI_Comm_free, until it is released. */
static inline struct comm *comm_hold(struct comm *comm) {
    comm->holders++;
    return comm;
}

void comm_destroy(struct comm *comm);

static inline void comm_release(struct comm *comm) {
    if (UNLIKELY(--comm->holders == 0)) comm_destroy(comm);
}

/* Collective: the same members with new contexts, no attributes and no topology. It ends by comm_release. */
struct comm *comm_duplicate(struct comm *comm);
/* A new group of the members, for the program to free. */
MPI_Group comm_group(const struct comm *comm);

/* Ranks of a communicator, or MPI_PROC_NULL, in the order of the neighbourhood collectives. */
struct neighbours {
    int source_count, destination_count;
    const int *sources, *destinations;
    bool cartesian;
};

/* The lists last as long as `comm`. Raises MPI_ERR_TOPOLOGY if it has none. */
int comm_neighbours(const struct comm *comm, struct neighbours *neighbours);

/* ---- Datatypes (datatype.c) ---- */

struct datatype {
    MPI_Datatype handle;
    /* Of one element, packed. */
    uint64_t size;
    MPI_Aint extent, true_lb, true_extent;
    /* Any number of elements lie in memory just as they are packed, from datatype_start on. */
    bool dense;
    /* The program's handle counts as one. */
    uint64_t holders;
};

extern struct table datatype_table;
struct datatype *datatype_learn(MPI_Datatype handle);
/* Such a datatype is never freed. */
bool type_is_predefined(MPI_Datatype handle);

/* NULL for a datatype that is null or not committed. Only the first use of a datatype asks the real MPI. */
static inline struct datatype *datatype_find(MPI_Datatype handle) {
    struct datatype *type = table_find(&datatype_table, (uintptr_t)handle);
    return UNLIKELY(!type) ? datatype_learn(handle) : type;
}

/* Finds the datatype, and raises MPI_ERR_COUNT, MPI_ERR_TYPE or MPI_ERR_BUFFER on `comm`. */
static inline int datatype_check(const struct comm *comm, const void *buffer, MPI_Count count, MPI_Datatype handle,
                                 struct datatype **type) {
    *type = datatype_find(handle);
    if (UNLIKELY(count < 0)) return layer_error(comm, MPI_ERR_COUNT, "the count is %lld", (long long)count);
    if (UNLIKELY(!*type)) return layer_error(comm, MPI_ERR_TYPE, "the datatype is null or not committed");
    if (UNLIKELY(!buffer && count && (*type)->size && !(*type)->true_lb))
        return layer_error(comm, MPI_ERR_BUFFER, "the buffer is null");
    return MPI_SUCCESS;
}

/* Where the bytes of a dense datatype begin. `buffer` may be MPI_BOTTOM. */
static inline void *datatype_start(const struct datatype *type, const void *buffer) {
    return (void *)((uintptr_t)buffer + (uintptr_t)type->true_lb);
}

/* The buffer argument that means element `index` of `buffer`. */
static inline void *datatype_element(const struct datatype *type, const void *buffer, MPI_Count index) {
    return (void *)((uintptr_t)buffer + (uintptr_t)(index * type->extent));
}

/* Writes `count * type->size` bytes to `packed`. Both calls take dense datatypes too. */
void datatype_pack(const struct datatype *type, const void *buffer, MPI_Count count, void *packed);
/* `bytes` may end inside an element. */
void datatype_unpack(const struct datatype *type, void *buffer, const void *packed, uint64_t bytes);

/* Keeps `type` and its handle beyond MPI_Type_free, until it is released. */
static inline struct datatype *datatype_hold(struct datatype *type) {
    type->holders++;
    return type;
}

void datatype_destroy(struct datatype *type);

static inline void datatype_release(struct datatype *type) {
    if (UNLIKELY(--type->holders == 0)) datatype_destroy(type);
}

/* ---- Statuses and requests (request.c) ---- */

/* Fills all of `status` but MPI_ERROR, so that the real MPI_Get_count, MPI_Get_elements and MPI_Test_cancelled
 * can read it. It may be MPI_STATUS_IGNORE. */
static inline void status_set(MPI_Status *status, int source, int tag, uint64_t bytes, bool cancelled) {
    if (status == MPI_STATUS_IGNORE) return;
    status->MPI_SOURCE = source;
    status->MPI_TAG = tag;
#if defined(OPEN_MPI)
    status->_ucount = bytes;
    status->_cancelled = cancelled;
#elif defined(MPICH_NUMVERSION) && MPICH_NUMVERSION >= 40000000
    status->count_lo = (int)(uint32_t)bytes;
    status->count_hi_and_cancelled = (int)(bytes >> 32 << 1 | cancelled);
#else
    PMPI_Status_set_elements_x(status, MPI_BYTE, (MPI_Count)bytes);
    PMPI_Status_set_cancelled(status, cancelled);
#endif
}

/* Runs once, in the wait or test that finds the request complete, after the layer has waited for every part. When
 * that is differs from rank to rank, so no other rank may depend on it. `status` starts empty and is never
 * MPI_STATUS_IGNORE. Returns an error class, which the layer raises. */
typedef int request_finish(void *state, MPI_Status *status);

/* A request that is complete when all of `parts` are, at once if `count` is 0. It copies `parts`, and holds `comm`.
 * `finish` may be NULL. */
MPI_Request request_make(struct comm *comm, const replay_request *parts, int count, request_finish *finish,
                         void *state);

#pragma GCC visibility pop

#endif
