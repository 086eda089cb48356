/* Uses a file in a way that no replay can follow. */
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "steps.h"

static void *append(void *path) {
    FILE *file = fopen(path, "a");
    CHECK(file && fputs("once\n", file) >= 0 && fclose(file) == 0);
    return NULL;
}

int main(int count, char **words) {
    MPI_Init(&count, &words);
    if (strcmp(words[1], "thread") == 0) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, append, "file") == 0 && pthread_join(thread, NULL) == 0);
    } else if (strcmp(words[1], "stdout") == 0) {
        CHECK(freopen("file", "a", stdout) && puts("once") >= 0 && fflush(stdout) == 0);
    } else if (strcmp(words[1], "mapping") == 0) {
        int fd = open("file", O_RDWR | O_CREAT, 0644);
        CHECK(ftruncate(fd, 5) == 0);
        memcpy(mmap(NULL, 5, PROT_WRITE, MAP_SHARED, fd, 0), "once\n", 5);
    } else if (strcmp(words[1], "input") == 0) {
        CHECK(fclose(fopen("file", "r")) == 0 && truncate("file", 0) == 0);
        append("file");
    } else {
        char name[32];
        sprintf(name, "%d", getpid());
        append(name);
        CHECK(rename(name, "file") == 0);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    append("later");
    meet(0, 1);
    MPI_Finalize();
}
