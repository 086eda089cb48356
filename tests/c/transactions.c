/* Transactions, sub-transactions, claims and services. One process stands for every rank. */
#include "check.h"

#include <unistd.h>

#define WAIT(transaction) millpond_transaction_wait(transaction, MILLPOND_COMMITTED, MILLPOND_NO_TIMEOUT)

static millpond_store *open_store(const char *path, const char *options)
{
    millpond_store *store;
    OK(millpond_open(path, options, &store));
    return store;
}

static millpond_stream *stream_of(millpond_store *store, const char *name)
{
    millpond_stream *stream;
    OK(millpond_stream_open(store, name, NULL, &stream));
    return stream;
}

static millpond_transaction *begin(millpond_store *store)
{
    millpond_transaction *tx;
    OK(millpond_transaction_begin(store, NULL, NULL, &tx));
    return tx;
}

static void finish(millpond_transaction *tx)
{
    OK(millpond_transaction_commit(tx));
    OK(WAIT(tx));
    OK(millpond_transaction_close(tx));
}

static void put(millpond_writer *writer, const char *name, int64_t value)
{
    OK(millpond_put(writer, name, MILLPOND_I64, 0, NULL, NULL, NULL, NULL, &value, NULL));
}

/* The writer is closed at once, and the step stays in the transaction. */
static void write_in(millpond_transaction *tx, millpond_stream *stream, int64_t number, int64_t value)
{
    millpond_writer *writer;
    OK(millpond_transaction_write(tx, stream, number, &writer));
    put(writer, "x", value);
    OK(millpond_writer_close(writer));
}

static int64_t value_of(millpond_stream *stream, int64_t number, const char *name)
{
    millpond_step *step;
    int64_t value;
    OK(millpond_step_open(stream, number, &step));
    OK(millpond_read(step, name, MILLPOND_I64, 0, NULL, AXES(0), NULL, &value));
    OK(millpond_step_close(step));
    return value;
}

static void several_streams(void)
{
    millpond_store *store = open_store("out", NULL);
    millpond_stream *a = stream_of(store, "a"), *b = stream_of(store, "b");
    millpond_transaction *tx = begin(store);
    int done;
    write_in(tx, a, 0, 10);
    write_in(tx, b, 5, 20);
    OK(millpond_transaction_done(tx, &done));
    CHECK(!done && has_steps(a, 0, NULL));
    FAILS(INVALID, "until it is committed", WAIT(tx));
    OK(millpond_transaction_commit(tx));
    OK(millpond_transaction_wait(tx, MILLPOND_DRAINED, 60));
    OK(millpond_transaction_done(tx, &done));
    CHECK(done && !access("out/a/0/zarr.json", F_OK) && !access("out/b/5/zarr.json", F_OK));
    OK(millpond_transaction_close(tx));
    CHECK(value_of(a, 0, "x") == 10 && value_of(b, 5, "x") == 20);

    tx = begin(store);
    write_in(tx, a, 1, 11);
    write_in(tx, b, 6, 21);
    OK(millpond_transaction_abort(tx, "diverged"));
    FAILS(ABORTED, "diverged", WAIT(tx));
    OK(millpond_transaction_close(tx));
    CHECK(has_steps(a, 1, AXES(0)) && has_steps(b, 1, AXES(5)));

    tx = begin(store);
    write_in(tx, a, 1, 11);
    OK(millpond_transaction_close(tx));
    FAILS(ABORTED, "dropped", millpond_close(store));
}

static void claims_into_another_store(void)
{
    millpond_store *store = open_store("out", NULL), *other = open_store("other", NULL);
    millpond_stream *raw = stream_of(store, "raw"), *results = stream_of(other, "results");
    millpond_transaction *tx = begin(store);
    millpond_step *step;
    for (int64_t n = 0; n < 3; n++)
        write_in(tx, raw, n, n + 1);
    FAILS(TIMEOUT, "raw", millpond_claim(tx, raw, "name=squares timeout=10ms", &step));
    finish(tx);
    OK(millpond_finish(raw));

    for (;;) {
        int64_t number, x;
        tx = begin(store);
        OK(millpond_claim(tx, raw, "name=squares until=finish", &step));
        if (!step)
            break;
        OK(millpond_step_info(step, &number, NULL));
        OK(millpond_read(step, "x", MILLPOND_I64, 0, NULL, AXES(0), NULL, &x));
        write_in(tx, results, number, x * x);
        OK(millpond_remove(tx, step));
        OK(millpond_step_close(step));
        finish(tx);
    }
    finish(tx);
    CHECK(has_steps(raw, 0, NULL) && has_steps(results, 3, AXES(0, 1, 2)) && value_of(results, 2, "x") == 9);
    OK(millpond_close(other));
    OK(millpond_close(store));
}

