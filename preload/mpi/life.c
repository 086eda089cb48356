/* From MPI_Init to MPI_Finalize. */
#include "files.h"

#include <pthread.h>
#include <setjmp.h>

#include "collective.h"
#include "comm.h"
#include "request.h"
#include "singleton.h"
#include "together.h"
#include "transport.h"

/* The last communicator whose attributes the real MPI_Finalize deletes while MPI may still be used. */
#ifdef MPICH_NUMVERSION
#define LAST_TO_GO MPI_COMM_WORLD
#else
#define LAST_TO_GO MPI_COMM_SELF
#endif

static int thread_level;
static pthread_t main_thread;
/* The real MPI has the other ranks in its world. Its MPI_Finalize would then wait for all their first lives, so it is
 * left by a jump once it has run the program's callbacks. */
static bool is_together, has_jumped;
static jmp_buf out_of_finalize;

static void end(void) {
    if (!layer_enter("MPI_Finalize")) return;
    coll_barrier(&comm_world);
    request_tend_orphans();
    probe_finish();
    request_finish_all();
    REAL(Comm_free)(&comm_private);
    layer_running = false;
    /* `layer_inside` stays set for the rest of the real MPI_Finalize. */
}

/* Libraries clean up, with messages, in the callbacks of attributes. This attribute was set first, so it goes last. */
static int after_last_callback(MPI_Comm handle, int key, void *value, void *state) {
    (void)handle, (void)key, (void)value, (void)state;
    end();
    if (is_together) longjmp(out_of_finalize, 1);
    return MPI_SUCCESS;
}

static int begin(const char *call, int *argc, char ***argv, int required, int *provided) {
    static bool begun;
    if (begun) layer_stop("%s was called a second time", call);
    begun = true;
    layer_inside = true;
    layer_call = call;

    int level = required < MPI_THREAD_SERIALIZED ? required : MPI_THREAD_SERIALIZED;
    is_together = together_is_wanted();
    thread_level = level;
    int result = is_together ? together_start(argc, argv) : singleton_start(argc, argv, level, &thread_level);
    if (result != MPI_SUCCESS) layer_stop("the MPI did not start");
    if (is_together) transport_offer();
    if (thread_level > MPI_THREAD_SERIALIZED) thread_level = MPI_THREAD_SERIALIZED;
    if (provided) *provided = thread_level;
    main_thread = pthread_self();

    int32_t rank, size;
    replay_start(&rank, &size);
    files_start();
    comm_start(rank, size);
    transfer_start();
    ambient_align_clocks(&comm_world);
    /* That has heard from every rank. */
    if (is_together) replay_joined();

    int key;
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, after_last_callback, &key, NULL);
    PMPI_Comm_set_attr(LAST_TO_GO, key, NULL);
    PMPI_Comm_free_keyval(&key);

    layer_running = true;
    return layer_leave(MPI_SUCCESS);
}

EXPORT int MPI_Init(int *argc, char ***argv) { return begin("MPI_Init", argc, argv, MPI_THREAD_SINGLE, NULL); }
EXPORT_PROFILED(Init);

EXPORT int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    return begin("MPI_Init_thread", argc, argv, required, provided);
}
EXPORT_PROFILED(Init_thread);

static int finalize_real(void) {
    if (setjmp(out_of_finalize) == 0) return REAL(Finalize)();
    has_jumped = true;
    return MPI_SUCCESS;
}

EXPORT int MPI_Finalize(void) {
    if (has_jumped) layer_stop("MPI_Finalize was called a second time");
    if (!layer_enter("MPI_Finalize")) return REAL(Finalize)();
    layer_step_out();
    int result = finalize_real();
    if (layer_running) layer_stop("MPI_Finalize failed with error %d in an attribute's callback", result);
    replay_finish();
    layer_step_out();
    return result;
}
EXPORT_PROFILED(Finalize);

/* These three are not guarded, since MPI lets any thread call them at any time. */
EXPORT int MPI_Finalized(int *flag) {
    if (!has_jumped) return REAL(Finalized)(flag);
    *flag = true;
    return MPI_SUCCESS;
}
EXPORT_PROFILED(Finalized);

EXPORT int MPI_Query_thread(int *provided) {
    if (!layer_running) return REAL(Query_thread)(provided);
    *provided = thread_level;
    return MPI_SUCCESS;
}
EXPORT_PROFILED(Query_thread);

EXPORT int MPI_Is_thread_main(int *flag) {
    if (!layer_running) return REAL(Is_thread_main)(flag);
    *flag = pthread_equal(pthread_self(), main_thread) != 0;
    return MPI_SUCCESS;
}
EXPORT_PROFILED(Is_thread_main);
