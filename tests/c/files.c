/* Files, in one process. */
#include "check.h"

#include <sys/stat.h>
#include <time.h>

static int holds(millpond_store *store, const char *name, const char *expected, int64_t size)
{
    millpond_file *f;
    char found[64];
    int64_t count;
    OK(millpond_file_open(store, name, "r", NULL, &f));
    OK(millpond_file_pread(f, found, sizeof found, 0, &count));
    OK(millpond_file_close(f));
    return count == size && !memcmp(found, expected, size);
}

static int exists(millpond_store *store, const char *name)
{
    int64_t size;
    OK(millpond_file_info(store, name, &size, NULL, NULL, NULL, NULL));
    return size != MILLPOND_ABSENT;
}

static void save(millpond_store *store, const char *name, const char *text)
{
    millpond_file *f;
    OK(millpond_file_open(store, name, "w", "drain=lazy", &f));
    OK(millpond_file_pwrite(f, text, strlen(text), 0));
    OK(millpond_file_close(f));
}

static void offsets(void)
{
    millpond_store *store;
    millpond_file *f;
    struct stat drained;
    char two[2];
    int64_t size;
    int permissions, buffered, writing;
    double modified;
    umask(022);
    OK(millpond_open("out", NULL, &store));
    OK(millpond_file_open(store, "f", "w+", "whole=true drain=lazy permissions=660", &f));
    OK(millpond_file_pwrite(f, "far", 3, INT64_C(5) << 30));
    OK(millpond_file_pread(f, two, 2, (INT64_C(5) << 30) + 1, NULL));
    CHECK(!memcmp(two, "ar", 2));
    OK(millpond_file_pwrite(f, "abcdef", 6, 2));
    OK(millpond_file_pwrite(f, "X", 1, 3));
    OK(millpond_file_pwrite(f, NULL, 0, 0));
    OK(millpond_file_truncate(f, 5));
    OK(millpond_file_truncate(f, 7));
    OK(millpond_file_size(f, &size));
    OK(millpond_file_sync(f));
    OK(millpond_file_info(store, "f", NULL, NULL, NULL, NULL, &writing));
    CHECK(size == 7 && writing);
    OK(millpond_file_close(f));
    OK(millpond_file_info(store, "f", &size, &permissions, &modified, &buffered, &writing));
    CHECK(size == 7 && permissions == 0640 && buffered && !writing && labs((long)modified - time(NULL)) < 100);
    CHECK(stat("out/f", &drained) && holds(store, "f", "\0\0aXc\0\0", 7));

    OK(millpond_file_open(store, "f", "ab", NULL, &f));
    OK(millpond_file_append(f, "end", 3));
    OK(millpond_file_close(f));
    OK(millpond_close(store));
    CHECK(!stat("out/f", &drained) && (drained.st_mode & 0777) == 0640);
    OK(millpond_open("out", "mode=r", &store));
    CHECK(holds(store, "f", "\0\0aXc\0\0end", 10));
    OK(millpond_close(store));
}

static void names(void)
{
    millpond_store *store;
    char **list;
    int64_t count;
    OK(millpond_open("out", NULL, &store));
    CHECK(!mkdir("out/sub", 0777));
    save(store, "sub/\xff", "not UTF-8");
    save(store, "sub/gone", "gone");
    save(store, "sub/a", "old");
    save(store, "tmp", "new");
    OK(millpond_rename_file(store, "tmp", "sub/a"));
    OK(millpond_remove_file(store, "sub/gone"));
    OK(millpond_files(store, "sub", &list, &count));
    CHECK(count == 2 && !strcmp(list[0], "a") && !strcmp(list[1], "\xff") && !list[2]);
    free(list);
    CHECK(holds(store, "sub/a", "new", 3) && !exists(store, "tmp"));
    save(store, "a", "");
    OK(millpond_files(store, NULL, &list, &count));
    CHECK(count > 0 && !strcmp(list[0], "a"));
    free(list);
    OK(millpond_close(store));
}

