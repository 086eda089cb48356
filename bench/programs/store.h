/* The store that Millpond's benchmarks write: one stream, with one variable that the ranks split in two. */
#ifndef BENCH_STORE_H
#define BENCH_STORE_H

#include <millpond.h>

#include "ranks.h"

#define OK(call) REQUIRE((call) == MILLPOND_OK, millpond_last_error())

static millpond_store *store;
static millpond_stream *stream;
static int64_t block_shape[1], block_start[1], block_count[1];

#define BLOCK "a", MILLPOND_F64, 1, block_shape, block_start, block_count

/* Settings come from the environment. */
static inline void open_store(const char *stream_options, int64_t elements)
{
    block_shape[0] = RANKS * elements;
    block_start[0] = rank * elements;
    block_count[0] = elements;
    OK(millpond_open_group(directory, "bench", rank, RANKS, NULL, &store));
    OK(millpond_stream_open(store, "steps", stream_options, &stream));
}

static inline void close_store(void)
{
    barrier();
    OK(millpond_close(store));
}

static inline millpond_writer *write_step(int64_t step, const double *array, const char *options)
{
    millpond_writer *writer;
    OK(millpond_write(stream, step, &writer));
    OK(millpond_put(writer, BLOCK, NULL, array, options));
    OK(millpond_commit(writer));
    return writer;
}

static inline void finish_step(millpond_writer *writer, int until)
{
    OK(millpond_wait(writer, until, MILLPOND_NO_TIMEOUT));
    OK(millpond_writer_close(writer));
}

static inline void read_back(int64_t number, double *scratch)
{
    millpond_step *step;
    OK(millpond_step_open(stream, number, &step));
    OK(millpond_read(step, "a", MILLPOND_F64, 1, block_start, block_count, NULL, scratch));
    OK(millpond_step_close(step));
    verify(scratch, block_count[0], number);
}

#endif
