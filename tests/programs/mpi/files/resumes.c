/* Has files open across checkpoints. It asks the engine for these as the store's library does, and keeps them under
 * /dev/shm, where calls are not logged. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

#include "steps.h"

static char path[4096], snapshot[1 << 16];

static void checkpoint(int step) {
    const void *(*take)(uint64_t *) = dlsym(RTLD_DEFAULT, "replay_snapshot");
    uint64_t bytes;
    const void *taken = take ? take(&bytes) : NULL;
    if (!taken) return;
    FILE *file = fopen(path, "w");
    CHECK(fwrite(&step, sizeof step, 1, file) && fwrite(taken, bytes, 1, file) && fclose(file) == 0);
}

static int resume(void) {
    void (*resuming)(void) = dlsym(RTLD_DEFAULT, "replay_resuming");
    void (*restore)(const void *, uint64_t) = dlsym(RTLD_DEFAULT, "replay_restore");
    if (!resuming) return 0;
    resuming();
    FILE *file = fopen(path, "r");
    int step = 0;
    if (!file) return 0;
    CHECK(fread(&step, sizeof step, 1, file));
    restore(snapshot, fread(snapshot, 1, sizeof snapshot, file));
    fclose(file);
    printf("resumed:%d\n", step);
    fflush(stdout);
    return step;
}

static FILE *own(const char *stem, int rank, const char *mode) {
    char name[64];
    sprintf(name, "%s.%d", stem, rank);
    FILE *file = fopen(name, mode);
    CHECK(file);
    return file;
}

int main(int count, char **words) {
    static int field[50000];
    int rank, steps = atoi(words[1]);
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    snprintf(path, sizeof path, "%s/checkpoint.%d", getenv("CHECKPOINTS") ?: ".", rank);

    FILE *input = own("input", rank, "w");
    for (int step = 1; step <= steps; step++) fprintf(input, "%d\n", 7 * step);
    fclose(input);
    input = own("input", rank, "r");
    FILE *before = own("before", rank, "w"), *appended = own("appended", rank, "a");
    fputs("header\n", before);

    int step = resume();
    FILE *after = own("after", rank, step ? "a" : "w");
    while (++step <= steps) {
        CHECK(fscanf(input, "%d", field) == 1 && fwrite(field, sizeof field, 1, after));
        fprintf(before, "%d at %ld\n", *field, ftell(before));
        fprintf(appended, "%d\n", step);
        if (step % 2 == 0) fflush(NULL);
        meet(rank, step);
        if (step % 3 == 0) checkpoint(step);
    }
    MPI_Finalize();
}
