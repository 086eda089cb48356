/* Bad arguments get a status and a message, and harm nothing. */
#include "check.h"

#include <math.h>

static millpond_store *store;
static millpond_stream *stream;
static millpond_writer *w;
static double a[8], *pointer = a;
static int64_t n;

static void opening(void)
{
    millpond_store *other = store;
    FAILS(INVALID, "`path` is NULL", millpond_open(NULL, NULL, &other));
    CHECK(!other && millpond_last_error_step() == -1);
    FAILS(INVALID, "`store` is NULL", millpond_open("out", NULL, NULL));
    FAILS(INVALID, "did you mean \"memory\"", millpond_open("out", "memroy=1G", &other));
    FAILS(INVALID, "did you mean \"group\"", millpond_open("out", "gruop=a", &other));
    FAILS(INVALID, "not a size", millpond_open("out", "memory=lots", &other));
    FAILS(INVALID, "key=value", millpond_open("out", "r", &other));
    FAILS(INVALID, "\"a\" or \"r\"", millpond_open("out", "mode=w", &other));
    FAILS(INVALID, "UTF-8", millpond_open("out", "node=\xff", &other));
    FAILS(INVALID, "needs a group", millpond_open("out", "rank=1 size=2", &other));
    FAILS(INVALID, "not an integer", millpond_open("out", "group=a rank=x", &other));
    FAILS(INVALID, "`group` is NULL", millpond_open_group("out", NULL, 0, 1, NULL, &other));
    FAILS(INVALID, "negative", millpond_open_group("out", "a", -1, 1, NULL, &other));
    FAILS(INVALID, "size 2", millpond_open_group("out", "a", 2, 2, NULL, &other));
    FAILS(INVALID, "beyond", millpond_open_group("out", "a", 0, INT64_MAX, NULL, &other));
    FAILS(INVALID, "leave group", millpond_open_group("out", "a", 0, 1, "rank=0", &other));
    FAILS(NOT_FOUND, "absent", millpond_open("absent", "mode=r", &other));

    millpond_stream *none;
    millpond_follower *follower;
    FAILS(INVALID, "`name` is NULL", millpond_stream_open(store, NULL, NULL, &none));
    FAILS(INVALID, "UTF-8", millpond_stream_open(store, "\xc3", NULL, &none));
    FAILS(INVALID, "dots", millpond_stream_open(store, "..", NULL, &none));
    FAILS(INVALID, "keep=0", millpond_stream_open(store, "t", "keep=0", &none));
    FAILS(INVALID, "keep", millpond_stream_open(store, "t", "keep=-1", &none));
    FAILS(INVALID, "did you mean \"after\"", millpond_follow(stream, "afer=1", &follower));
    FAILS(INVALID, "after", millpond_follow(stream, "after=-2", &follower));
    FAILS(INVALID, "not a time", millpond_follow(stream, "timeout=-1", &follower));
}

static int put(int type, int ndim, int64_t *shape, int64_t *start, int64_t *count, int64_t *halo, void *data)
{
    int status = millpond_protect(stream, "b", type, ndim, shape, start, count, halo, data);
    CHECK(status != MILLPOND_OK);
    CHECK(millpond_put(w, "b", type, ndim, shape, start, count, halo, data, NULL) == status);
    return status;
}

static int put_as(const char *name, const char *options)
{
    return millpond_put(w, name, MILLPOND_F64, 1, AXES(8), NULL, AXES(8), NULL, a, options);
}