static void sub_transactions(void)
{
    millpond_store *stores[2] = {open_store("out", "group=g rank=0 size=2"),
                                 open_store("out", "group=g rank=1 size=2")};
    millpond_stream *stream = stream_of(stores[0], "s");
    millpond_writer *writers[2], *subs[2], *sub;
    millpond_step *step;
    char **names;
    int64_t count;
    for (int rank = 0; rank < 2; rank++)
        OK(millpond_write(stream_of(stores[rank], "s"), 0, &writers[rank]));

    FAILS(DENIED, "not on its list", millpond_sub(writers[0], "fine", 1, AXES(1), NULL, &sub));
    CHECK(!sub);
    OK(millpond_sub(writers[1], "fine", 1, AXES(1), NULL, &sub));
    put(sub, "fine", 1);
    OK(millpond_abort(sub, "too coarse"));
    FAILS(ABORTED, "too coarse", millpond_wait(sub, MILLPOND_COMMITTED, 60));
    OK(millpond_writer_close(sub));
    OK(millpond_sub(writers[1], "fine", 1, AXES(1), NULL, &sub));
    put(sub, "fine", 2);
    complete(sub);

    for (int rank = 0; rank < 2; rank++) {
        OK(millpond_sub(writers[rank], "both", 2, NULL, NULL, &subs[rank]));
        put(subs[rank], "both", 3);
        OK(millpond_commit(subs[rank]));
    }
    for (int rank = 0; rank < 2; rank++)
        complete(subs[rank]);

    OK(millpond_sub(writers[0], "extra", 1, NULL, "optional=true", &sub));
    put(sub, "extra", 4);
    OK(millpond_abort(sub, NULL));
    OK(millpond_writer_close(sub));

    OK(millpond_commit(writers[1]));
    complete(writers[0]);
    complete(writers[1]);
    CHECK(value_of(stream, 0, "fine") == 2 && value_of(stream, 0, "both") == 3);
    OK(millpond_step_open(stream, 0, &step));
    OK(millpond_missing_subs(step, &names, &count));
    CHECK(count == 1 && !strcmp(names[0], "extra"));
    free(names);
    FAILS(NOT_FOUND, "extra", millpond_variable(step, "extra", NULL, NULL));
    OK(millpond_step_close(step));
    OK(millpond_close(stores[1]));
    OK(millpond_close(stores[0]));
}

static void partial(void)
{
    millpond_store *store = open_store("out", "group=g rank=0 size=2");
    millpond_store *failing = open_store("out", "group=g rank=1 size=2");
    millpond_stream *stream = stream_of(store, "s");
    millpond_transaction *tx;
    millpond_writer *writer;
    OK(millpond_write(stream_of(failing, "s"), 0, &writer));
    OK(millpond_commit(writer));
    OK(millpond_writer_close(writer));
    OK(millpond_write(stream, 0, &writer));
    complete(writer);
    OK(millpond_abandon(failing));

    OK(millpond_write_partial(stream, 1, &writer));
    put(writer, "x", 1);
    complete(writer);
    OK(millpond_transaction_begin(store, "output", "partial=true", &tx));
    write_in(tx, stream, 2, 2);
    finish(tx);
    for (int64_t number = 0; number < 3; number++) {
        millpond_step *step;
        int64_t *ranks, count;
        OK(millpond_step_open(stream, number, &step));
        OK(millpond_missing_ranks(step, &ranks, &count));
        CHECK(number ? count == 1 && ranks[0] == 1 : count == 0);
        free(ranks);
        OK(millpond_step_close(step));
    }
    OK(millpond_close(store));
}

static int is_served_by(millpond_store *store, const char *address)
{
    char **addresses;
    int64_t count;
    OK(millpond_lookup(store, "viz", &addresses, &count));
    int same = address ? count == 1 && !strcmp(addresses[0], address) : count == 0;
    free(addresses);
    return same;
}

