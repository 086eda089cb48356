/* MPI's clock, and the node's name, which changes when a rank restarts on another. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "ambient.h"
#include "collective.h"
#include "layer.h"

/* MPI_Wtime counts from this time of day, the job's start, since a double holds the date only to 240 ns. */
static int64_t origin_ns;

/* The time of day as it would be had nobody set the clock since this process began. */
static int64_t steady_day_ns(void) {
    static int64_t boot_ns, lead_ns;
    if (!boot_ns) boot_ns = ambient_real_ns(CLOCK_REALTIME) - ambient_real_ns(CLOCK_MONOTONIC);
    int64_t now_ns = ambient_steady(AMBIENT_WTIME, boot_ns + ambient_real_ns(CLOCK_MONOTONIC), &lead_ns);
    if (!origin_ns) origin_ns = now_ns;
    return now_ns;
}

void ambient_align_clocks(struct comm *world) {
    steady_day_ns();
    int64_t *origins_ns = layer_allocate(world->size * sizeof *origins_ns);
    coll_allgather_bytes(world, &origin_ns, origins_ns, sizeof origin_ns);
    /* With the earliest, no rank's clock goes back. */
    for (int rank = 0; rank < world->size; rank++)
        if (origins_ns[rank] < origin_ns) origin_ns = origins_ns[rank];
    free(origins_ns);
}

EXPORT double MPI_Wtime(void) {
    if (layer_inside) return REAL(Wtime)();
    int64_t now_ns = steady_day_ns();
    return (double)(now_ns - origin_ns) / NS_PER_SECOND;
}
EXPORT_PROFILED(Wtime);

INTERPOSE(int, uname, struct utsname *names) {
    int result = NEXT(uname)(names);
    if (result == 0 && BY_PROGRAM()) ambient_log(AMBIENT_HOST, names->nodename, sizeof names->nodename);
    return result;
}

INTERPOSE(int, gethostname, char *name, size_t capacity) {
    if (!BY_PROGRAM()) return NEXT(gethostname)(name, capacity);
    char whole[sizeof((struct utsname *)0)->nodename] = "";
    NEXT(gethostname)(whole, sizeof whole - 1);
    ambient_log(AMBIENT_HOST, whole, sizeof whole);
    size_t bytes = strlen(whole) + 1;
    memcpy(name, whole, bytes < capacity ? bytes : capacity);
    if (bytes <= capacity) return 0;
    errno = ENAMETOOLONG;
    return -1;
}

EXPORT int MPI_Get_processor_name(char *name, int *length) {
    if (layer_inside || !name || !length) return REAL(Get_processor_name)(name, length);
    char whole[MPI_MAX_PROCESSOR_NAME] = "";
    int result = REAL(Get_processor_name)(whole, length);
    ambient_log(AMBIENT_HOST, whole, sizeof whole);
    *length = (int)strlen(strcpy(name, whole));
    return result;
}
EXPORT_PROFILED(Get_processor_name);
