"""Steps of more than 16 ranks, of which a reader is told only the blocks that it asks for."""

import numpy as np
import pytest

import millpond
from deals import serve
from support import cli

SIZE = 42
GRID = np.arange(12 * 21.0).reshape(12, 21)
ROWS = [np.full((rank % 3, 2), rank) for rank in range(SIZE)]


def tile(rank):
    return slice(rank % 6 * 2, rank % 6 * 2 + 2), slice(rank // 6 * 3, rank // 6 * 3 + 3)


@pytest.fixture
def members(spawn):
    serve(spawn, "out")
    stores = [millpond.open("out", group="job", rank=rank, size=SIZE, run="1") for rank in range(SIZE)]
    for rank, store in enumerate(stores):
        with store.stream("s", drain="lazy").write(0) as w:
            w.put("grid", GRID[tile(rank)], shape=GRID.shape, start=[axis.start for axis in tile(rank)])
            w.put("sparse", np.array([rank]), shape=2 * SIZE, start=2 * rank, fill=-1)
            w.append("rows", ROWS[rank])
            w.put("time", 0.5)
    w.wait()
    yield stores
    for store in stores:
        store.close()


def check(step):
    assert np.array_equal(step["grid"][3:8, 4:19], GRID[3:8, 4:19])
    assert step["sparse"][8:13].tolist() == [4, -1, 5, -1, 6]
    assert np.array_equal(step["rows"][...], np.concatenate(ROWS))
    for rank in (0, 1, 20, SIZE - 1):
        assert np.array_equal(step["grid"].of_rank(rank), GRID[tile(rank)])
        assert np.array_equal(step["rows"].of_rank(rank), ROWS[rank])
        assert step["time"].of_rank(rank) == step["time"][...] == 0.5
    assert [block.rank for block in step["grid"].blocks] == list(range(SIZE))
    assert np.array_equal(step["grid"][...], GRID)


def test_each_member_and_a_stranger_read_any_part(members):
    for store in members:
        check(store.stream("s")[0])
    with millpond.open("out", mode="r") as store:
        check(store.stream("s")[0])
    cli("verify", "out")


def test_a_step_stays_whole_for_its_reader_when_it_drains_and_the_servers_stop(members):
    with millpond.open("out", mode="r") as reader:
        early, late = reader.stream("s")[0], reader.stream("s")[0]
        for store in members:
            store.drain()
            with store.stream("s").write(1) as w:
                w.put("time", 1.5)
        w.wait()
        check(early)
        for store in members:
            store.close()
        cli("down", "out")
        check(late)
