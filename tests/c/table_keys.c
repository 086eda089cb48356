/* Every type of key keeps its order and its value. The Fortran tests read what `orders` leaves. */
#include "check.h"

#include <float.h>
#include <math.h>

static millpond_store *store;
static millpond_table *t;
static millpond_record *r;

typedef struct { char name[6]; long double mass; int32_t charge; } ion;

static void open_table(const char *name, const char *type)
{
    char options[64];
    snprintf(options, sizeof options, "key='%s'", type);
    OK(millpond_table_close(t));
    OK(millpond_table_open(store, name, options, &t));
}

/* Puts ascending keys from the last down, each with its place as the value, and scans them into `key`. */
#define ORDERS(name, type, T, same, ...)                                                        \
    do {                                                                                        \
        T keys[] = {__VA_ARGS__}, key;                                                          \
        int32_t count = sizeof keys / sizeof *keys, i, place;                                   \
        millpond_scan *scan;                                                                    \
        open_table(name, type);                                                                 \
        for (i = count - 1; i >= 0; i--)                                                        \
            OK(millpond_table_put_many(t, 1, type, &keys[i], &i, sizeof i, NULL, 0, NULL));     \
        OK(millpond_table_scan(t, NULL, NULL, NULL, NULL, NULL, &scan));                        \
        for (i = 0; !millpond_scan_next(scan, &r) && r; i++) {                                  \
            OK(millpond_record_key(r, type, &key));                                             \
            OK(millpond_record_value(r, &place, sizeof place, NULL));                           \
            CHECK(i < count && place == i && (same));                                           \
            OK(millpond_record_close(r));                                                       \
        }                                                                                       \
        CHECK(i == count);                                                                      \
        OK(millpond_scan_close(scan));                                                          \
    } while (0)
#define NUMBERS(type, T, ...) ORDERS(type, type, T, key == keys[i], __VA_ARGS__)

static void orders(void)
{
    typedef const char *text;
    typedef struct { int32_t level; const char *name; millpond_bytes hash; } mixed;
    OK(millpond_open("out", NULL, &store));
    NUMBERS("int32", int32_t, INT32_MIN, -256, -1, 0, 1, 256, INT32_MAX);
    NUMBERS("int64", int64_t, INT64_MIN, -1, 0, 255, 256, INT64_MAX);
    NUMBERS("uint32", uint32_t, 0, 255, 256, 1u << 31, UINT32_MAX);
    NUMBERS("uint64", uint64_t, 0, 256, INT64_MAX, 1ull << 63, UINT64_MAX);
    NUMBERS("float32", float, -INFINITY, -FLT_MAX, -0.1f, 0, FLT_MIN / 2, 0.1f, FLT_MAX, INFINITY);
    NUMBERS("float64", double, -INFINITY, -2, -DBL_MIN, 0, DBL_MIN * DBL_EPSILON, 0.1, DBL_MAX, INFINITY);
    NUMBERS("long double", long double, -INFINITY, -LDBL_MAX, -1.5L, -LDBL_MIN, 0, LDBL_MIN * LDBL_EPSILON,
            LDBL_MIN / 2, LDBL_MIN, 1, 1 + LDBL_EPSILON, LDBL_MAX, INFINITY);
    ORDERS("str", "str", text, !strcmp(key, keys[i]), "", "A", "a", "ab", "b", "\xc3\xa9");
    ORDERS("bytes", "bytes", millpond_bytes,
           key.size == keys[i].size && !memcmp(key.data, keys[i].data, key.size),
           {"", 0}, {"\0", 1}, {"\0\0", 2}, {"\0\xff", 2}, {"\1", 1}, {"\xff", 1});
    ORDERS("ions", "(str[6], long double, int32)", ion,
           !strcmp(key.name, keys[i].name) && key.mass == keys[i].mass && key.charge == keys[i].charge,
           {"argon", 36, 2}, {"argon", 40, -1}, {"argon", 40, 1}, {"neon", 20, 0});
    ORDERS("mixed", "(int32, str, bytes)", mixed,
           key.level == keys[i].level && !strcmp(key.name, keys[i].name) &&
               key.hash.size == keys[i].hash.size,
           {-1, "z", {"", 0}}, {0, "a", {"\xff", 1}}, {0, "aa", {"\0\0", 2}});
    OK(millpond_table_close(t));
    OK(millpond_close(store));
}

