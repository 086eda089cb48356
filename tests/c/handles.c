/* The life of stores, streams, writers and followers, in one process. */
#include "check.h"

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static millpond_store *store;
static millpond_stream *stream;

static void open_stream(const char *options)
{
    OK(millpond_open("out", NULL, &store));
    OK(millpond_stream_open(store, "s", options, &stream));
}

static millpond_writer *begin(millpond_stream *to, int64_t step)
{
    millpond_writer *w;
    OK(millpond_write(to, step, &w));
    OK(millpond_put(w, "n", MILLPOND_I64, 0, NULL, NULL, NULL, NULL, &step, NULL));
    return w;
}

static void outcomes(void)
{
    millpond_step *step;
    int done;
    open_stream("drain=lazy");
    OK(millpond_latest(stream, &step));
    CHECK(!step && has_steps(stream, 0, NULL));

    millpond_writer *w = begin(stream, 0);
    OK(millpond_done(w, &done));
    CHECK(!done);
    OK(millpond_abort(w, "it diverged"));
    FAILS(ABORTED, "it diverged", millpond_commit(w));
    OK(millpond_writer_close(w));
    w = begin(stream, 1);
    OK(millpond_writer_close(w));
    FAILS(ABORTED, "before it was committed", millpond_write(stream, 1, &w));

    w = begin(stream, 2);
    OK(millpond_commit(w));
    OK(millpond_wait(w, MILLPOND_COMMITTED, 60));
    OK(millpond_done(w, &done));
    CHECK(done && has_steps(stream, 1, AXES(2)) && access("out/s/2", F_OK) != 0);
    OK(millpond_wait(w, MILLPOND_DRAINED, MILLPOND_NO_TIMEOUT));
    CHECK(access("out/s/2", F_OK) == 0);
    OK(millpond_writer_close(w));

    FAILS(EXISTS, "rewind", millpond_write(stream, 2, &w));
    CHECK(!w && millpond_last_error_step() == 2);
    complete(begin(stream, 3));
    OK(millpond_drain(store));
    CHECK(access("out/s/3", F_OK) == 0);
    OK(millpond_rewind(stream, 2));
    CHECK(has_steps(stream, 1, AXES(2)));
    OK(millpond_rewind(stream, -1));
    CHECK(has_steps(stream, 0, NULL));
    OK(millpond_close(store));
}

static void stream_options(void)
{
    millpond_stream *again;
    char *text;
    open_stream("keep=2, priority=-4");
    OK(millpond_stream_open(store, "s", "drain=lazy", &again));
    CHECK(again == stream);
    OK(millpond_stream_options(stream, &text));
    CHECK(!strcmp(text, "keep=2 drain=lazy priority=-4"));
    free(text);
    for (int step = 0; step < 4; step++)
        complete(begin(stream, step));
    CHECK(has_steps(stream, 2, AXES(2, 3)));
    OK(millpond_close(store));
}

static int64_t next_number(millpond_follower *follower)
{
    millpond_step *step;
    int64_t n = -1;
    OK(millpond_next(follower, &step));
    if (step)
        OK(millpond_read(step, "n", MILLPOND_I64, 0, NULL, NULL, NULL, &n));
    OK(millpond_step_close(step));
    return n;
}

static void following(void)
{
    millpond_follower *all, *late;
    millpond_step *step;
    open_stream("keep=1");
    OK(millpond_follow(stream, "name=plots until=finish after=-1", &all));
    for (int n = 0; n < 3; n++)
        complete(begin(stream, n));
    for (int n = 0; n < 3; n++)
        CHECK(next_number(all) == n);
    OK(millpond_follow(stream, "after=2 skip=true timeout=20ms", &late));
    FAILS(TIMEOUT, "", millpond_next(late, &step));
    OK(millpond_follower_close(late));
    OK(millpond_finish(stream));
    CHECK(next_number(all) == -1);
    OK(millpond_follower_close(all));
    OK(millpond_unfollow(stream, "plots"));
    OK(millpond_close(store));
}

