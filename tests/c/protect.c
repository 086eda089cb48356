/* The rules of protect, checkpoint and resume, in one process. */
#include "check.h"

static millpond_store *store;
static millpond_stream *stream;
static double a[6] = {1, 2, 3, 4, 5, 6}, z[6] = {7, 8, 9, 10, 11, 12};
static int32_t ids[4] = {1, 2, 3, 4}, *pointer = ids;
static int64_t rows = 2, step;

static void protect_all(void)
{
    OK(millpond_protect(stream, "a", MILLPOND_F64, 1, AXES(6), NULL, AXES(6), NULL, a));
    OK(millpond_protect_append(stream, "ids", MILLPOND_I32, 2, &pointer, &rows));
    OK(millpond_protect(stream, "z", MILLPOND_F64, 2, AXES(2, 3), NULL, AXES(2, 3), NULL, z));
}

static void save(int64_t number)
{
    OK(millpond_checkpoint(stream, number));
    OK(millpond_checkpoint_wait(stream, MILLPOND_COMMITTED, MILLPOND_NO_TIMEOUT));
}

static void nothing_to_resume(void)
{
    millpond_step *none;
    OK(millpond_checkpoint_wait(stream, MILLPOND_DRAINED, MILLPOND_NO_TIMEOUT));
    OK(millpond_resume_count(stream, "ids", &rows));
    OK(millpond_resume_step(stream, &none));
    OK(millpond_resume(stream, &step));
    CHECK(step == -1 && rows == 0 && !none && a[0] == 1);
    OK(millpond_close(store));
}

static void refused(int status, const char *words)
{
    CHECK(millpond_resume(stream, &step) == status && strstr(millpond_last_error(), words));
    CHECK(millpond_last_error_step() == 5 && step == -1 && a[0] == 0 && ids[0] == 0 && z[0] == 0);
    protect_all();
}

static void a_mismatch_fills_nothing(void)
{
    save(5);
    a[0] = z[0] = ids[0] = 0;
    OK(millpond_protect(stream, "z", MILLPOND_F64, 2, AXES(3, 2), NULL, AXES(1, 2), NULL, z));
    refused(MILLPOND_ERR_INVALID, "stored as float64 [2, 3], but protected as float64 [3, 2]");
    OK(millpond_protect(stream, "z", MILLPOND_I64, 2, AXES(2, 3), NULL, NULL, NULL, z));
    refused(MILLPOND_ERR_INVALID, "protected as int64");
    OK(millpond_protect_append(stream, "ids", MILLPOND_I32, 1, &pointer, &rows));
    refused(MILLPOND_ERR_INVALID, "in rows of 1");
    OK(millpond_protect_append(stream, "ids", MILLPOND_U32, 2, &pointer, &rows));
    refused(MILLPOND_ERR_INVALID, "protected as uint32");
    OK(millpond_protect(stream, "zz", MILLPOND_F64, 0, NULL, NULL, NULL, NULL, z));
    refused(MILLPOND_ERR_NOT_FOUND, "\"zz\"");
    OK(millpond_unprotect(stream, "zz"));
    rows = 1;
    refused(MILLPOND_ERR_INVALID, "millpond_resume_count");
    rows = 100;
    pointer = NULL;
    refused(MILLPOND_ERR_INVALID, "NULL");
    pointer = ids;
    OK(millpond_protect_append(stream, "a", MILLPOND_F64, 1, &pointer, &rows));
    refused(MILLPOND_ERR_INVALID, "share one count");

    OK(millpond_resume(stream, &step));
    CHECK(step == 5 && a[0] == 1 && ids[0] == 1 && z[0] == 7 && rows == 2);
    OK(millpond_close(store));
}

static void protecting_again_replaces(void)
{
    OK(millpond_protect(stream, "a", MILLPOND_F64, 1, AXES(6), NULL, NULL, NULL, z));
    save(0);
    protect_all();
    OK(millpond_resume(stream, &step));
    CHECK(step == 0 && a[0] == 7);
    OK(millpond_close(store));
}

/* Another writer commits a step of another length between the count and the fill. */
static void count_and_resume_agree(void)
{
    millpond_store *other;
    millpond_stream *same;
    millpond_step *seen;
    int64_t one = 1, number;
    save(0);
    OK(millpond_resume_count(stream, "ids", &rows));

    OK(millpond_alone(store, &other));
    OK(millpond_stream_open(other, "s", NULL, &same));
    OK(millpond_protect_append(same, "ids", MILLPOND_I32, 2, &pointer, &one));
    OK(millpond_checkpoint(same, 1));
    OK(millpond_close(other));

    OK(millpond_resume_step(stream, &seen));
    OK(millpond_step_info(seen, &number, NULL));
    OK(millpond_step_close(seen));
    OK(millpond_resume(stream, &step));
    CHECK(number == 0 && step == 0 && rows == 2);
    OK(millpond_resume_count(stream, "ids", &rows));
    CHECK(rows == 1);
    rows = 2;
    save(2);
    OK(millpond_resume(stream, &step));
    CHECK(step == 2);
    OK(millpond_close(store));
}

static void a_rerun_from_scratch_is_refused(void)
{
    OK(millpond_stream_open(store, "s", "keep=1", &stream));
    save(9);
    FAILS(EXISTS, "rewind", millpond_checkpoint(stream, 0));
    CHECK(has_steps(stream, 1, AXES(9)));
    OK(millpond_close(store));
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    OK(millpond_open("out", NULL, &store));
    OK(millpond_stream_open(store, "s", NULL, &stream));
    protect_all();
    SCENARIO(nothing_to_resume)
    SCENARIO(a_mismatch_fills_nothing)
    SCENARIO(protecting_again_replaces)
    SCENARIO(count_and_resume_agree)
    SCENARIO(a_rerun_from_scratch_is_refused)
    return 2;
}