static void services(void)
{
    millpond_store *store = open_store("out", NULL);
    millpond_service *old, *new;
    millpond_transaction *tx = begin(store);
    int retiring, stop;
    OK(millpond_service_open(store, "viz", "old", &old));
    OK(millpond_service_open(store, "viz", "new", &new));
    OK(millpond_service_ready(old));
    CHECK(is_served_by(store, NULL));
    OK(millpond_add_service(tx, "viz", "old"));
    finish(tx);

    tx = begin(store);
    OK(millpond_add_service(tx, "viz", "new"));
    OK(millpond_retire_service(tx, "viz", "old"));
    OK(millpond_transaction_commit(tx));
    FAILS(TIMEOUT, "to be ready", millpond_transaction_wait(tx, MILLPOND_COMMITTED, 0.05));
    OK(millpond_service_retiring(old, &retiring));
    CHECK(!retiring);
    OK(millpond_service_ready(new));
    while (!retiring)
        OK(millpond_service_retiring(old, &retiring));
    CHECK(is_served_by(store, "old"));
    FAILS(TIMEOUT, "not retired", millpond_service_wait_stop(old, 0.01, &stop));
    OK(millpond_service_emptied(old));
    OK(millpond_service_wait_stop(old, MILLPOND_NO_TIMEOUT, &stop));
    finish(tx);
    CHECK(stop && is_served_by(store, "new"));
    OK(millpond_service_close(old));
    OK(millpond_service_close(new));
    CHECK(is_served_by(store, NULL));
    OK(millpond_close(store));
}

static void bad_input(void)
{
    millpond_store *store = open_store("out", NULL);
    millpond_stream *stream = stream_of(store, "s");
    millpond_transaction *tx;
    millpond_writer *writer, *sub;
    millpond_service *service;
    millpond_step *step;
    FAILS(INVALID, "partial", millpond_transaction_begin(store, NULL, "partail=true", &tx));
    CHECK(!tx);
    FAILS(INVALID, "UTF-8", millpond_transaction_begin(store, "\xff", NULL, &tx));
    FAILS(INVALID, "address", millpond_service_open(store, "viz", NULL, &service));
    tx = begin(store);
    FAILS(INVALID, "negative", millpond_transaction_write(tx, stream, -1, &writer));
    FAILS(INVALID, "finish", millpond_claim(tx, stream, "until=ever", &step));
    FAILS(INVALID, "skip", millpond_claim(tx, stream, "skip=true", &step));
    FAILS(INVALID, "step", millpond_remove(tx, NULL));
    FAILS(NOT_FOUND, "nobody", millpond_add_server(tx, "nobody"));
    FAILS(NOT_FOUND, "nobody", millpond_server_info(store, "nobody", NULL, NULL));
    OK(millpond_transaction_write(tx, stream, 0, &writer));
    FAILS(INVALID, "negative", millpond_sub(writer, "a", -1, AXES(0), NULL, &sub));
    FAILS(INVALID, "negative", millpond_sub(writer, "a", 1, AXES(-1), NULL, &sub));
    FAILS(INVALID, "count", millpond_sub(writer, "a", 2, NULL, NULL, &sub));
    FAILS(INVALID, "maybe", millpond_sub(writer, "a", 1, NULL, "optional=maybe", &sub));
    FAILS(INVALID, "timeout", millpond_transaction_wait(tx, MILLPOND_COMMITTED, -2));
    OK(millpond_writer_close(writer));
    finish(tx);
    CHECK(has_steps(stream, 1, AXES(0)));
    OK(millpond_close(store));
}

/* With one server and one standby running. It prints the node and the process that take over. */
static void replace_the_server(void)
{
    millpond_store *store = open_store("out", NULL);
    millpond_transaction *tx = begin(store);
    char **up, **standby, *node;
    int64_t ups, standbys, pid;
    OK(millpond_servers(store, "up", &up, &ups));
    OK(millpond_servers(store, "standby", &standby, &standbys));
    CHECK(ups == 1 && standbys == 1);
    OK(millpond_server_info(store, standby[0], &pid, &node));
    OK(millpond_add_server(tx, standby[0]));
    OK(millpond_retire_server(tx, up[0]));
    finish(tx);
    printf("%s %lld\n", node, (long long)pid);
    free(node);
    free(standby);
    free(up);
    OK(millpond_close(store));
}

int main(int argc, char **argv)
{
    if (argc == 1) {
        replace_the_server();
        return 0;
    }
    SCENARIO(several_streams)
    SCENARIO(claims_into_another_store)
    SCENARIO(sub_transactions)
    SCENARIO(partial)
    SCENARIO(services)
    SCENARIO(bad_input)
    return 2;
}
