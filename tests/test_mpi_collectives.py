"""Collectives, MPI-IO, clocks and randomness under `run --log-messages`. The programs check themselves."""

from pathlib import Path

import pytest

from replays import report

pytest_plugins = ["replays"]

PARTS = {
    "moves": "bcast,gather,scatter,allgather,alltoall,alltoallw,overlapping,neighbours,large counts,errors",
    "reductions": "reduce,allreduce,scan,exscan,reduce_scatter_block,reduce_scatter,"
    "same everywhere,freed while pending,errors",
    "files": "offsets,pointers,views,ordered,errors",
    "ambient": "ambient",
}


def build(mpi, name):
    return mpi.build(f"collectives/{name}.c", "-pthread")


def run(logged, mpi, size, name, deaths):
    """Runs the program to its end. `deaths` says after which part each of some ranks is killed."""
    variables = {f"DIE_{rank}": part for rank, part in deaths.items()}
    job = logged(mpi, size, build(mpi, name), env={"UNDER_LAYER": 1} | variables)
    assert job.finish().splitlines() == PARTS[name].split(",")
    assert report(job)["restarts"] == len(deaths)
    return job


@pytest.mark.parametrize("name", PARTS)
def test_the_programs_pass_without_the_layer(mpi, plain, name):
    assert plain(mpi, 2, build(mpi, name)).finish().splitlines() == PARTS[name].split(",")


# Five ranks are the fewest that take the trees.
@pytest.mark.parametrize(("size", "deaths"), [(1, {}), (2, {}), (5, {0: "scatter", 3: "overlapping"})])
def test_collectives_move_data_and_log_no_event(mpi, logged, size, deaths):
    job = run(logged, mpi, size, "moves", deaths)
    assert report(job)["message events"] == 0


@pytest.mark.parametrize(("size", "deaths"), [(1, {}), (4, {}), (5, {1: "scan", 4: "freed while pending"})])
def test_reductions(mpi, logged, size, deaths):
    run(logged, mpi, size, "reductions", deaths)


def test_a_replay_repeats_no_change_of_a_file_and_reads_what_is_gone(mpi, logged):
    run(logged, mpi, 3, "files", {0: "ordered", 1: "open file", 2: "errors"})
    # The second of two rounds of writing, which a repeated truncation or write would have damaged.
    kept = memoryview(Path("kept").read_bytes()).cast("i")
    assert kept.tolist() == list(range(1, 900_001))
    assert not any(Path(name).exists() for name in ("pointers", "views", "ordered"))


def test_a_replay_reads_the_same_clocks_and_randomness_and_waits_as_long(mpi, logged):
    run(logged, mpi, 2, "ambient", {1: "read"})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("MPI_Bcast", "8 bytes came for a buffer of 4"),
        ("MPI_File_open", "absent: No such file or directory"),
        ("MPI_File_write_shared", "independent access at the shared file pointer cannot be replayed"),
    ],
)
def test_what_cannot_go_on_ends_the_job_by_name(open_mpi, logged, call, message):
    job = logged(open_mpi, 2, build(open_mpi, "stops"), call)
    job.finish(1)
    assert f"{call}: {message}" in job.stderr
