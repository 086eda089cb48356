/* Written against the first interface. Never change it. */
#include <millpond.h>
#include <stdio.h>
#include <string.h>

#define EXPECT(condition) \
    if (!(condition)) return fprintf(stderr, "line %d: %s\n", __LINE__, millpond_last_error()), 1

int main(void)
{
    millpond_store *store;
    millpond_stream *heat;
    millpond_table *atoms;
    millpond_file *file;
    double T[3][4], mass;
    int64_t shape[] = {3, 4}, step, size;
    char text[9];

    EXPECT(!millpond_open("out", "timeout=60s", &store));
    EXPECT(!millpond_stream_open(store, "heat", NULL, &heat));
    EXPECT(!millpond_protect(heat, "T", MILLPOND_F64, 2, shape, NULL, NULL, NULL, T));
    EXPECT(!millpond_resume(heat, &step) && step == 2 && T[2][1] == 209);
    EXPECT(!millpond_table_open(store, "atoms", NULL, &atoms));
    EXPECT(!millpond_table_get(atoms, "int64", &step, &mass, sizeof mass, &size) && mass == 20);
    EXPECT(!millpond_table_close(atoms));
    EXPECT(!millpond_file_open(store, "restart.2", "r", NULL, &file));
    EXPECT(!millpond_file_pread(file, text, sizeof text, 0, NULL) && !memcmp(text, "version 2", sizeof text));
    EXPECT(!millpond_file_close(file));
    for (int i = 0; i < 12; i++)
        T[i / 4][i % 4] += 100;
    EXPECT(!millpond_checkpoint(heat, 3) && !millpond_close(store));
    return 0;
}
