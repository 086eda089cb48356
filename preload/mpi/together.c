/* Starts the real MPI with the other ranks, on a transport over which the living go on when one of them is killed. */
#define _GNU_SOURCE
#include "together.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "layer.h"
#ifdef OPEN_MPI
#pragma GCC visibility push(default)
#include <mpi-ext.h>
#pragma GCC visibility pop
#endif

/* The supervisor gives each of the launcher's variables with this before its name. */
#define WANTED "MILLPOND_REPLAY_TOGETHER"
#define HIDDEN WANTED "_"

/* What has passed the kill test. A user's value must be one of the two, if there are two. */
static const struct {
    const char *name, *value, *synonym;
} settings[] = {
#ifdef OPEN_MPI
    {"OMPI_MCA_pml", "ob1", "ob1"},
    {"OMPI_MCA_btl", "self,tcp", "tcp,self"},
#if OMPI_MAJOR_VERSION >= 5
    /* Without it, a connection that breaks aborts the survivor. */
    {"OMPI_MCA_mpi_ft_enable", "1", "true"},
#endif
    /* These would only take time to look for networks. */
    {"OMPI_MCA_osc", "^ucx,rdma", NULL},
    {"OMPI_MCA_coll", "^ucc,hcoll,han,sm", NULL},
#else
    /* No shared memory of MPICH's own. */
    {"MPIR_CVAR_NOLOCAL", "1", "true"},
    {"UCX_TLS", "self,tcp", "tcp,self"},
    {"FI_PROVIDER", "tcp", "tcp"},
#endif
};
enum { SETTINGS = sizeof settings / sizeof *settings };

static bool is_tested_mpi(void) {
#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION == 5 && defined(OMPI_HAVE_MPI_EXT_FTMPI)
    return true;
#elif defined(OPEN_MPI)
    return OMPI_MAJOR_VERSION == 4;
#elif defined(MPICH_NUMVERSION)
    static char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length, major = MPICH_NUMVERSION / 10000000;
    PMPI_Get_library_version(version, &length);
    if (strncmp(version, "MPICH Version", strlen("MPICH Version")) != 0) return false;
    return (major == 4 && strstr(version, "ch4:ucx")) || (major == 5 && strstr(version, "ch4:"));
#else
    return false;
#endif
}

bool together_is_wanted(void) { return getenv(WANTED) != NULL; }

/* The names of the variables that are set only for MPI_Init. */
static char **lent;
static int lent_count;

static void lend(const char *name, size_t length, const char *value) {
    char *copy = memcpy(layer_allocate(length + 1), name, length);
    copy[length] = '\0';
    if (getenv(copy)) {
        free(copy);
    } else {
        setenv(copy, value, 0);
        lent[lent_count++] = copy;
    }
}

static void lend_variables(void) {
    int count = 0;
    while (environ[count]) count++;
    lent = layer_allocate((size_t)(count + SETTINGS + 1) * sizeof *lent);
#ifdef OPEN_MPI
    /* The engine paces its own waits, and tests after each send. This comes first, so it overrides the launcher's. */
    const char *yield = "OMPI_MCA_mpi_yield_when_idle";
    lend(yield, strlen(yield), "0");
#endif
    /* New variables go to the end, so the first ones keep their places. */
    for (int i = 0; i < count; i++) {
        const char *entry = environ[i], *sign = strchr(entry, '=');
        if (sign && strncmp(entry, HIDDEN, strlen(HIDDEN)) == 0)
            lend(entry + strlen(HIDDEN), (size_t)(sign - entry) - strlen(HIDDEN), sign + 1);
    }
    for (int i = 0; i < SETTINGS; i++) {
        const char *name = settings[i].name, *given = getenv(name);
        if (given && settings[i].synonym && strcmp(given, settings[i].value) && strcmp(given, settings[i].synonym))
            layer_stop("with %s=%s the MPI is not known to survive a rank's death: unset it, make it %s, or run "
                       "without --mpi-transport", name, given, settings[i].value);
        lend(name, strlen(name), settings[i].value);
    }
}

static void take_back_variables(void) {
    while (lent_count) {
        unsetenv(lent[--lent_count]);
        free(lent[lent_count]);
    }
    free(lent);
}

/* MPICH 5 keeps a name for each rank's shared memory until the end of an MPI_Finalize that never comes. */
static void unlink_shared_memory(void) {
#ifdef MPICH_NUMVERSION
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return;
    for (char line[512], *path; fgets(line, sizeof line, maps);)
        if ((path = strstr(line, " /dev/shm/mpich_shm_"))) {
            path[strcspn(path, "\n")] = '\0';
            unlink(path + 1);
        }
    fclose(maps);
#endif
}

int together_start(int *argc, char ***argv) {
    if (!is_tested_mpi())
        layer_stop("this MPI is not known to survive a rank's death: run without --mpi-transport, or use Open MPI 4, "
                   "Open MPI 5 with its fault tolerance, MPICH 4 with ch4:ucx, or MPICH 5 with ch4");
    lend_variables();
    /* The engine's sending thread calls it while the program's is in a call that the layer does not see. */
    int provided, result = REAL(Init_thread)(argc, argv, MPI_THREAD_MULTIPLE, &provided);
    take_back_variables();
    TRY(result);
    unlink_shared_memory();
    if (provided != MPI_THREAD_MULTIPLE) layer_stop("--mpi-transport needs an MPI that has MPI_THREAD_MULTIPLE");
    return MPI_SUCCESS;
}
