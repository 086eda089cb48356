"""Checkpoints of one process."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from ways import LOADS, SAVES, assert_same, direct_save

import millpond
from millpond.torch import StorageReader, StorageWriter, load, save

TYPES = "bool uint8 int8 int16 int32 int64 uint64 float16 bfloat16 float32 float64 complex64 complex128"
KEYS = ["a", "a/b", "a%2Fb", "a\\b", "", ".", "..", "zarr.json", ".millpond", "millpond.torch.index", "é\0"]


def varied(seed):
    generator = torch.Generator().manual_seed(seed)

    def noise(dtype):
        top = 2 if dtype == torch.bool else 100
        return torch.randint(top, (3, 4 * dtype.itemsize), generator=generator, dtype=torch.uint8).view(dtype)

    return {
        "types": {name: noise(getattr(torch, name)) for name in [*TYPES.split(), "float8_e4m3fn"]},
        **{key: noise(torch.int8) for key in [*KEYS, "é" * 200 + "1", "é" * 200 + "2"]},
        "views": [
            noise(torch.bfloat16).T,
            noise(torch.float32)[::2, 1::2],
            torch.tensor(seed),
            torch.ones(0, 3),
        ],
        "parameter": torch.nn.Parameter(noise(torch.float32)),
        "groups": [{"lr": seed / 10, "betas": (seed, 0.9), "names": ["x"] * seed, "none": None}],
        "epoch": seed,
    }


@pytest.mark.parametrize("loading", LOADS)
@pytest.mark.parametrize("saving", SAVES)
def test_every_kind_of_item_comes_back(stream, saving, loading):
    saving(varied(1), stream, 0)
    state = varied(2)
    loading(state, stream[0])
    assert_same(state, varied(1))


def test_a_checkpoint_loads_from_the_directory_without_its_model():
    with millpond.open("out") as store:
        for number in range(3):
            direct_save(varied(number), store.stream("s", keep=1), number)
    stream = millpond.open("out", mode="r").stream("s")
    assert stream.steps() == [2]
    assert_same(_load_state_dict_from_keys(storage_reader=StorageReader(stream[2])), varied(2))


@pytest.mark.parametrize("loading", LOADS)
def test_modules_load_themselves_and_types_convert(stream, loading):
    saved, loaded = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2).bfloat16()
    direct_save({"model": saved, "z": torch.tensor([1j])}, stream, 0)
    state = {"model": loaded, "z": torch.tensor([0j]).conj()}
    loading(state, stream[0])
    assert_same(loaded.state_dict(), saved.bfloat16().state_dict())
    assert (state["model"], state["z"].item()) == (loaded, 1j)


def test_autograd_notices_a_load(stream):
    direct_save({"w": torch.ones(2)}, stream, 0)
    w = torch.zeros(2, requires_grad=True)
    loss = (w * w).sum()
    load({"w": w}, stream[0])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_async_save_has_its_copy_when_it_returns(stream):
    state = {"w": torch.ones(1 << 20), "log": [1]}
    before = copy.deepcopy(state)
    future = dcp.async_save(state, storage_writer=StorageWriter(stream, 0))
    state["w"].zero_()
    state["log"].append(2)
    assert future.result().state_dict_metadata["w"].size == (1 << 20,)
    load(state, stream[0])
    assert_same(state, before)


def test_saving_in_the_background_beside_other_variables(stream):
    with stream.store.transaction() as tx:
        w = tx.write(stream, 0)
        save(varied(1), w, copy=False)
        save({"more": 1}, w)
        w.put("own", 5)
    tx.wait()
    state = {**varied(2), "more": 0}
    load(state, stream[0])
    assert_same(state, {**varied(1), "more": 1})


def test_a_state_that_changes_its_outline_is_planned_again(stream):
    one = torch.ones(2)
    states = [
        {"a": one},
        {"a": one.double()},
        {"a": torch.ones(3)},
        {"a": 1},
        {"a.b": one},
        {"a": {"b": one}},
    ]
    for number, state in enumerate(states):
        direct_save(state, stream, number)
        assert_same(_load_state_dict_from_keys(storage_reader=StorageReader(stream[number])), state)


class Renaming(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        super().set_up_planner({"new": state_dict}, storage_meta, is_coordinator)


def test_another_planner_is_used_or_refused_and_never_ignored(stream):
    state, writer = {"w": torch.ones(2)}, StorageWriter(stream, 0)
    with pytest.raises(dcp.CheckpointException, match="async_stager="):
        dcp.async_save(state, storage_writer=writer, planner=Renaming()).result()
    stager = dcp.staging.BlockingAsyncStager()
    dcp.async_save(
        state, storage_writer=StorageWriter(stream, 1), planner=Renaming(), async_stager=stager
    ).result()
    dcp.save(state, storage_writer=StorageWriter(stream, 2), planner=Renaming())
    assert {number: "new.w" in stream[number] for number in stream} == {1: True, 2: True}


def test_a_state_that_does_not_fit_fills_nothing(stream):
    direct_save({"a": torch.ones(2), "b": torch.ones(2)}, stream, 0)
    a = torch.zeros(2)
    for other, message in [({"c": 1}, "Missing key.* c"), ({"b": torch.ones(3)}, "Size mismatch.* b")]:
        with pytest.raises(millpond.Invalid, match=f'step 0 of "s".*{message}'):
            load({"a": a, **other}, stream[0])
    assert not a.any()
    load({"a": a, "c": 1}, stream[0], strict=False)
    assert a.all()


def test_a_failed_save_cannot_be_committed(stream):
    with stream.write(0) as w, pytest.raises(millpond.Invalid, match="meta"):
        save({"a": torch.ones(2), "b": torch.empty(2, device="meta")}, w)
    direct_save({}, stream, 1)
    assert stream.steps() == [1]


def test_mistakes_are_named(stream):
    direct_save({"a": 1}, stream, 0)
    for number, attrs in [(1, {}), (2, {"millpond.torch": 2})]:
        with stream.write(number) as w:
            w.attrs = attrs
    with stream.write(3) as w:
        save({"a": 1}, w)
        w.sub("extra", count=1, optional=True).abort("lost")
    w.wait()
    mistakes = {
        "needs a stream": lambda: StorageWriter("out", 0),
        "needs the writer": lambda: save({}, stream),
        "must be a dict": lambda: load(torch.nn.Linear(1, 1), stream[0]),
        "no checkpoint yet": lambda: StorageReader(None),
        "not saved by millpond.torch": lambda: StorageReader(stream[1]),
        "format 2": lambda: StorageReader(stream[2]),
        "no whole checkpoint": lambda: StorageReader(stream[3]),
        "writes step 4": lambda: dcp.save({}, storage_writer=StorageWriter(stream, 4), checkpoint_id="x"),
        "reads step 0": lambda: dcp.load({}, storage_reader=StorageReader(stream[0]), checkpoint_id="1"),
        "another process": lambda: pickle.dumps(StorageWriter(stream, 4)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(millpond.Invalid, match=message):
            mistake()
    with pytest.raises(dcp.CheckpointException, match="rewind"):
        dcp.save({"a": 2}, storage_writer=StorageWriter(stream, 0))
