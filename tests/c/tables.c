/* Each operation on a table, and its bad input. */
#include "check.h"

#include <math.h>

static millpond_store *store;
static millpond_table *t;
static millpond_record *r;
static millpond_scan *scan;

#define ID(number) "int64", &(int64_t){number}
#define REAL(number) "float64", &(double){number}
#define CELL(...) "(int32, int32)", (int32_t[]){__VA_ARGS__}
#define NONE NULL, NULL
#define GIVES(...) gives(sizeof AXES(__VA_ARGS__) / sizeof(int64_t), AXES(__VA_ARGS__))

static void begin(const char *options)
{
    OK(millpond_open("out", NULL, &store));
    OK(millpond_table_open(store, "t", options, &t));
}

static void end(void)
{
    OK(millpond_table_close(t));
    OK(millpond_close(store));
}

/* The key of `r`, which it closes, or -1 if there is none. */
static int64_t taken(void)
{
    int64_t key = -1;
    if (r)
        OK(millpond_record_key(r, "int64", &key));
    OK(millpond_record_close(r));
    return key;
}

/* Whether `scan`, which it closes, gives these keys. The list ends in -1. */
static int gives(int count, const int64_t *keys)
{
    int same = 1;
    for (int i = 0; i < count; i++) {
        OK(millpond_scan_next(scan, &r));
        same &= taken() == keys[i];
    }
    OK(millpond_scan_close(scan));
    return same;
}

/* With NULL, whether the record is absent. */
static int holds(millpond_table *table, int64_t key, const char *text)
{
    char value[16] = "";
    int64_t size;
    OK(millpond_table_get(table, "int64", &key, value, sizeof value - 1, &size));
    return text ? size == (int64_t)strlen(text) && !strcmp(value, text) : size == MILLPOND_ABSENT;
}

static int is_text(char *given, const char *expected)
{
    int same = !strcmp(given, expected);
    free(given);
    return same;
}

static void single_records(void)
{
    millpond_bytes old = {"old", 3}, absent = {NULL, MILLPOND_ABSENT}, empty = {NULL, 0};
    char value[4] = "...";
    int64_t size;
    begin("key=int64");
    CHECK(holds(t, 7, NULL));
    OK(millpond_table_put_with(t, ID(7), "old", 3, 0, NULL, &absent));
    FAILS(CONFLICT, "exists", millpond_table_put_with(t, ID(7), "x", 1, 0, NULL, &absent));
    FAILS(CONFLICT, "expected", millpond_table_put_with(t, ID(7), "x", 1, 0, NULL, &empty));
    OK(millpond_table_put_with(t, ID(7), "newer", 5, 0, NULL, &old));
    CHECK(holds(t, 7, "newer"));

    OK(millpond_table_get(t, "int32", &(int32_t){7}, NULL, 0, &size));
    CHECK(size == 5);
    size = 0;
    FAILS(INVALID, "has 5 bytes, and there is room for 3", millpond_table_get(t, ID(7), value, 3, &size));
    OK(millpond_table_find(t, ID(7), &r));
    FAILS(INVALID, "room for 4", millpond_record_value(r, value, 4, NULL));
    FAILS(INVALID, "scan of an index", millpond_record_index_key(r, "int64", &size));
    CHECK(taken() == 7 && size == 5 && !strcmp(value, "..."));

    OK(millpond_table_put(t, ID(7), NULL, 0));
    CHECK(holds(t, 7, ""));
    OK(millpond_table_delete(t, ID(7)));
    OK(millpond_table_delete(t, ID(7)));
    OK(millpond_table_find(t, ID(7), &r));
    CHECK(!r);
    end();
}

