"""Checkpoints of several processes."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from ways import LOADS, SAVES, assert_same, dcp_load, dcp_save, direct_save

import millpond
from millpond.torch import StorageWriter, _planning, load, save


def whole(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"uneven": (7, 5), "one row": (1, 4), "empty": (0, 2), "big": (300, 200)}
    tensors = {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}
    return {**tensors, "brain": tensors["uneven"].bfloat16()}


def state(seed, mesh, *layouts):
    """Each tensor in each layout, and what every rank has whole."""
    sharded = [
        {
            name: distribute_tensor(tensor, mesh, layout, src_data_rank=None)
            for name, tensor in whole(seed).items()
        }
        for layout in layouts
    ]
    return {"sharded": sharded, "plain": whole(seed), "epoch": seed}


def test_four_ranks_save_and_three_or_one_load(ranks):
    def saving(rank, stream):
        mesh = init_device_mesh("cpu", (2, 2))
        layouts = [Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(0), Shard(0)], [Replicate()] * 2
        for number, way in enumerate(SAVES):
            way({**state(number, mesh, *layouts), f"own{rank}": torch.tensor(rank)}, stream, number)

    def loading(rank, stream):
        mesh = init_device_mesh("cpu", (3,))
        layouts = [Shard(1)], [Shard(0)], [Replicate()], [Shard(0)]
        for number in range(len(SAVES)):
            for way in LOADS:
                loaded = state(9, mesh, *layouts)
                way(loaded, stream[number])
                assert_same(loaded, state(number, mesh, *layouts))

    ranks(4, saving)
    ranks(3, loading)
    stream = millpond.open("out", mode="r").stream("s")
    for number in range(len(SAVES)):
        step, loaded = stream[number], {"sharded": [whole(9) for _ in range(4)]}
        load(loaded, step)
        assert_same(loaded, {"sharded": [whole(number)] * 4})
        assert [int(step[f"own{rank}"]) for rank in range(4)] == [0, 1, 2, 3]
        assert [len(step[name].blocks) for name in ("plain.big", "sharded.1.big", "sharded.3.big")] == [
            1,
            2,
            1,
        ]


def test_a_plan_is_kept_until_any_rank_changes(ranks):
    def member(rank, stream):
        mesh, exchange, exchanges = init_device_mesh("cpu", (2,)), _planning._exchange, []
        _planning._exchange = lambda *args: exchanges.append(number) or exchange(*args)
        for number, axis in enumerate([0, 0, 1, 1, 1, 1]):
            # Such as the statistics of a batch norm, of which one rank's are kept.
            saved = {**state(number, mesh, [Shard(axis)]), "differs": torch.tensor(rank)}
            direct_save(saved | ({"late": 1} if rank == 1 and number >= 4 else {}), stream, number)
            loaded = state(9, mesh, [Shard(0)])
            load(loaded, stream[number])
            assert_same(loaded, state(number, mesh, [Shard(0)]))
            assert ("late" in stream[number]) == (number >= 4)
            if number == 2:
                # The way of a group that has no backend for the CPU.
                dist.get_backend_config = lambda group: "cuda:nccl"
        assert exchanges == [0, 2, 4]

    ranks(2, member)


def test_the_older_sharded_tensor_and_a_save_without_collectives(ranks):
    def member(rank, stream):
        old = sharded_tensor.empty(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4)
        old.local_tensor().fill_(rank + 1)
        for number, way in enumerate(SAVES):
            way({"old": old}, stream, number)
        dcp.save({"old": old, "epoch": 3}, storage_writer=StorageWriter(stream, 3), use_collectives=False)
        assert [stream[number]["old"][:].tolist() for number in stream] == [[1, 1, 2, 2]] * 4

    ranks(2, member)


def test_a_subgroup_saves(ranks):
    def member(rank, stream):
        group = dist.new_group([1, 2])
        if rank > 0:
            with millpond.open("part", group="part", rank=rank - 1, size=2) as store:
                writer = StorageWriter(store.stream("s"), 0, process_group=group)
                dcp.async_save(
                    {f"own{rank}": 1, "all": 2}, storage_writer=writer, process_group=group
                ).result()
                assert {"own1", "own2", "all"} < set(store.stream("s")[0])

    ranks(3, member)


def test_one_ranks_failure_reaches_all_and_leaves_no_step(ranks):
    def member(rank, stream):
        mesh = init_device_mesh("cpu", (2,))
        short = DTensor.from_local(torch.ones(2 - rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
        failures = [
            ({"bad": {"b": 1}, "bad.b": 1} if rank else {}, "duplicated"),
            ({"sum": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, "(?i)partial"),
            ({f"own{rank}": (lambda: 0) if rank else 1}, "pickle"),
            ({"short": short}, "its placement gives"),
        ]
        for way in SAVES:
            for bad, message in failures:
                with pytest.raises((Exception, dcp.CheckpointException), match=message):
                    way({**state(0, mesh, [Shard(0)]), **bad}, stream, 0)
        direct_save(state(1, mesh, [Shard(0)]), stream, 1)
        assert stream.steps() == [1]

    ranks(2, member)


def test_mistakes_are_named(ranks):
    def member(rank, stream):
        sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        alone = stream.store.alone().stream(f"alone{rank}")
        with pytest.raises(millpond.Invalid, match="processes that do not save"):
            direct_save({"a": sharded}, alone, 0)
        with pytest.raises(dcp.CheckpointException, match="has 2 ranks, and the store was opened for 1"):
            dcp_save({"a": sharded}, alone, 0)
        with pytest.raises(millpond.Invalid, match="DTensor"), alone.write(0) as w:
            w.put("a", sharded)
        for number in range(2):
            direct_save({"a": sharded}, stream, number)
        with pytest.raises(dcp.CheckpointException, match="different steps"):
            dcp_load({"a": sharded}, stream[rank])

    ranks(2, member)


def test_a_rank_that_dies_in_a_save_leaves_the_checkpoint_before(ranks):
    class Fatal:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    def dying(rank, stream):
        mesh = init_device_mesh("cpu", (2,))
        direct_save(state(0, mesh, [Shard(0)]), stream, 0)
        with stream.write(1) as w:
            save({**state(1, mesh, [Shard(0)]), f"own{rank}": Fatal() if rank else 0}, w)
        with pytest.raises(millpond.Aborted):
            w.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    def resuming(rank, stream):
        loaded = {"sharded": [whole(9)]}
        load(loaded, stream.resume())
        assert_same(loaded, {"sharded": [whole(0)]})

    ranks(2, dying, status=-signal.SIGKILL)
    ranks(1, resuming)
