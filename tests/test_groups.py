"""Several processes that write steps together."""

from pathlib import Path

import numpy as np
import pytest

import millpond
from samples import assert_same, write_step
from support import wait_for

FIELD = np.arange(5 * 4.0).reshape(5, 4)


def read(out, stream="s"):
    return millpond.open(out, mode="r").stream(stream)


def particles(rank):
    return np.full((rank % 3, 2), rank)


@pytest.mark.parametrize("mpi", [False, True], ids=["name", "mpirun"])
@pytest.mark.parametrize(("size", "next_size"), [(1, 3), (3, 7), (7, 1)])
def test_checkpoint_and_resume_at_another_size(ranks, out, memory_dir, size, next_size, mpi):
    own_particles = [particles(rank) for rank in range(7)]

    def simulate(member):
        rows = member.share(len(FIELD))  # With 7 ranks, two have no rows.
        with member.open(out) as store:
            stream = store.stream("s", keep=2)
            assert (store.rank, store.size) == (member.rank, member.size)
            field, done = FIELD[rows].copy(), -1
            if last := stream.resume():
                field, done = last["field"][rows], last.number
            for number in range(done + 1, done + 4):
                field += 1
                with stream.write(number) as w:
                    w.put("field", field, shape=FIELD.shape, start=(rows.start, 0))
                    w.append("particles", own_particles[member.rank])
                    w.put("everyone", [1, 2])
                    w.attrs["rank"] = w.attrs[f"from {member.rank}"] = member.rank
                    if member.rank == member.size - 1:
                        w.put("one", number)
        return done

    assert ranks(size, simulate, mpi) == [-1] * size
    assert ranks(next_size, simulate, mpi) == [2] * next_size

    assert list(memory_dir.iterdir()) == []
    assert read(out).steps() == [4, 5]
    step = read(out)[5]
    assert_same(step["field"], FIELD + 6)
    assert_same(step["particles"], np.concatenate(own_particles[:next_size]))
    assert (step["everyone"][:].tolist(), step["one"][()], step.ranks) == ([1, 2], 5, next_size)
    assert step.attrs == {"rank": 0, **{f"from {rank}": rank for rank in range(next_size)}}
    for rank in range(next_size):
        assert_same(step["particles"].of_rank(rank), own_particles[rank])


def test_ranks_may_write_nothing(ranks, out):
    def write(member):
        with member.open(out) as store:
            with store.stream("s").write(0) as w:
                if member.rank == 1:
                    w.put("field", FIELD, shape=FIELD.shape)
                if member.rank == 2:
                    w.put("field", FIELD[:0], shape=FIELD.shape, start=(5, 0))
                    w.append("nothing", np.zeros((0, 3)))
            with store.stream("s").write(1):
                pass

    ranks(3, write)
    step = read(out)[0]
    assert_same(step["field"], FIELD)
    assert [step["field"].of_rank(rank).shape for rank in range(3)] == [(0, 4), (5, 4), (0, 4)]
    assert step["nothing"].shape == (0, 3)
    assert list(read(out)[1]) == []


MISTAKES = {
    "shape": lambda w, rank: w.put("a", np.zeros(2), shape=4 + rank, start=2 * rank),
    "type": lambda w, rank: w.put("a", np.zeros(2, ["f4", "f8"][rank]), shape=4, start=2 * rank),
    "hole": lambda w, rank: w.put("a", np.zeros(2), shape=5, start=3 * rank),
    "overlap": lambda w, rank: w.put("a", np.zeros(2), shape=3, start=rank),
    "overlap with fill": lambda w, rank: w.put("a", np.zeros(2), shape=9, start=rank, fill=0),
    "overlap as large as a hole": lambda w, rank: w.put("a", np.zeros(2), shape=4, start=rank),
    "contents": lambda w, rank: w.put("a", [1, rank]),
    "row length": lambda w, rank: w.append("a", np.zeros((2, 2 + rank))),
    "put and append": lambda w, rank: (w.put, w.append)[rank]("a", np.zeros(2)),
    "variable and group": lambda w, rank: w.put(["a", "a/b"][rank], 0),
}


def test_ranks_that_disagree_abort_the_step_and_lose_nothing(ranks, out):
    mistakes = MISTAKES

    def write(member):
        errors = {}
        with member.open(out) as store:
            stream = store.stream("s", keep=1)
            with stream.write(0) as w:
                w.put("good", 1)
            for name, mistake in mistakes.items():
                with stream.write(1) as w:
                    mistake(w, member.rank)
                try:
                    w.wait()
                except millpond.Aborted as error:
                    errors[name] = error
        return errors

    for errors in ranks(2, write):
        assert list(errors) == list(MISTAKES)
        for error in errors.values():
            assert error.step == 1
            assert 'step 1 of "s"' in str(error)
            assert '"a"' in str(error)
        for name, words in {"shape": "5", "type": "float32", "hole": "fill", "overlap": "overlap"}.items():
            assert words in str(errors[name])
    assert read(out).steps() == [0]


@pytest.mark.parametrize("call", ["write", "close"])
def test_an_abort_that_nobody_waited_for_is_raised_later(store, call):
    stream = store.stream("s")
    with stream.write(0) as w:
        w.put("a", [1], shape=2)
    wait_for(w.done)
    with pytest.raises(millpond.Aborted) as caught:
        stream.write(1) if call == "write" else store.close()
    assert caught.value.step == 0
    store.close()