static void many_records(void)
{
    enum { N = 1000 };
    static int32_t keys[N];
    static double values[N][2], back[N][3];
    static int64_t sizes[N];
    char texts[3][4] = {"---", "---", "---"};
    for (int i = 0; i < N; i++)
        keys[i] = i * 7 % N, values[i][0] = i, values[i][1] = -i;
    begin("key=int64 engine=sqlite");
    OK(millpond_table_put_many(t, N, "int32", keys, values, sizeof *values, NULL, 0, NULL));
    OK(millpond_table_delete_many(t, N / 2, "int32", keys));
    OK(millpond_table_get_many(t, N, "int32", keys, back, sizeof *back, sizes));
    for (int i = 0; i < N; i++)
        CHECK(i < N / 2 ? sizes[i] == MILLPOND_ABSENT && !back[i][0]
                        : sizes[i] == 16 && back[i][0] == i && back[i][1] == -i && !back[i][2]);

    OK(millpond_table_put_many(t, 3, "int64", AXES(-1, -2, -3), "abbb", 0, AXES(1, 0, 3), 0, NULL));
    FAILS(INVALID, "room for 2", millpond_table_get_many(t, 3, "int64", AXES(-1, -2, -3), texts, 2, sizes));
    CHECK(sizes[0] == 1 && sizes[1] == 0 && sizes[2] == 3 && !strcmp(texts[0], "---"));
    OK(millpond_table_get_many(t, 3, "int64", AXES(-1, -2, -3), texts, 4, sizes));
    CHECK(!memcmp(texts, "a--\0---\0bbb", sizeof texts));

    OK(millpond_table_put_many(t, 0, "int64", NULL, NULL, 8, NULL, 0, NULL));
    OK(millpond_table_get_many(t, 0, "int64", NULL, NULL, 8, NULL));
    OK(millpond_table_delete_many(t, 0, "int64", NULL));
    end();
}

static void order_across_ranges(void)
{
    millpond_stats *stats;
    millpond_record *max;
    int64_t ranges, count;
    char *server, **names;
    OK(millpond_open("out", NULL, &store));
    OK(millpond_table_open_split(store, "t", "key=int64 range_size=1M servers=1", 2, "int64", AXES(25, 90),
                                 &t));
    OK(millpond_table_first(t, &r));
    CHECK(!r);
    OK(millpond_table_put_many(t, 5, "int64", AXES(30, 10, 50, 20, 40), "cbead", 1, NULL, 0, NULL));

    CHECK(!millpond_table_first(t, &r) && taken() == 10);
    CHECK(!millpond_table_last(t, &r) && taken() == 50);
    CHECK(!millpond_table_next(t, ID(20), &r) && taken() == 30);
    CHECK(!millpond_table_next(t, ID(50), &r) && taken() == -1);
    CHECK(!millpond_table_prev(t, ID(30), &r) && taken() == 20);
    CHECK(!millpond_table_floor(t, ID(30), &r) && taken() == 30);
    CHECK(!millpond_table_floor(t, ID(29), &r) && taken() == 20);
    CHECK(!millpond_table_floor(t, ID(9), &r) && taken() == -1);
    CHECK(!millpond_table_scan(t, NONE, NONE, NULL, &scan) && GIVES(10, 20, 30, 40, 50, -1, -1));
    CHECK(!millpond_table_scan(t, ID(20), ID(50), NULL, &scan) && GIVES(20, 30, 40, -1));
    CHECK(!millpond_table_scan(t, ID(20), ID(50), "reverse=true", &scan) && GIVES(40, 30, 20, -1));
    CHECK(!millpond_table_scan(t, NONE, ID(41), "reverse=true limit=2", &scan) && GIVES(40, 30, -1));
    CHECK(!millpond_table_scan(t, ID(40), ID(20), NULL, &scan) && GIVES(-1));

    OK(millpond_table_stats(t, &stats, &ranges));
    CHECK(ranges == 3);
    OK(millpond_stats_range(stats, 1, &server, &count, &r, &max));
    OK(millpond_server_info(store, server, NULL, NULL));
    free(server);
    FAILS(INVALID, "no value", millpond_record_value(r, NULL, 0, NULL));
    CHECK(count == 3 && taken() == 30 && (r = max, taken() == 50));
    CHECK(!millpond_stats_range(stats, 2, NULL, &count, &r, NULL) && !count && !r);
    FAILS(INVALID, "3 ranges", millpond_stats_range(stats, 3, NULL, NULL, NULL, NULL));
    OK(millpond_stats_close(stats));
    end();

    OK(millpond_open("out", "mode=r", &store));
    OK(millpond_tables(store, &names, &count));
    CHECK(count == 1 && !strcmp(names[0], "t"));
    free(names);
    OK(millpond_table_open(store, "t", NULL, &t));
    CHECK(!millpond_table_info(t, &server) && is_text(server, "int64") && holds(t, 50, "e"));
    CHECK(millpond_table_delete(t, ID(50)) != MILLPOND_OK);
    OK(millpond_table_stats(t, &stats, &ranges));
    CHECK(!millpond_stats_range(stats, 0, &server, &count, NULL, NULL) && !server && count == 5);
    OK(millpond_stats_close(stats));
    OK(millpond_table_scan(t, ID(40), NONE, NULL, &scan));
    OK(millpond_table_close(t));
    CHECK(GIVES(40, 50, -1));
    OK(millpond_close(store));
}

