/* What Millpond uses: memory beyond the pool ("peak"), and resources over many steps ("flat"). */
#include <dirent.h>
#include <ftw.h>
#include <pthread.h>

#include "store.h"

enum { FLAT_STEPS = 10000, FLAT_ELEMENTS = 8192, STEPS_PER_DRAIN = 10, STEPS_PER_SAMPLE = 100 };

/* Resident memory other than shared memory, where the pool is, and page tables. */
static double own_bytes(void)
{
    char line[256];
    double total = 0, kib;
    FILE *status = fopen("/proc/self/status", "r");
    SYSTEM(status);
    while (fgets(line, sizeof line, status))
        if (sscanf(line, "RssAnon: %lf", &kib) == 1 || sscanf(line, "RssFile: %lf", &kib) == 1 ||
            sscanf(line, "VmPTE: %lf", &kib) == 1)
            total += kib * 1024;
    fclose(status);
    return total;
}

static double descriptors(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    SYSTEM(folder);
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count - 1;
}

static double walked_bytes;

static int add_file(const char *path, const struct stat *file, int kind, struct FTW *walk)
{
    (void)path, (void)walk;
    if (kind != FTW_NS)
        walked_bytes += file->st_blocks * 512.0;
    return 0;
}

/* A walk fails if a folder goes away under it. */
static double bytes_under(const char *path)
{
    int failed;
    do
        walked_bytes = 0;
    while ((failed = nftw(path, add_file, 16, FTW_PHYS)) && errno == ENOENT && access(path, F_OK) == 0);
    SYSTEM(!failed);
    return walked_bytes;
}

static atomic_int watching = 1;

static void *watch(void *peak)
{
    for (; watching; usleep(1000)) {
        double bytes = own_bytes();
        if (bytes > *(double *)peak)
            *(double *)peak = bytes;
    }
    return NULL;
}

static void peak(void)
{
    double *array = warm_array(), before = own_bytes(), highest = 0;
    pthread_t watcher;
    REQUIRE(pthread_create(&watcher, NULL, watch, &highest) == 0, "no thread");
    open_store("keep=2", ELEMENTS);
    for (int step = 0; step < 4; step++) {
        compute(array, ELEMENTS, step);
        finish_step(write_step(step, array, NULL), MILLPOND_DRAINED);
        compute(array, ELEMENTS, -1);
        read_back(step, array);
    }
    close_store();
    watching = 0;
    pthread_join(watcher, NULL);
    sample("bytes", highest - before);
}

static void flat(void)
{
    static double array[FLAT_ELEMENTS], copy[FLAT_ELEMENTS];
    double before = own_bytes();
    open_store("keep=2", FLAT_ELEMENTS);
    for (int step = 1; step <= FLAT_STEPS; step++) {
        compute(array, FLAT_ELEMENTS, step);
        int until = step % STEPS_PER_DRAIN ? MILLPOND_COMMITTED : MILLPOND_DRAINED;
        finish_step(write_step(step, array, NULL), until);
        read_back(step, copy);
        if (step % STEPS_PER_SAMPLE == 0) {
            barrier();
            sample("memory", own_bytes() - before);
            sample("descriptors", descriptors());
            sample("disk", bytes_under(directory));
            sample("buffer", bytes_under(getenv("MILLPOND_MEMORY_DIR")));
            barrier();
        }
    }
    close_store();
}

int main(int argc, char **argv)
{
    begin(argc, argv);
    if (is_mode("peak"))
        peak();
    else
        flat();
}