def test_one_ranks_exception_aborts_the_step_for_all(ranks, out):
    def write(member):
        with member.open(out) as store:
            # Rank 0 would otherwise be gone before the others have joined.
            with store.stream("all here").write(0) as w:
                pass
            w.wait()
            try:
                with store.stream("s").write(0) as w:
                    w.append("a", [1 / member.rank])
            except ZeroDivisionError:
                pass
            with pytest.raises(millpond.Aborted) as caught:
                w.wait()
            return str(caught.value)

    for message in ranks(3, write):
        assert "ZeroDivisionError" in message
    assert read(out).steps() == []


def test_open_and_commit_wait_for_no_rank(ranks, out):
    def write(member):
        with member.open(out) as store, store.stream("s").write(0) as w:
            w.append("a", [member.rank])

    with millpond.open(out, group="test", rank=0, size=2) as store:
        stream = store.stream("s")
        with stream.write(0) as w:
            w.append("a", [0])
        with pytest.raises(millpond.Timeout) as caught:
            w.wait(timeout=0.05)
        assert caught.value.step == 0
        assert not w.done()
        assert stream.steps() == []
        ranks.start(2, write, only=[1]).results()
        w.wait()
        assert stream[0]["a"][:].tolist() == [0, 1]


def test_a_rank_that_closes_before_voting_aborts_the_step(ranks, out):
    with millpond.open(out, group="test", rank=0, size=2) as store:
        with store.stream("s").write(0) as w:
            w.put("a", 1)
        ranks.start(2, lambda member: member.open(out).close(), only=[1]).results()
        with pytest.raises(millpond.Aborted, match="rank 1"):
            w.wait()


def test_a_rank_cannot_join_twice_in_one_run(ranks, out):
    def intrude(member):
        with pytest.raises(millpond.Conflict) as caught, member.open(out, run="one") as store:
            with store.stream("s").write(0) as w:
                w.append("a", [-1])
            w.wait()
        return str(caught.value)

    def write(member):
        with member.open(out, run="one") as store, store.stream("s").write(0) as w:
            w.append("a", [1])

    with millpond.open(out, group="test", rank=0, size=2, run="one") as store:
        with store.stream("s").write(0) as w:
            w.append("a", [0])
        (message,) = ranks.start(2, intrude, only=[0]).results()
        assert "rank 0" in message
        ranks.start(2, write, only=[1]).results()
    assert read(out)[0]["a"][:].tolist() == [0, 1]


@pytest.mark.parametrize(
    "run_of",
    [
        lambda attempt: ({"run": attempt}, {}),
        lambda attempt: ({}, {"MILLPOND_ATTEMPT": attempt}),
        lambda attempt: ({}, {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": attempt}),
        lambda attempt: ({}, {"TORCHELASTIC_RUN_ID": "x", "TORCHELASTIC_RESTART_COUNT": attempt}),
    ],
    ids=["keyword", "attempt", "slurm", "torchrun"],
)
def test_a_new_run_fences_the_old_one_and_never_mixes_with_it(ranks, out, run_of):
    def start(attempt, only):
        options, variables = run_of(attempt)

        def write(member):
            with member.open(out, **options) as store:
                with store.stream("s").write(0) as w:
                    w.append("attempt", [attempt])
                print("voted")
                try:
                    w.wait()
                except millpond.Error as error:
                    return error

        return ranks.start(2, write, only=only, env=variables)

    straggler = start(0, only=[0])
    straggler.processes[0].wait_for_output("voted")
    first = start(1, only=[1])
    first.processes[0].wait_for_output("voted")
    assert start(1, only=[0]).results() == first.results() == [None]
    assert isinstance(straggler.results()[0], millpond.Aborted)
    assert read(out)[0]["attempt"][:].tolist() == [1, 1]


def test_rewind_is_collective(ranks, out):
    def write(member):
        with member.open(out) as store:
            stream = store.stream("s")
            for value, numbers in (("old", range(4)), ("new", range(2, 3))):
                stream.rewind(numbers.start - 1)
                for number in numbers:
                    with stream.write(number) as w:
                        w.append(value, [member.rank])

    ranks(3, write)
    assert {number: list(read(out)[number]) for number in read(out)} == {0: ["old"], 1: ["old"], 2: ["new"]}


def test_a_rank_writes_alone_beside_its_group(ranks, out):
    def write(member):
        with member.open(out) as store:
            with store.alone() as alone:
                assert (alone.rank, alone.size) == (0, 1)
                with alone.stream("own").write(member.rank) as w:
                    w.put("rank", member.rank)
            with store.stream("s").write(0) as w:
                w.append("rank", [member.rank])

    ranks(3, write)
    assert [read(out, "own")[number]["rank"][()] for number in range(3)] == [0, 1, 2]
    assert read(out)[0]["rank"][:].tolist() == [0, 1, 2]


def test_the_halves_of_a_communicator_are_separate_groups(ranks, out):
    def write(member):
        half = member.comm.Split(member.rank % 2)
        with millpond.open(out, half) as store, store.stream(f"s{member.rank % 2}").write(0) as w:
            w.append("ranks", [member.rank])

    ranks(4, write, mpi=True)
    assert [read(out, name)[0]["ranks"][:].tolist() for name in ("s0", "s1")] == [[0, 2], [1, 3]]


def test_every_rank_resumes_the_same_step_although_a_newer_one_appears(ranks, store, out):
    def resume(member):
        with member.open(out) as store:
            number = store.stream("s").resume().number
            Path(f"resumed {member.rank}").touch()
            wait_for(Path("resumed 1").exists)
            return number

    stream = store.stream("s")
    write_step(stream, 0)
    first = ranks.start(2, resume, only=[0])
    wait_for(Path("resumed 0").exists)
    write_step(stream, 1)
    assert ranks.start(2, resume, only=[1]).results() == first.results() == [0]