static void indexes(void)
{
    millpond_index_key one[] = {{"energy", REAL(0.5)}, {"name", "str", "argon"}};
    millpond_index_key many[] = {{"energy", "float32", (float[]){3, 1, 2}},
                                 {"name", "str", (const char *[]){"neon", "xenon", "helium"}}};
    int32_t cell[2];
    int64_t count;
    char *type, **names, value;
    int unique;
    begin("key=int64 index.energy=float64 unique.name=str");
    OK(millpond_table_put_many(t, 3, "int64", AXES(1, 2, 3), "abc", 1, NULL, 2, many));
    OK(millpond_table_put_with(t, ID(4), "d", 1, 2, one, NULL));
    FAILS(CONFLICT, "unique index \"name\"", millpond_table_put_with(t, ID(5), "e", 1, 2, one, NULL));
    CHECK(!millpond_index_scan(t, "energy", NONE, NONE, NULL, &scan) && GIVES(4, 2, 3, 1, -1));
    CHECK(!millpond_index_scan(t, "energy", REAL(1), REAL(3), "reverse=true", &scan) && GIVES(3, 2, -1));
    CHECK(!millpond_index_scan(t, "name", "str", "b", NONE, "limit=2", &scan) && GIVES(3, 1, -1));

    OK(millpond_table_add_index(t, "cell", "(int64, int64)", NULL));
    OK(millpond_table_add_index(t, "serial", "long double", "unique=true"));
    OK(millpond_index_add_many(t, "cell", 3, "int64", AXES(1, 2, 3), CELL(0, 0, 1, 9, 2, 1)));
    OK(millpond_index_add(t, "cell", ID(4), CELL(1, 1)));
    FAILS(NOT_FOUND, "no record 5", millpond_index_add(t, "cell", ID(5), CELL(1, 1)));
    CHECK(!millpond_index_box(t, "cell", CELL(0, 0), CELL(2, 2), &scan) && GIVES(1, 4, -1));
    OK(millpond_index_scan(t, "cell", "(int32)", &(int32_t){1}, CELL(2, 2), NULL, &scan));
    OK(millpond_scan_next(scan, &r));
    OK(millpond_record_index_key(r, "(int32, int32)", cell));
    OK(millpond_record_value(r, &value, 1, NULL));
    CHECK(taken() == 4 && cell[0] == 1 && cell[1] == 1 && value == 'd' && GIVES(2, 3, -1));

    OK(millpond_table_put(t, ID(2), "B", 1));
    CHECK(!millpond_index_scan(t, "energy", NONE, NONE, NULL, &scan) && GIVES(4, 3, 1, -1));
    OK(millpond_table_indexes(t, &names, &count));
    CHECK(count == 4 && !strcmp(names[0], "energy") && !strcmp(names[3], "serial"));
    free(names);
    CHECK(!millpond_index_info(t, "serial", &type, &unique) && is_text(type, "float128") && unique);
    CHECK(!millpond_index_info(t, "cell", NULL, &unique) && !unique);
    end();
}

