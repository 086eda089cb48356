"""What `put` and `append` take besides NumPy's arrays. PyTorch's own tensors are in pytorch/."""

import array
import ctypes
import gc
import mmap
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import millpond
from support import wait_for

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13
# Where a DLTensor has these, and their types.
FIELDS = {
    "data": (0, ctypes.c_uint64),
    "device": (8, ctypes.c_int32),
    "code": (20, ctypes.c_uint8),
    "lanes": (22, ctypes.c_uint16),
    "byte_offset": (40, ctypes.c_uint64),
    "major": (-32, ctypes.c_uint32),
}
pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Producer:
    """Has only DLPack. NumPy makes the capsule, and `fields` then overwrite what that says."""

    def __init__(self, array, on=CPU, **fields):
        self.array, self.on, self.fields = array, on, fields

    def __dlpack_device__(self):
        return self.on, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        capsule = self.array.__dlpack__(max_version=max_version)
        tensor = (
            pointer(capsule, b"dltensor_versioned") + 32 if max_version else pointer(capsule, b"dltensor")
        )
        for name, value in self.fields.items():
            offset, kind = FIELDS[name]
            kind.from_address(tensor + offset).value = value
        return capsule


class Old(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__()


class OnDevice(Producer):
    """Its memory cannot be read from here, but it makes a copy when it is asked as the standard says."""

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        moves = dl_device == (CPU, 0) and copy is not False
        source = Producer(self.array.copy()) if moves else Producer(self.array, device=self.on, data=8)
        return source.__dlpack__(max_version=max_version)


def stored(store, value, **options):
    stream = store.stream("s")
    with stream.write(len(stream)) as w:
        w.put("a", value, **options)
    w.wait()
    return stream[w.number]["a"][...]


@pytest.mark.parametrize("producer", [Producer, Old])
def test_every_type_and_layout(store, producer):
    cube = np.arange(24).reshape(2, 3, 4)
    arrays = [cube.astype(code) for code in "?bhilBHILefdFD"]
    arrays += [cube.T, cube[:, ::-1, 1::2], cube[:, :0], np.array(2.5)]
    for given in arrays:
        assert_array_equal(stored(store, producer(given)), given, strict=True)


def test_read_only_pinned_and_offset_memory(store):
    repeated = np.broadcast_to(np.arange(3), (2, 3))
    assert_array_equal(stored(store, Producer(repeated)), repeated)
    assert_array_equal(stored(store, Producer(repeated, CUDA_PINNED, device=CUDA_PINNED)), repeated)
    assert_array_equal(stored(store, Producer(np.arange(5)[:3], byte_offset=16)), [2, 3, 4])


def test_bfloat16_in_blocks_and_rows(store):
    values = np.array([1.5, -2, 3e38], ml_dtypes.bfloat16)
    brain = Producer(values.view(np.uint16), code=4)
    assert_array_equal(stored(store, brain, shape=4, start=1, fill=0)[1:], values, strict=True)
    with store.stream("rows").write(0) as w:
        w.append("a", brain)
        w.append("a", values)
    w.wait()
    assert_array_equal(store.stream("rows")[0]["a"][...], np.tile(values, 2), strict=True)


@pytest.mark.parametrize("copy", [True, False])
def test_the_memory_is_held_until_it_is_copied_and_no_longer(store, copy):
    given = np.arange(1 << 20)
    alive = weakref.ref(given)
    with store.stream("s").write(0) as w:
        w.put("a", Producer(given), copy=copy)
        del given
    w.wait()
    assert_array_equal(store.stream("s")[0]["a"][...], np.arange(1 << 20))
    wait_for(lambda: w.done() and gc.collect() >= 0 and alive() is None, "the producer's array to be freed")


@pytest.mark.parametrize("device", [CUDA, CUDA_MANAGED])
@pytest.mark.parametrize("copy", [True, False])
def test_a_tensor_on_a_device_is_copied_off_it(store, device, copy):
    assert_array_equal(stored(store, OnDevice(np.arange(6.0), device), copy=copy), np.arange(6.0))


class NoCapsule(Producer):
    def __dlpack__(self, **options):
        return 7


ONES = np.ones(4, np.uint8)
REFUSED = {
    "cannot copy": (Old(ONES, CUDA, device=CUDA, data=8), "on CUDA device 0.*copy it there first"),
    "does not copy": (Producer(ONES, CUDA, device=CUDA, data=8), "on CUDA device 0"),
    "denies its device": (Producer(ONES, CPU, device=10, data=8), "on ROCm device 0"),
    "float8": (Producer(ONES, code=10), "type 10 of 8 bits"),
    "vectors": (Producer(ONES, lanes=4), "4 lanes"),
    "no memory": (Producer(ONES, data=0), "no memory"),
    "newer": (Producer(ONES, major=2), "DLPack 2"),
    "no capsule": (NoCapsule(ONES), "no unused DLPack capsule"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_cause_and_leaves_the_step_open(store, case):
    producer, message = REFUSED[case]
    with store.stream("s").write(0) as w:
        for call in (w.put, w.append):
            with pytest.raises(millpond.Invalid, match=f'"a".*{message}'):
                call("a", producer)
        w.put("b", 1)
    w.wait()
    assert list(store.stream("s")[0]) == ["b"]


def test_array_is_the_way_out_on_the_host_only(store):
    class Both(NoCapsule):
        def __array__(self, dtype=None, copy=None):
            return self.array

    assert_array_equal(stored(store, Both(ONES)), ONES)
    with pytest.raises(millpond.Invalid):
        stored(store, Both(ONES, CUDA))


def test_the_buffer_protocol(store):
    mapped = mmap.mmap(-1, 3)
    mapped[:] = b"abc"
    letters = np.frombuffer(b"abc", np.uint8)
    for given, expected in [
        (bytearray(b"abc"), letters),
        (mapped, letters),
        (memoryview(b"aXbXc")[::2], letters),
        (memoryview(b"abc").cast("c"), letters),
        (ctypes.create_string_buffer(b"abc", 3), letters),
        (array.array("f", [1, 2]), np.array([1, 2], "f")),
        ((ctypes.c_int16 * 2 * 2)((1, 2), (3, 4)), np.array([[1, 2], [3, 4]], "h")),
        ((ctypes.c_int32.__ctype_be__ * 2)(1, 2), np.array([1, 2], "i")),
    ]:
        assert_array_equal(stored(store, given), expected, strict=True)
    with pytest.raises(millpond.Invalid, match="text goes in attrs"):
        stored(store, [b"a", b"b"])
