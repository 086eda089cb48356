/* Arrays and attributes between C and Python, through the store "out". */
#include "check.h"

static millpond_store *store;
static millpond_stream *stream;

static const struct {
    const char *name, *fill;
    int type;
} types[] = {
    {"bool", "true", MILLPOND_BOOL},     {"int8", "-3", MILLPOND_I8},
    {"int16", "-300", MILLPOND_I16},     {"int32", "-70000", MILLPOND_I32},
    {"int64", "-9007199254740993", MILLPOND_I64},
    {"uint8", "255", MILLPOND_U8},       {"uint16", "65535", MILLPOND_U16},
    {"uint32", "70000", MILLPOND_U32},   {"uint64", "18446744073709551615", MILLPOND_U64},
    {"float16", "0.1", MILLPOND_F16},    {"bfloat16", "0.1", MILLPOND_BF16},
    {"float32", "0.1", MILLPOND_F32},    {"float64", "-inf", MILLPOND_F64},
    {"complex64", "1.5", MILLPOND_C64},  {"complex128", "'1.5, -2'", MILLPOND_C128},
};

/* Each variable is two elements made of the bytes 1, 0, 1, 1, 0, 1, …, and a hole. */
static void every_type(void)
{
    millpond_writer *w;
    millpond_step *step;
    unsigned char bytes[32];
    for (int i = 0; i < 32; i++)
        bytes[i] = i % 3 != 1;
    OK(millpond_write(stream, 0, &w));
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        char options[64];
        snprintf(options, sizeof options, "fill=%s", types[i].fill);
        OK(millpond_put(w, types[i].name, types[i].type, 1, AXES(3), NULL, AXES(2), NULL, bytes, options));
    }
    complete(w);

    OK(millpond_latest(stream, &step));
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        int type;
        OK(millpond_variable(step, types[i].name, &type, NULL));
        CHECK(type == types[i].type);
    }
    OK(millpond_step_close(step));
    OK(millpond_close(store));
}

static void every_layout(void)
{
    millpond_writer *w;
    double a[24], later[24], scalar = 2.5, *reserved;
    struct {
        char flag;
        float mass;
    } structs[3] = {{1, 10}, {0, 20}, {1, 30}};
    void *block;
    for (int i = 0; i < 24; i++)
        a[i] = later[i] = i;

    OK(millpond_write(stream, 7, &w));
    OK(millpond_put(w, "whole", MILLPOND_F64, 2, NULL, NULL, AXES(4, 6), NULL, a, "dims='y, x'"));
    OK(millpond_put(w, "by_shape", MILLPOND_F64, 2, AXES(4, 6), NULL, NULL, NULL, a, ""));
    OK(millpond_put(w, "six_axes", MILLPOND_F64, 6, NULL, NULL, AXES(1, 2, 1, 3, 2, 2), NULL, a, NULL));
    OK(millpond_put(w, "scalar", MILLPOND_F64, 0, NULL, NULL, NULL, NULL, &scalar, NULL));
    OK(millpond_put(w, "empty", MILLPOND_F64, 2, NULL, NULL, AXES(0, 3), AXES(1, 1), NULL, NULL));
    OK(millpond_put(w, "halo", MILLPOND_F64, 2, NULL, NULL, AXES(2, 2), AXES(1, 2), a, NULL));
    OK(millpond_put(w, "mesh/é", MILLPOND_F64, 1, AXES(24), AXES(10), AXES(14), NULL, a + 10, NULL));
    OK(millpond_put(w, "mesh/é", MILLPOND_F64, 1, AXES(24), AXES(0), AXES(10), NULL, a, NULL));
    OK(millpond_put_strided(w, "transposed", MILLPOND_F64, 2, NULL, NULL, AXES(6, 4), AXES(8, 48), a, NULL));
    OK(millpond_put_strided(w, "reversed", MILLPOND_F64, 1, NULL, NULL, AXES(24), AXES(-8), a + 23, NULL));
    OK(millpond_put_strided(w, "field", MILLPOND_F32, 1, NULL, NULL, AXES(3), AXES(sizeof *structs),
                            &structs[0].mass, NULL));
    OK(millpond_append(w, "rows", MILLPOND_F64, 2, AXES(1, 6), a, NULL));
    OK(millpond_append(w, "rows", MILLPOND_F64, 2, AXES(3, 6), later + 6, "copy=false"));
    OK(millpond_put(w, "later", MILLPOND_F64, 2, NULL, NULL, AXES(2, 2), AXES(1, 2), later, "copy=false"));
    OK(millpond_reserve(w, "reserved", MILLPOND_F64, 1, AXES(26), AXES(1), AXES(24), "fill=-1", &block));
    reserved = memcpy(block, a, sizeof a);
    memset(a, 0, sizeof a);

    OK(millpond_set_attr_i64(w, "seed", INT64_MAX));
    OK(millpond_set_attr_f64(w, "time", 0.1));
    OK(millpond_set_attr_text(w, "note", "a \"é\"\n"));
    OK(millpond_set_attr_json(w, "box", "{\"sides\": [1, 2.5], \"open\": null}"));
    OK(millpond_commit(w));
    OK(millpond_wait(w, MILLPOND_COPIED, MILLPOND_NO_TIMEOUT));
    memset(later, 0, sizeof later);

    OK(millpond_close(store));
    CHECK(reserved[23] == 23);
    OK(millpond_writer_close(w));
}