static void transactions(void)
{
    millpond_transaction *tx;
    millpond_table *inside;
    millpond_stream *stream;
    millpond_writer *w;
    begin("key=int64");
    OK(millpond_stream_open(store, "s", NULL, &stream));
    OK(millpond_table_put(t, ID(1), "old", 3));
    /* Step 0 is aborted, step 1 meets a rival, and step 2 commits. */
    for (int step = 0; step < 3; step++) {
        OK(millpond_transaction_begin(store, NULL, NULL, &tx));
        OK(millpond_transaction_table(tx, t, &inside));
        OK(millpond_transaction_write(tx, stream, step, &w));
        OK(millpond_writer_close(w));
        CHECK(holds(inside, 1, step < 2 ? "old" : "rival"));
        OK(millpond_table_put(inside, ID(2), "new", 3));
        CHECK(holds(inside, 2, "new") && holds(t, 2, NULL));
        FAILS(INVALID, "scan the table", millpond_table_first(inside, &r));
        if (step == 0) {
            OK(millpond_transaction_abort(tx, NULL));
        } else if (step == 1) {
            OK(millpond_table_put(t, ID(1), "rival", 5));
            FAILS(CONFLICT, "has changed", millpond_transaction_commit(tx));
        } else {
            OK(millpond_transaction_commit(tx));
            OK(millpond_transaction_wait(tx, MILLPOND_COMMITTED, MILLPOND_NO_TIMEOUT));
        }
        OK(millpond_transaction_close(tx));
        FAILS(INVALID, "has ended", millpond_table_delete(inside, ID(1)));
        OK(millpond_table_close(inside));
    }
    CHECK(holds(t, 2, "new") && has_steps(stream, 1, AXES(2)));
    end();
}

