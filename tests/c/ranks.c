/* Checkpoints under MPI. `grid` and `particles` resume, check what they got, commit the next step and die. */
#include "check.h"

#include <millpond_mpi.h>
#include <signal.h>

static millpond_store *store;
static millpond_stream *stream;
static int rank, size;

static void open_stream(const char *options)
{
    OK(millpond_open_mpi("out", MPI_COMM_WORLD, NULL, &store));
    OK(millpond_stream_open(store, "s", options, &stream));
}

static void end(void)
{
    OK(millpond_close(store));
    MPI_Finalize();
}

static void commit_and_die(int64_t step)
{
    OK(millpond_checkpoint(stream, step));
    OK(millpond_checkpoint_wait(stream, MILLPOND_COMMITTED, MILLPOND_NO_TIMEOUT));
    MPI_Barrier(MPI_COMM_WORLD);
    raise(SIGKILL);
}

static const int64_t shape[] = {5, 4, 9}, halo[] = {2, 0, 1};
static int64_t start[3], count[3];

/* What a cell of this rank's array holds at a step. */
static double cell(int64_t index, int64_t step)
{
    int64_t global = 0, stride = 1;
    for (int axis = 2; axis >= 0; stride *= shape[axis--]) {
        int64_t padded = count[axis] + 2 * halo[axis], at = index % padded - halo[axis];
        if (at < 0 || at >= count[axis])
            return -1 - rank;
        global += (start[axis] + at) * stride;
        index /= padded;
    }
    return 1000 * (step + 1) + global;
}

static void grid(void)
{
    int parts[] = {0, 1, 0};
    int64_t cells = 1, step, clock = -1;
    MPI_Dims_create(size, 3, parts);
    for (int axis = 0, place = rank; axis < 3; place /= parts[axis++]) {
        start[axis] = shape[axis] * (place % parts[axis]) / parts[axis];
        count[axis] = shape[axis] * (place % parts[axis] + 1) / parts[axis] - start[axis];
        cells *= count[axis] + 2 * halo[axis];
    }
    double *T = malloc(cells * sizeof *T);
    for (int64_t i = 0; i < cells; i++)
        T[i] = cell(i, -1);

    open_stream("keep=2 drain=lazy");
    OK(millpond_protect(stream, "T", MILLPOND_F64, 3, shape, start, count, halo, T));
    OK(millpond_protect(stream, "clock", MILLPOND_I64, 0, NULL, NULL, NULL, NULL, &clock));
    OK(millpond_resume(stream, &step));
    CHECK(clock == step);
    for (int64_t i = 0; i < cells; i++) {
        CHECK(T[i] == cell(i, step));
        T[i] = cell(i, step + 1);
    }
    commit_and_die(++clock);
}

/* Leaves the ids that this rank resumed with in the file "ids.<rank>". */
static void particles(void)
{
    int64_t *id = NULL, id_rows, x_rows, step;
    double(*x)[3] = NULL;
    open_stream("drain=lazy");
    OK(millpond_protect_append(stream, "id", MILLPOND_I64, 1, &id, &id_rows));
    OK(millpond_protect_append(stream, "x", MILLPOND_F64, 3, &x, &x_rows));
    /* The ranks ask a different number of times. */
    OK(millpond_resume_count(stream, "id", &id_rows));
    x_rows = id_rows;
    if (rank % 2)
        OK(millpond_resume_count(stream, "x", &x_rows));
    id = id_rows ? malloc(id_rows * sizeof *id) : NULL;
    x = x_rows ? malloc(x_rows * sizeof *x) : NULL;
    OK(millpond_resume(stream, &step));
    CHECK(x_rows == id_rows);

    char name[32];
    snprintf(name, sizeof name, "ids.%d", rank);
    FILE *file = fopen(name, "w");
    for (int64_t i = 0; i < id_rows; i++) {
        CHECK(x[i][0] == id[i] && x[i][1] == step && x[i][2] == -id[i]);
        fprintf(file, "%d\n", (int)id[i]);
    }
    CHECK(!fclose(file));

    free(id);
    free(x);
    x_rows = id_rows = (rank * 3 + 4) % 7;
    id = id_rows ? malloc(id_rows * sizeof *id) : NULL;
    x = x_rows ? malloc(x_rows * sizeof *x) : NULL;
    for (int64_t i = 0; i < id_rows; i++) {
        x[i][0] = id[i] = 100 * rank + i;
        x[i][1] = step + 1;
        x[i][2] = -id[i];
    }
    commit_and_die(step + 1);
}

static void a_failed_checkpoint_aborts_everywhere(void)
{
    int32_t value = rank, *pointer = &value;
    int64_t rows = rank == 1 ? -1 : 1;
    open_stream(NULL);
    OK(millpond_protect_append(stream, "p", MILLPOND_I32, 1, &pointer, &rows));
    if (rank == 1) {
        FAILS(INVALID, "step 0 of \"s\" aborted", millpond_checkpoint(stream, 0));
    } else {
        /* The abort may arrive during this rank's checkpoint, or after it. */
        int status = millpond_checkpoint(stream, 0);
        if (status == MILLPOND_OK)
            status = millpond_checkpoint_wait(stream, MILLPOND_COMMITTED, 60);
        FAILS(ABORTED, "negative", status);
    }
    CHECK(millpond_last_error_step() == 0);
    rows = 1;
    OK(millpond_checkpoint(stream, 1));
    OK(millpond_checkpoint_wait(stream, MILLPOND_COMMITTED, 60));
    CHECK(has_steps(stream, 1, AXES(1)));
    end();
}

/* A hole is found only when the votes meet, after every rank's checkpoint has returned. */
static void close_reports_a_late_failure(void)
{
    open_stream(NULL);
    OK(millpond_protect(stream, "p", MILLPOND_I32, 1, AXES(size + 1), AXES(rank), AXES(1), NULL, &rank));
    OK(millpond_checkpoint(stream, 0));
    FAILS(ABORTED, "\"p\"", millpond_close(store));
    MPI_Finalize();
}

static void open_fails_everywhere(void)
{
    const char *options = rank == 1 ? "memory=lots" : NULL, *words = rank == 1 ? "not a size" : "rank 1";
    FAILS(INVALID, "communicator", millpond_open_mpi("out", MPI_COMM_NULL, NULL, &store));
    FAILS(INVALID, words, millpond_open_mpi("out", MPI_COMM_WORLD, options, &store));
    CHECK(!store);
    open_stream(NULL);
    OK(millpond_checkpoint(stream, 0));
    end();
    FAILS(INVALID, "MPI_Init", millpond_open_mpi("out", MPI_COMM_WORLD, NULL, &store));
}

static void two_communicators(void)
{
    MPI_Comm half;
    millpond_writer *w;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    OK(millpond_open_mpi("out", half, NULL, &store));
    MPI_Comm_free(&half);
    OK(millpond_stream_open(store, rank % 2 ? "odd" : "even", NULL, &stream));
    OK(millpond_write(stream, 0, &w));
    OK(millpond_append(w, "ranks", MILLPOND_I32, 1, AXES(1), &rank, NULL));
    complete(w);
    end();
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    SCENARIO(grid)
    SCENARIO(particles)
    SCENARIO(a_failed_checkpoint_aborts_everywhere)
    SCENARIO(close_reports_a_late_failure)
    SCENARIO(open_fails_everywhere)
    SCENARIO(two_communicators)
    return 2;
}