/* Whether a list is `expected`, in which a space follows each name. Frees the list. */
static int is_list(char **names, int64_t count, const char *expected)
{
    char joined[256] = "";
    for (int64_t i = 0; i < count; i++)
        strcat(strcat(joined, names[i]), " ");
    free(names);
    return !strcmp(joined, expected);
}

/* Reads what Python wrote: "a" counts from 0 to 23 in 4 rows of 6, and "n" is 5. */
static void read_back(void)
{
    millpond_step *step;
    int64_t number, ranks, count, shape[2], start[2], n;
    int type, ndim;
    char **names, *text;
    double a[24], time;

    OK(millpond_streams(store, &names, &count));
    CHECK(is_list(names, count, "s "));
    FAILS(NOT_FOUND, "4", millpond_step_open(stream, 4, &step));
    CHECK(!step && millpond_last_error_step() == 4);
    OK(millpond_step_open(stream, 3, &step));
    OK(millpond_close(store));

    OK(millpond_step_info(step, &number, &ranks));
    CHECK(number == 3 && ranks == 1);
    OK(millpond_keys(step, &names, &count));
    CHECK(is_list(names, count, "a n "));
    OK(millpond_dims(step, "a", &names, &count));
    CHECK(is_list(names, count, "y x "));
    OK(millpond_variable(step, "a", &type, &ndim));
    OK(millpond_shape(step, "a", 2, shape));
    CHECK(type == MILLPOND_F64 && ndim == 2 && shape[0] == 4 && shape[1] == 6);
    FAILS(INVALID, "`ndim` is 1", millpond_shape(step, "a", 1, shape));
    FAILS(NOT_FOUND, "\"b\"", millpond_variable(step, "b", &type, &ndim));

    OK(millpond_read(step, "n", MILLPOND_I64, 0, NULL, NULL, NULL, &n));
    CHECK(n == 5);
    for (int i = 0; i < 24; i++)
        a[i] = -1;
    FAILS(INVALID, "float32", millpond_read(step, "a", MILLPOND_F32, 2, NULL, shape, NULL, a));
    FAILS(INVALID, "\"a\"", millpond_read(step, "a", MILLPOND_F64, 2, AXES(1, 0), shape, NULL, a));
    OK(millpond_read(step, "a", MILLPOND_F64, 2, AXES(2, 3), AXES(2, 2), AXES(1, 2), a));
    for (int i = 0; i < 24; i++)
        CHECK(a[i] == (i == 8 || i == 9 || i == 14 || i == 15 ? i + 7 : -1));
    OK(millpond_of_rank(step, "a", 0, 2, start, shape));
    OK(millpond_read_strided(step, "a", MILLPOND_F64, 2, start, shape, AXES(8, 32), a));
    for (int i = 0; i < 24; i++)
        CHECK(a[i] == i % 4 * 6 + i / 4);

    OK(millpond_attr_keys(step, &names, &count));
    CHECK(is_list(names, count, "note seed time "));
    OK(millpond_attr_i64(step, "seed", &n));
    OK(millpond_attr_f64(step, "time", &time));
    CHECK(n == INT64_MAX && time == 0.1);
    OK(millpond_attr_text(step, "note", &text));
    CHECK(!strcmp(text, "\"é\""));
    free(text);
    OK(millpond_attr_json(step, "time", &text));
    CHECK(!strcmp(text, "0.1"));
    free(text);
    FAILS(INVALID, "is 0.1", millpond_attr_i64(step, "time", &n));
    FAILS(NOT_FOUND, "\"age\"", millpond_attr_f64(step, "age", &time));
    OK(millpond_step_close(step));
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    OK(millpond_open("out", argv[2], &store));
    OK(millpond_stream_open(store, "s", NULL, &stream));
    SCENARIO(every_type)
    SCENARIO(every_layout)
    SCENARIO(read_back)
    return 2;
}
