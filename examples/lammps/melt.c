/* Runs LAMMPS through its C library, and checkpoints the atoms with Millpond. See README.md. */
#define LAMMPS_LIB_MPI
#include <library.h>
#include <millpond_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STEPS_PER_CHECKPOINT = 100 };
enum { ID, TYPE, IMAGE, X, V, FIELDS };

/* LAMMPS's per-atom arrays. Millpond reads `rows` and `count` anew at each checkpoint and resume. */
static struct field {
    const char *name;
    int type, width;
    void *rows;
} fields[FIELDS] = {
    [ID] = {"id", MILLPOND_I32, 1, NULL},       [TYPE] = {"type", MILLPOND_I32, 1, NULL},
    [IMAGE] = {"image", MILLPOND_I32, 1, NULL}, [X] = {"x", MILLPOND_F64, 3, NULL},
    [V] = {"v", MILLPOND_F64, 3, NULL},
};
static int64_t count;

static void *lammps;
static millpond_stream *atoms;
static int rank, size, dumping;

static void require(int condition, const char *message)
{
    if (!condition) {
        fprintf(stderr, "melt: %s\n", message);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void check(int status) { require(status == MILLPOND_OK, millpond_last_error()); }

static void *allocate(const struct field *field, int64_t rows)
{
    size_t element_bytes = field->type == MILLPOND_F64 ? sizeof(double) : sizeof(int);
    void *memory = calloc(rows + 1, field->width * element_bytes);
    require(memory != NULL, "out of memory");
    return memory;
}

static void command(const char *verb, int64_t number, const char *rest)
{
    char line[256];
    snprintf(line, sizeof line, "%s %lld %s", verb, (long long)number, rest);
    lammps_command(lammps, line);
}

/* With --dump, LAMMPS itself writes what it holds, with all the digits of each number. */
static void report(const char *event, int64_t step)
{
    char line[256];
    snprintf(line, sizeof line, "write_dump all custom %s.*.dump id type ix iy iz x y z vx vy vz "
                                "modify sort id format float %%.17g", event);
    if (dumping)
        lammps_command(lammps, line);
    double energy = lammps_get_thermo(lammps, "etotal");
    if (rank == 0) {
        printf("%s step %lld: %.0f atoms on %d ranks, energy %.6f\n", event, (long long)step,
               lammps_get_natoms(lammps), size, energy);
        fflush(stdout);
    }
}

static void save(int64_t step)
{
    /* LAMMPS reallocates its arrays as atoms move between ranks. */
    count = lammps_extract_setting(lammps, "nlocal");
    for (struct field *field = fields; field < fields + FIELDS; field++) {
        void *array = lammps_extract_atom(lammps, field->name);
        field->rows = field->width > 1 && count > 0 ? *(double **)array : array;
    }
    check(millpond_checkpoint(atoms, step));
}

/* lammps_create_atoms wants every atom on every rank, and keeps those of the rank's own subdomain. */
static void replace_atoms(void)
{
    int mine = count, total = 0, counts[size], offsets[size];
    MPI_Allgather(&mine, 1, MPI_INT, counts, 1, MPI_INT, MPI_COMM_WORLD);
    for (int other = 0; other < size; total += counts[other++])
        offsets[other] = total;

    void *all[FIELDS];
    for (int i = 0; i < FIELDS; i++) {
        MPI_Datatype row;
        MPI_Type_contiguous(fields[i].width, fields[i].type == MILLPOND_F64 ? MPI_DOUBLE : MPI_INT, &row);
        MPI_Type_commit(&row);
        all[i] = allocate(&fields[i], total);
        MPI_Allgatherv(fields[i].rows, mine, row, all[i], counts, offsets, row, MPI_COMM_WORLD);
        MPI_Type_free(&row);
    }
    lammps_command(lammps, "delete_atoms group all");
    lammps_create_atoms(lammps, total, all[ID], all[TYPE], all[X], all[V], all[IMAGE], 0);
    require(lammps_get_natoms(lammps) == total, "the saved atoms do not fit the input's box");
    for (int i = 0; i < FIELDS; i++)
        free(all[i]);
}

/* Gives the step that LAMMPS is then at. */
static int64_t restore(void)
{
    int64_t step;
    check(millpond_resume_count(atoms, "id", &count));
    for (int i = 0; i < FIELDS; i++)
        fields[i].rows = allocate(&fields[i], count);
    check(millpond_resume(atoms, &step));
    if (step >= 0) {
        replace_atoms();
        command("reset_timestep", step, "");
        lammps_command(lammps, "run 0 post no");
        report("restored", step);
    }
    for (int i = 0; i < FIELDS; i++)
        free(fields[i].rows);
    return step < 0 ? 0 : step;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    dumping = argc == 5 && strcmp(argv[4], "--dump") == 0;
    require(argc == 4 + dumping, "usage: melt INPUT DIRECTORY LAST_STEP [--dump]");

    char *flags[] = {argv[0], "-screen", "none", "-nocite"};
    lammps = lammps_open(4, flags, MPI_COMM_WORLD, NULL);
    require(lammps != NULL, "LAMMPS did not start");
    require(lammps_extract_setting(lammps, "tagint") == 4 && lammps_extract_setting(lammps, "imageint") == 4,
            "this needs a LAMMPS with 32-bit atom ids and image flags, which is the default");
    lammps_file(lammps, argv[1]);
    require(!lammps_has_error(lammps), "LAMMPS refused the input; see log.lammps");

    millpond_store *store;
    check(millpond_open_mpi(argv[2], MPI_COMM_WORLD, NULL, &store));
    check(millpond_stream_open(store, "atoms", "keep=2", &atoms));
    for (struct field *field = fields; field < fields + FIELDS; field++)
        check(millpond_protect_append(atoms, field->name, field->type, field->width, &field->rows, &count));

    for (int64_t step = restore(), last = atoll(argv[3]); step < last;) {
        int64_t steps = last - step < STEPS_PER_CHECKPOINT ? last - step : STEPS_PER_CHECKPOINT;
        command("run", steps, "post no");
        step += steps;
        /* Wraps atoms that have drifted out of the box, which lammps_create_atoms would drop. */
        lammps_command(lammps, "run 0 post no");
        require(!lammps_has_error(lammps), "LAMMPS failed; see log.lammps");
        report("saving", step);
        save(step);
    }

    check(millpond_close(store));
    lammps_close(lammps);
    return MPI_Finalize();
}