static void blocks(void)
{
    const int f64 = MILLPOND_F64;
    void *block = a;
    FAILS(INVALID, "`type` is 0", put(0, 1, NULL, NULL, AXES(8), NULL, a));
    FAILS(INVALID, "`type` is 16", put(16, 1, NULL, NULL, AXES(8), NULL, a));
    FAILS(INVALID, "`type` is -1", put(-1, 1, NULL, NULL, AXES(8), NULL, a));
    FAILS(INVALID, "`ndim` is -1", put(f64, -1, NULL, NULL, AXES(8), NULL, a));
    FAILS(INVALID, "`ndim` is 33", put(f64, 33, NULL, NULL, AXES(8), NULL, a));
    FAILS(INVALID, "`count` is NULL", put(f64, 1, NULL, NULL, NULL, NULL, a));
    FAILS(INVALID, "`data` is NULL", put(f64, 1, NULL, NULL, AXES(8), NULL, NULL));
    FAILS(INVALID, "`data` is NULL", put(f64, 0, NULL, NULL, NULL, NULL, NULL));
    FAILS(INVALID, "`shape` is [-8]", put(f64, 1, AXES(-8), NULL, AXES(8), NULL, a));
    FAILS(INVALID, "`start` is [-1]", put(f64, 1, AXES(8), AXES(-1), AXES(8), NULL, a));
    FAILS(INVALID, "`count` is [-8]", put(f64, 1, AXES(8), NULL, AXES(-8), NULL, a));
    FAILS(INVALID, "`halo` is [-1]", put(f64, 1, AXES(8), NULL, AXES(8), AXES(-1), a));
    FAILS(INVALID, "needs both", put(f64, 1, NULL, AXES(1), AXES(7), NULL, a));
    FAILS(INVALID, "[1:9]", put(f64, 1, AXES(8), AXES(1), AXES(8), NULL, a));
    FAILS(INVALID, "", put(f64, 1, AXES(8), AXES(INT64_MAX), AXES(8), NULL, a));
    FAILS(INVALID, "2^63", put(f64, 2, NULL, NULL, AXES(INT64_MAX, 4), NULL, a));
    FAILS(INVALID, "2^63", put(f64, 1, NULL, NULL, AXES(8), AXES(INT64_MAX), a));
    FAILS(INVALID, "", millpond_put_strided(w, "b", f64, 1, NULL, NULL, AXES(8), AXES(INT64_MIN), a, NULL));

    FAILS(INVALID, "`name` is NULL", put_as(NULL, NULL));
    FAILS(INVALID, "UTF-8", put_as("\xff", NULL));
    FAILS(INVALID, "dots", put_as("../b", NULL));
    FAILS(INVALID, "did you mean \"fill\"", put_as("b", "fil=1"));
    FAILS(INVALID, "float64", put_as("b", "fill=none"));
    FAILS(INVALID, "\"true\" or \"false\"", put_as("b", "copy=later"));
    FAILS(INVALID, "", put_as("b", "dims='y,x'"));
    FAILS(INVALID, "option of append", millpond_append(w, "b", f64, 1, AXES(8), a, "fill=0"));
    FAILS(INVALID, "", millpond_append(w, "b", f64, 0, NULL, a, NULL));
    FAILS(INVALID, "of reserve", millpond_reserve(w, "b", f64, 1, AXES(8), NULL, NULL, "copy=0", &block));
    CHECK(!block);
    FAILS(INVALID, "`data` is NULL", millpond_reserve(w, "b", f64, 1, AXES(8), NULL, NULL, NULL, NULL));

    FAILS(INVALID, "`row` is 0", millpond_protect_append(stream, "b", f64, 0, &pointer, &n));
    FAILS(INVALID, "`pointer` is NULL", millpond_protect_append(stream, "b", f64, 1, NULL, &n));
    FAILS(INVALID, "`count` is NULL", millpond_protect_append(stream, "b", f64, 1, &pointer, NULL));
    FAILS(INVALID, "zarr.json", millpond_protect_append(stream, "zarr.json", f64, 1, &pointer, &n));
    OK(millpond_protect_append(stream, "b/c", f64, 1, &pointer, &n));
    FAILS(INVALID, "collides", millpond_protect_append(stream, "b", f64, 1, &pointer, &n));
    FAILS(INVALID, "collides", millpond_protect_append(stream, "b/c/d", f64, 1, &pointer, &n));
}

static void numbers_and_results(void)
{
    millpond_writer *none;
    millpond_step *step;
    FAILS(INVALID, "negative", millpond_write(stream, -1, &none));
    FAILS(INVALID, "negative", millpond_checkpoint(stream, -1));
    FAILS(INVALID, "negative", millpond_step_open(stream, -1, &step));
    FAILS(INVALID, "-1 to empty", millpond_rewind(stream, -2));
    FAILS(INVALID, "`until` is 0", millpond_wait(w, 0, 1));
    FAILS(INVALID, "`timeout` is -2", millpond_wait(w, MILLPOND_COPIED, -2));
    FAILS(INVALID, "`timeout` is NaN", millpond_wait(w, MILLPOND_COPIED, NAN));
    FAILS(INVALID, "not a JSON value", millpond_set_attr_json(w, "x", "{"));
    FAILS(INVALID, "`value` is NULL", millpond_set_attr_text(w, "x", NULL));
    FAILS(INVALID, "`writer` is NULL", millpond_write(stream, 1, NULL));
    FAILS(INVALID, "`step` is NULL", millpond_resume(stream, NULL));
    FAILS(INVALID, "`count` is NULL", millpond_resume_count(stream, "a", NULL));
    FAILS(INVALID, "`done` is NULL", millpond_done(w, NULL));
    FAILS(INVALID, "`numbers` is NULL", millpond_steps(stream, NULL, &n));
    FAILS(INVALID, "`names` is NULL", millpond_streams(store, NULL, &n));
}

int main(void)
{
    millpond_step *step;
    char **names;
    OK(millpond_open("out", NULL, &store));
    OK(millpond_stream_open(store, "s", NULL, &stream));
    OK(millpond_write(stream, 0, &w));
    opening();
    blocks();
    numbers_and_results();

    OK(put_as("a", NULL));
    OK(millpond_commit(w));
    FAILS(INVALID, "", put_as("b", NULL));
    OK(millpond_wait(w, MILLPOND_COMMITTED, INFINITY));
    OK(millpond_writer_close(w));
    OK(millpond_latest(stream, &step));
    OK(millpond_keys(step, &names, &n));
    CHECK(n == 1);
    free(names);
    FAILS(INVALID, "`shape` is NULL", millpond_shape(step, "a", 1, NULL));
    FAILS(INVALID, "negative", millpond_of_rank(step, "a", -1, 1, &n, &n));
    FAILS(INVALID, "`data` is NULL", millpond_read(step, "a", MILLPOND_F64, 1, NULL, AXES(8), NULL, NULL));
    OK(millpond_step_close(step));
    OK(millpond_close(store));
    return 0;
}