/* Two members of one group, and one of them alone. */
static void members(void)
{
    millpond_store *stores[2], *alone;
    millpond_stream *streams[2], *own;
    millpond_writer *w[2];
    int64_t rank, size;
    int live;
    OK(millpond_open("out", "group=sim rank=0 size=2 run=first", &stores[0]));
    OK(millpond_open_group("out", "sim", 1, 2, "run=first", &stores[1]));
    OK(millpond_store_info(stores[1], &rank, &size, &live));
    CHECK(rank == 1 && size == 2 && live);
    for (int i = 0; i < 2; i++) {
        OK(millpond_stream_open(stores[i], "s", NULL, &streams[i]));
        w[i] = begin(streams[i], 0);
    }
    OK(millpond_commit(w[0]));
    FAILS(TIMEOUT, "", millpond_wait(w[0], MILLPOND_COMMITTED, 0.01));
    complete(w[1]);
    complete(w[0]);

    OK(millpond_alone(stores[1], &alone));
    OK(millpond_stream_open(alone, "own", NULL, &own));
    complete(begin(own, 5));
    OK(millpond_close(alone));
    CHECK(has_steps(streams[1], 1, AXES(0)));
    OK(millpond_close(stores[1]));
    OK(millpond_close(stores[0]));
}

static void abandoning(void)
{
    millpond_store *reader;
    millpond_stream *same;
    millpond_follower *follower;
    millpond_step *step;
    open_stream(NULL);
    complete(begin(stream, 0));
    OK(millpond_open("out", "mode=r", &reader));
    OK(millpond_stream_open(reader, "s", NULL, &same));
    OK(millpond_follow(same, NULL, &follower));
    OK(millpond_abandon(store));
    CHECK(next_number(follower) == 0);
    FAILS(WRITER_LOST, "", millpond_next(follower, &step));
    OK(millpond_close(reader));
    OK(millpond_follower_close(follower));
}

static void *work(void *name)
{
    millpond_stream *own;
    int64_t step;
    OK(millpond_stream_open(store, name, "keep=1", &own));
    OK(millpond_protect(own, "n", MILLPOND_I64, 0, NULL, NULL, NULL, NULL, &step));
    CHECK(!*millpond_last_error());
    CHECK(millpond_unprotect(own, name) == MILLPOND_ERR_NOT_FOUND);
    for (step = 0; step < 50; step++)
        OK(millpond_checkpoint(own, step));
    OK(millpond_checkpoint_wait(own, MILLPOND_COMMITTED, MILLPOND_NO_TIMEOUT));
    CHECK(has_steps(own, 1, AXES(49)) && strstr(millpond_last_error(), name));
    return NULL;
}

static void threads(void)
{
    char names[4][8] = {"north", "east", "south", "west"};
    pthread_t workers[4];
    open_stream(NULL);
    FAILS(INVALID, "`stream` is NULL", millpond_finish(NULL));
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_create(&workers[i], NULL, work, names[i]));
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_join(workers[i], NULL));
    CHECK(strstr(millpond_last_error(), "`stream` is NULL") != NULL);
    OK(millpond_close(store));
}

static void forking(void)
{
    int status;
    open_stream(NULL);
    millpond_writer *w = begin(stream, 0);
    pid_t child = fork();
    if (child == 0) {
        FAILS(INVALID, "fork", millpond_checkpoint(stream, 1));
        OK(millpond_writer_close(w));
        OK(millpond_close(store));
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    complete(w);
    OK(millpond_close(store));
}

static void last_words(void)
{
    millpond_writer *w;
    FAILS(EXISTS, "rewind", millpond_write(stream, 0, &w));
    complete(begin(stream, 1));
    OK(millpond_close(store));
    CHECK(access("out/s/1", F_OK) == 0);
}

static void closing_at_exit(void)
{
    atexit(last_words);
    open_stream(NULL);
    complete(begin(stream, 0));
}

static void path_of_bytes(void)
{
    OK(millpond_open("caf\xe9 out", NULL, &store));
    OK(millpond_stream_open(store, "s", NULL, &stream));
    complete(begin(stream, 0));
    OK(millpond_close(store));
    CHECK(access("caf\xe9 out/s/0", F_OK) == 0);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    SCENARIO(outcomes)
    SCENARIO(stream_options)
    SCENARIO(following)
    SCENARIO(members)
    SCENARIO(abandoning)
    SCENARIO(threads)
    SCENARIO(forking)
    SCENARIO(closing_at_exit)
    SCENARIO(path_of_bytes)
    return 2;
}
