/* Millpond's timings from C. docs/benchmarks-method.md gives the method. */
#include <signal.h>

#include "store.h"

enum { WARM_UP_STEPS = 4, BUSY_STEPS = 10, SMALL_ELEMENTS = 4096 / sizeof(double), SMALL_PUTS = 1000 };

static double *array, *copy;

/* Each of these writes a step. It gives the seconds blocked, and in `other` a cost that lies outside them. */
typedef double way(int64_t step, millpond_writer **writer, double *other);

static double by_copy(int64_t step, millpond_writer **writer, double *other)
{
    compute(array, ELEMENTS, step);
    double start = start_together();
    *writer = write_step(step, array, NULL);
    *other = 0;
    return now() - start;
}

static double by_later_copy(int64_t step, millpond_writer **writer, double *until_copied)
{
    compute(array, ELEMENTS, step);
    double start = start_together();
    *writer = write_step(step, array, "copy=false");
    double blocked = now() - start;
    OK(millpond_wait(*writer, MILLPOND_COPIED, MILLPOND_NO_TIMEOUT));
    *until_copied = now() - start;
    return blocked;
}

static double by_reserve(int64_t step, millpond_writer **writer, double *computing)
{
    void *block;
    double start = start_together();
    compute(array, ELEMENTS, step);
    sample_together("compute", now() - start);

    start = start_together();
    OK(millpond_write(stream, step, writer));
    OK(millpond_reserve(*writer, BLOCK, NULL, &block));
    double reserved = now();
    compute(block, ELEMENTS, step);
    *computing = now() - reserved;
    OK(millpond_commit(*writer));
    return now() - start - *computing;
}

static void steps(way *write, int warm_up, int timed)
{
    open_store("keep=2", ELEMENTS);
    for (int step = 0; step < warm_up + timed; step++) {
        millpond_writer *writer;
        double other;
        sample_memcpy(copy, array);
        double blocked = write(step, &writer, &other);
        sample_together(step >= warm_up ? "blocked" : step == 0 ? "first" : NULL, blocked);
        if (step >= warm_up)
            sample("other", other);
        finish_step(writer, MILLPOND_DRAINED);
        read_back(step, copy);
    }
    close_store();
}

/* No wait between steps, so checksums and the drain compete with the copy, and the buffer may fill. */
static void busy(void)
{
    millpond_writer *writer = NULL;
    double other;
    open_store("keep=2", ELEMENTS);
    for (int i = 0; i < TIMED_STEPS; i++)
        sample_memcpy(copy, array);
    for (int step = 0; step < BUSY_STEPS; step++) {
        OK(millpond_writer_close(writer));
        sample_together("blocked", by_copy(step, &writer, &other));
    }
    finish_step(writer, MILLPOND_COMMITTED);
    read_back(BUSY_STEPS - 1, copy);
    close_store();
}

/* Leaves one step that is only in the buffer. */
static void leave(void)
{
    open_store("drain=lazy", ELEMENTS);
    compute(array, ELEMENTS, 0);
    finish_step(write_step(0, array, NULL), MILLPOND_COMMITTED);
    barrier();
    if (is_mode("crash"))
        raise(SIGKILL);
    close_store();
}

static void resume(void)
{
    int64_t step;
    for (int i = 0; i < TIMED_STEPS; i++)
        sample_memcpy(copy, array);
    double start = start_together();
    open_store(NULL, ELEMENTS);
    sample_together("open", now() - start);

    OK(millpond_protect(stream, BLOCK, NULL, array));
    start = start_together();
    OK(millpond_resume(stream, &step));
    sample_together("resume", now() - start);
    REQUIRE(step == 0, "the step was lost");
    verify(array, ELEMENTS, 0);
    char drained[4096];
    snprintf(drained, sizeof drained, "%s/steps/0", directory);
    REQUIRE(access(drained, F_OK) != 0, "the step may have come from the directory");
    close_store();
}