/* Makes `r` the record of this key, in a new table of that type. */
static void record_of(const char *table_type, const char *type, const void *key)
{
    static char name[] = "a";
    open_table(name, table_type);
    name[0]++;
    OK(millpond_table_put(t, type, key, NULL, 0));
    OK(millpond_record_close(r));
    OK(millpond_table_find(t, type, key, &r));
    CHECK(r != NULL);
}

static void conversions(void)
{
    /* 1 + 2^-112 in binary128, on a little-endian machine. */
    uint64_t fine[2] = {1, 0x3fffull << 48}, quad[2];
    static char long_text[4098];
    long double wide = 0;
    double real = 0;
    float narrow = 0;
    int32_t pair[2] = {0, 0};
    char chars[6] = "-----";
    const char *text;
    millpond_bytes bytes;
    OK(millpond_open("out", NULL, &store));

    record_of("float128", "long double", &(long double){-1.5L});
    CHECK(!millpond_record_key(r, "float128", quad) && !quad[0] && quad[1] == 0xbfff8ull << 44);
    FAILS(INVALID, "NaN", millpond_table_put(t, "long double", &(long double){NAN}, NULL, 0));
    record_of("float128", "float128", fine);
    if (LDBL_MANT_DIG < 113)
        FAILS(INVALID, "more digits", millpond_record_key(r, "long double", &wide));

    record_of("float64", "float64", &(double){0.1});
    CHECK(!millpond_record_key(r, "long double", &wide) && wide == (long double)(double)0.1);
    FAILS(INVALID, "does not fit float32", millpond_record_key(r, "float32", &narrow));
    FAILS(INVALID, "not of type int32", millpond_record_key(r, "int32", pair));
    FAILS(INVALID, "`key` is NULL", millpond_record_key(r, "float64", NULL));
    FAILS(INVALID, "NaN", millpond_table_put(t, "float64", &(double){NAN}, NULL, 0));
    record_of("float64", "int32", &(int32_t){2});
    CHECK(!millpond_record_key(r, "float64", &real) && real == 2 && !narrow);

    record_of("(int64, int64)", "(int64, int64)", AXES(5, INT64_MAX));
    FAILS(INVALID, "does not fit int32", millpond_record_key(r, "(int32, int32)", pair));
    FAILS(INVALID, "not of type (int32)", millpond_record_key(r, "(int32)", pair));
    FAILS(INVALID, "not of type int32", millpond_record_key(r, "int32", pair));
    FAILS(INVALID, "too few fields", millpond_record_key(r, "2:int32", pair));
    CHECK(!pair[0] && !millpond_record_key(r, "0:int32", pair) && pair[0] == 5 && !pair[1]);

    record_of("str", "str[5]", "argon, with no NUL after it");
    FAILS(INVALID, "need 6 bytes", millpond_record_key(r, "str[5]", chars));
    CHECK(!strcmp(chars, "-----") && !millpond_record_key(r, "str[6]", chars) && !strcmp(chars, "argon"));
    CHECK(!millpond_record_key(r, "bytes", &bytes) && bytes.size == 5);
    memset(long_text, 'x', 4097);
    FAILS(INVALID, "limit of a key is 4096", millpond_table_put(t, "str", long_text, NULL, 0));
    OK(millpond_table_put(t, "str", long_text + 1, NULL, 0));
    FAILS(INVALID, "UTF-8", millpond_table_put(t, "str", "\xff", NULL, 0));
    FAILS(INVALID, "`keys` is NULL",
          millpond_table_delete_many(t, 2, "str", (const char *[]){"argon", NULL}));

    record_of("bytes", "bytes[3]", "a\0b");
    FAILS(INVALID, "has 3 bytes, not 4", millpond_record_key(r, "bytes[4]", chars));
    FAILS(INVALID, "not of type str", millpond_record_key(r, "str", &text));
    FAILS(INVALID, "limit of a key",
          millpond_table_put(t, "bytes", &(millpond_bytes){"", INT64_MAX}, NULL, 0));
    FAILS(INVALID, "`key` is NULL", millpond_table_put(t, "bytes", &(millpond_bytes){NULL, 1}, NULL, 0));
    OK(millpond_table_close(t));
    OK(millpond_close(store));
    CHECK(!millpond_record_key(r, "bytes[3]", chars) && !memcmp(chars, "a\0b", 3));
    OK(millpond_record_close(r));
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    SCENARIO(orders)
    SCENARIO(conversions)
    return 2;
}
