/* Starts the real MPI alone. It carries no message, so it needs no daemon, no network and no map of the hardware. */
#define _GNU_SOURCE
#include "singleton.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "layer.h"

/* Each gives way to a value that the user has set. */
static const struct {
    const char *name, *value;
} settings[] = {
    {"HWLOC_COMPONENTS", "no_os,stop"},
#ifdef OPEN_MPI
    {"OMPI_MCA_ess_singleton_isolated", "1"},
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "self"},
    {"OMPI_MCA_osc", "^ucx,rdma"},
    {"OMPI_MCA_coll", "basic,self,libnbc"},
    /* Singletons of Open MPI 4 would all use one folder, and remove it under each other. */
    {"OMPI_MCA_orte_create_session_dirs", "0"},
#else
    {"UCX_TLS", "self"},
#endif
};
enum { SETTINGS = sizeof settings / sizeof *settings };

#if defined(OMPI_MAJOR_VERSION) && OMPI_MAJOR_VERSION >= 5
static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

/* Open MPI 5 makes folders that a singleton never uses and does not remove, so it gets one that goes at once.
 * That is in the site's folder, which is removed even if this process is killed first. */
static int initialize(int *argc, char ***argv, int required, int *provided) {
    char folder[PATH_MAX], *former = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/mpi-XXXXXX", getenv("MILLPOND_REPLAY_SITE") ?: "/tmp");
    if (!mkdtemp(folder)) return REAL(Init_thread)(argc, argv, required, provided);
    former = former ? strdup(former) : NULL;
    setenv("TMPDIR", folder, 1);
    int result = REAL(Init_thread)(argc, argv, required, provided);
    if (former) setenv("TMPDIR", former, 1);
    else unsetenv("TMPDIR");
    free(former);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return result;
}
#elif defined(MPICH_NUMVERSION) && MPICH_NUMVERSION >= 50000000
/* MPICH 5 keeps a name for its shared memory until it finalizes, so each killed rank would leave one behind. */
static int initialize(int *argc, char ***argv, int required, int *provided) {
    TRY(REAL(Init_thread)(argc, argv, required, provided));
    char path[64];
    snprintf(path, sizeof path, "/dev/shm/mpich_shm_%x_0", (unsigned)getpid());
    unlink(path);
    return MPI_SUCCESS;
}
#else
#define initialize REAL(Init_thread)
#endif

int singleton_start(int *argc, char ***argv, int required, int *provided) {
    bool ours[SETTINGS];
    for (int i = 0; i < SETTINGS; i++) {
        ours[i] = !getenv(settings[i].name);
        if (ours[i]) setenv(settings[i].name, settings[i].value, 0);
    }
    int result = initialize(argc, argv, required, provided);
    /* The program and its children must not see them. */
    for (int i = 0; i < SETTINGS; i++)
        if (ours[i]) unsetenv(settings[i].name);
    TRY(result);

    int size;
    REAL(Comm_size)(MPI_COMM_WORLD, &size);
    if (size != 1) layer_stop("the MPI found its launcher: start the job with `millpond run --log-messages`");
    return MPI_SUCCESS;
}