static void sample_fsync(const char *name, int blocks)
{
    double start = start_together();
    if (blocks) {
        int fd = open(file_of(0), O_WRONLY | O_CREAT | O_EXCL, 0600);
        SYSTEM(fd >= 0);
        for (int i = 0; i < blocks; i++)
            write_all(fd, array);
        SYSTEM(fsync(fd) == 0 && close(fd) == 0);
    }
    sample_together(name, now() - start);
    if (blocks)
        SYSTEM(unlink(file_of(0)) == 0);
    settle();
}

static void drain(void)
{
    open_store("drain=lazy", ELEMENTS);
    for (int step = 0; step < TIMED_STEPS; step++) {
        compute(array, ELEMENTS, step);
        finish_step(write_step(step, array, NULL), MILLPOND_COMMITTED);
        sample_fsync("one-file", rank == 0 ? RANKS : 0);
        sample_fsync("two-files", 1);
        double start = start_together();
        OK(millpond_drain(store));
        sample_together("drain", now() - start);
        settle();
    }
    close_store();
    barrier();

    int live;
    OK(millpond_open(directory, "mode=r", &store));
    OK(millpond_store_info(store, NULL, NULL, &live));
    REQUIRE(!live, "the check must read the directory");
    OK(millpond_stream_open(store, "steps", NULL, &stream));
    for (int step = 0; step < TIMED_STEPS; step++)
        read_back(step, copy);
    close_store();
}

/* 4 KiB puts: as blocks of one variable, and each as a variable of its own. */
static void small(int named)
{
    static char names[SMALL_PUTS][16];
    int64_t count = SMALL_ELEMENTS, per_rank = (named ? 1 : SMALL_PUTS) * count, shape = RANKS * per_rank;
    for (int i = 0; i < SMALL_PUTS; i++)
        snprintf(names[i], sizeof names[i], "a%d", named ? i : 0);
    open_store("keep=2 drain=lazy", 0);
    for (int number = 0; number < WARM_UP_STEPS + 10; number++) {
        millpond_writer *writer;
        millpond_step *step;
        compute(array, SMALL_PUTS * count, number);
        double start = start_together();
        OK(millpond_write(stream, number, &writer));
        for (int i = 0; i < SMALL_PUTS; i++) {
            int64_t at = rank * per_rank + i * count % per_rank;
            const double *block = array + i * count;
            OK(millpond_put(writer, names[i], MILLPOND_F64, 1, &shape, &at, &count, NULL, block, NULL));
        }
        OK(millpond_commit(writer));
        sample_together(number < WARM_UP_STEPS ? NULL : "put", (now() - start) / SMALL_PUTS);
        finish_step(writer, MILLPOND_COMMITTED);

        OK(millpond_step_open(stream, number, &step));
        for (int i = 0; i < SMALL_PUTS; i++) {
            int64_t at = rank * per_rank + i * count % per_rank;
            OK(millpond_read(step, names[i], MILLPOND_F64, 1, &at, &count, NULL, copy + i * count));
        }
        OK(millpond_step_close(step));
        verify(copy, SMALL_PUTS * count, number);
    }
    OK(millpond_rewind(stream, -1));
    close_store();
}

int main(int argc, char **argv)
{
    begin(argc, argv);
    array = warm_array();
    copy = warm_array();
    if (is_mode("put"))
        steps(by_copy, WARM_UP_STEPS, TIMED_STEPS);
    else if (is_mode("first"))
        steps(by_copy, 0, 1);
    else if (is_mode("later"))
        steps(by_later_copy, WARM_UP_STEPS, TIMED_STEPS);
    else if (is_mode("reserve"))
        steps(by_reserve, WARM_UP_STEPS, TIMED_STEPS);
    else if (is_mode("busy"))
        busy();
    else if (is_mode("leave") || is_mode("crash"))
        leave();
    else if (is_mode("resume"))
        resume();
    else if (is_mode("drain"))
        drain();
    else if (is_mode("blocks") || is_mode("names"))
        small(is_mode("names"));
    else
        REQUIRE(!"a known mode", mode);
}
