"""Arrays to write, and ways to check that they came back."""

import ml_dtypes
import numpy as np

ELEMENT_TYPES = [
    *["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float16", "bfloat16", "float32", "float64", "complex64", "complex128"],
]


def random_array(element_type, shape, seed=0):
    """Random bits, so that floats include NaNs with payloads."""
    dtype = np.dtype(ml_dtypes.bfloat16 if element_type == "bfloat16" else element_type)
    count = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(seed).integers(2 if dtype.kind == "b" else 256, size=count, dtype=np.uint8)
    return bits.view(dtype).reshape(shape)


def assert_same(got, expected):
    """Equal in shape, type and bits. `expected` may be in the other byte order."""
    got, expected = np.asarray(got), np.asarray(expected)
    if not expected.dtype.isnative:
        expected = expected.byteswap().view(expected.dtype.newbyteorder())
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    same = got.tobytes() == expected.tobytes()
    assert same, f"{got}\ndiffers from\n{expected}"


def write_step(stream, number, **arrays):
    """Commit whole arrays, or else "n", the step's number."""
    with stream.write(number) as w:
        for name, array in (arrays or {"n": number}).items():
            w.put(name, array)
    w.wait()
    return w


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def write_file(store, name, data, **options):
    with store.file(name, "w", **options) as f:
        f.write(data)


def read_file(store, name):
    with store.file(name) as f:
        return f.read()