static void transactions(void)
{
    millpond_store *store;
    millpond_transaction *tx;
    millpond_file *f;
    OK(millpond_open("out", NULL, &store));
    save(store, "f", "earlier");
    for (int commits = 0; commits < 2; commits++) {
        OK(millpond_transaction_begin(store, NULL, NULL, &tx));
        OK(millpond_transaction_file(tx, "f", &f));
        OK(millpond_file_pwrite(f, "new", 3, 0));
        OK(millpond_file_close(f));
        CHECK(holds(store, "f", "earlier", 7));
        OK(commits ? millpond_transaction_commit(tx) : millpond_transaction_abort(tx, NULL));
        CHECK(millpond_transaction_wait(tx, MILLPOND_COMMITTED, 60) == (commits ? 0 : MILLPOND_ERR_ABORTED));
        OK(millpond_transaction_close(tx));
    }
    CHECK(holds(store, "f", "new", 3));
    OK(millpond_close(store));
}

static void abandoning(void)
{
    millpond_store *store;
    millpond_file *f;
    OK(millpond_open("out", NULL, &store));
    save(store, "f", "earlier");
    OK(millpond_file_open(store, "f", "w", NULL, &f));
    OK(millpond_file_pwrite(f, "half", 4, 0));
    OK(millpond_file_abandon(f));
    CHECK(holds(store, "f", "earlier", 7));
    OK(millpond_close(store));
}

static void bad_input(void)
{
    millpond_store *store;
    millpond_file *f;
    char room[8];
    OK(millpond_open("out", NULL, &store));
    save(store, "f", "data");
    FAILS(NOT_FOUND, "absent", millpond_file_open(store, "absent", "r", NULL, &f));
    CHECK(!f);
    FAILS(EXISTS, "f", millpond_file_open(store, "f", "x", NULL, &f));
    FAILS(INVALID, "../f", millpond_file_open(store, "../f", "w", NULL, &f));
    FAILS(INVALID, "`name` is NULL", millpond_file_open(store, NULL, "w", NULL, &f));
    FAILS(INVALID, "`mode` is NULL", millpond_file_open(store, "f", NULL, NULL, &f));
    FAILS(INVALID, "rw", millpond_file_open(store, "f", "rw", NULL, &f));
    FAILS(INVALID, "did you mean \"whole\"", millpond_file_open(store, "f", "w", "hole=true", &f));
    FAILS(INVALID, "octal", millpond_file_open(store, "f", "w", "permissions=688", &f));
    FAILS(INVALID, "lazy", millpond_file_open(store, "f", "w", "drain=never", &f));
    FAILS(NOT_FOUND, "absent", millpond_rename_file(store, "absent", "f"));
    FAILS(NOT_FOUND, "absent", millpond_remove_file(store, "absent"));

    OK(millpond_file_open(store, "f", "r+", NULL, &f));
    FAILS(INVALID, "`offset` is -1", millpond_file_pwrite(f, "x", 1, -1));
    FAILS(INVALID, "`size` is -1", millpond_file_pread(f, room, -1, 0, NULL));
    FAILS(INVALID, "`size` is -1", millpond_file_truncate(f, -1));
    FAILS(INVALID, "`data` is NULL", millpond_file_pwrite(f, NULL, 1, 0));
    FAILS(INVALID, "`data` is NULL", millpond_file_pread(f, NULL, 1, 0, NULL));
    FAILS(INVALID, "has 3 bytes from offset 1, not the 8", millpond_file_pread(f, room, 8, 1, NULL));
    OK(millpond_file_close(f));
    OK(millpond_file_open(store, "f", "r", NULL, &f));
    FAILS(INVALID, "write", millpond_file_pwrite(f, "x", 1, 0));
    CHECK(holds(store, "f", "data", 4));
    OK(millpond_close(store));
    OK(millpond_file_close(f));
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    SCENARIO(offsets)
    SCENARIO(names)
    SCENARIO(transactions)
    SCENARIO(bad_input)
    CHECK(!strcmp(argv[1], "abandoning"));
    abandoning();
}