static void bad_input(void)
{
    millpond_table *other;
    millpond_index_key nan = {"energy", "float64", (double[]){NAN, 1}}, misspelt = {"enregy", REAL(1)};
    millpond_index_key late_nan = {"energy", "float64", (double[]){1, NAN}};
    millpond_index_key keyless = {"energy", "float64", NULL};
    int64_t size, over = (64 << 20) + 1;
    char value[8], **names;
    begin("key=int32 index.energy=float64");
    OK(millpond_table_put(t, ID(1), "kept", 4));

    FAILS(NOT_FOUND, "give a key type", millpond_table_open(store, "u", NULL, &other));
    FAILS(INVALID, "type int32, not str", millpond_table_open(store, "t", "key=str", &other));
    FAILS(INVALID, "no key type", millpond_table_open(store, "u", "key=double", &other));
    FAILS(INVALID, "no key type", millpond_table_open(store, "u", "key='(int32,)'", &other));
    FAILS(INVALID, "did you mean \"engine\"", millpond_table_open(store, "u", "key=str egnine=redb", &other));
    FAILS(INVALID, "no engine", millpond_table_open(store, "u", "key=str engine=x", &other));
    FAILS(INVALID, "a size", millpond_table_open(store, "u", "key=str range_size=5%", &other));
    FAILS(INVALID, "one server", millpond_table_open(store, "u", "key=str servers=0", &other));
    FAILS(INVALID, "ascend",
          millpond_table_open_split(store, "u", "key=int64", 2, "int64", AXES(2, 1), &other));
    CHECK(!other);
    FAILS(INVALID, "not unique", millpond_table_add_index(t, "energy", "float64", "unique=true"));

    FAILS(INVALID, "`type` is NULL", millpond_table_put(t, NULL, &size, "x", 1));
    FAILS(INVALID, "no key type", millpond_table_put(t, "int", &(int){1}, "x", 1));
    FAILS(INVALID, "no key type", millpond_table_put(t, "str[0]", "", "x", 1));
    FAILS(INVALID, "`key` is NULL", millpond_table_put(t, "int32", NULL, "x", 1));
    FAILS(INVALID, "`value` is NULL", millpond_table_put(t, ID(1), NULL, 1));
    FAILS(INVALID, "not of type int32", millpond_table_put(t, REAL(1), "x", 1));
    FAILS(INVALID, "not of type int32", millpond_table_delete(t, CELL(1, 1)));
    FAILS(INVALID, "does not fit int32", millpond_table_put(t, ID(INT64_MAX), "x", 1));
    FAILS(INVALID, "negative", millpond_table_put(t, ID(1), "x", -1));
    FAILS(INVALID, "limit of a value", millpond_table_put(t, ID(1), "x", over));
    FAILS(INVALID, "NaN", millpond_table_put_with(t, ID(1), "x", 1, 1, &nan, NULL));
    FAILS(NOT_FOUND, "did you mean \"energy\"",
          millpond_table_put_with(t, ID(1), "x", 1, 1, &misspelt, NULL));
    FAILS(INVALID, "`index_keys` is NULL", millpond_table_put_with(t, ID(1), "x", 1, 1, NULL, NULL));
    FAILS(INVALID, "`index_keys` is NULL", millpond_table_put_with(t, ID(1), "x", 1, 1, &keyless, NULL));
    FAILS(INVALID, "negative", millpond_table_put_with(t, ID(1), "x", 1, 0, NULL, &(millpond_bytes){"", -2}));

    FAILS(INVALID, "NaN", millpond_table_put_many(t, 2, "int64", AXES(1, 2), "xy", 1, NULL, 1, &late_nan));
    FAILS(INVALID, "limit of a value",
          millpond_table_put_many(t, 2, "int64", AXES(1, 2), "x", 0, AXES(1, over), 0, NULL));
    FAILS(INVALID, "`values` is NULL", millpond_table_put_many(t, 1, ID(1), NULL, 1, NULL, 0, NULL));
    FAILS(INVALID, "does not fit", millpond_table_delete_many(t, 2, "int64", AXES(1, INT64_MIN)));
    FAILS(INVALID, "negative", millpond_table_delete_many(t, -1, ID(1)));
    FAILS(INVALID, "any memory", millpond_table_delete_many(t, INT64_MAX, ID(1)));
    FAILS(INVALID, "`size` is NULL", millpond_table_get(t, ID(1), value, 8, NULL));
    FAILS(INVALID, "`value` is NULL", millpond_table_get(t, ID(1), NULL, 8, &size));
    FAILS(INVALID, "negative", millpond_table_get(t, ID(1), value, -1, &size));
    FAILS(INVALID, "`sizes` is NULL", millpond_table_get_many(t, 1, ID(1), value, 8, NULL));
    FAILS(INVALID, "did you mean \"limit\"", millpond_table_scan(t, NONE, NONE, "limt=1", &scan));
    FAILS(INVALID, "in range", millpond_table_scan(t, NONE, NONE, "limit=-1", &scan));
    FAILS(INVALID, "NaN", millpond_index_scan(t, "energy", REAL(NAN), NONE, NULL, &scan));
    FAILS(INVALID, "`high` is NULL", millpond_index_box(t, "energy", REAL(0), "float64", NULL, &scan));
    CHECK(!scan);

    CHECK(holds(t, 1, "kept") && !millpond_table_scan(t, NONE, NONE, NULL, &scan) && GIVES(1, -1));
    CHECK(!millpond_tables(store, &names, &size) && size == 1);
    free(names);
    OK(millpond_close(store));
    CHECK(millpond_table_put(t, ID(1), "x", 1) != MILLPOND_OK);
    OK(millpond_table_close(t));
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    SCENARIO(single_records)
    SCENARIO(many_records)
    SCENARIO(order_across_ranges)
    SCENARIO(indexes)
    SCENARIO(transactions)
    SCENARIO(bad_input)
    return 2;
}
