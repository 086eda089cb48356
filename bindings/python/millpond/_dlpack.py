"""DLPack producers as arrays. NumPy's own import knows no bfloat16."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

_VERSION = (1, 0)
_CPU = 1
# With CUDA's and ROCm's pinned memory. Managed memory is not here: a kernel may still be writing to it.
_HOST_DEVICES = (_CPU, 3, 11)
_DEVICE_NAMES = {2: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 13: "CUDA", 14: "oneAPI"}

# By DLPack's type code and bits.
_ELEMENT_TYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (5, 64): "complex64",
    (5, 128): "complex128",
    (6, 8): "bool",
}


class _Tensor(ctypes.Structure):
    """DLTensor, with which a DLManagedTensor begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since those of ctypes.pythonapi are shared with the program.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Memory:
    """The base of an array. The capsule is never marked as used, so it frees the tensor when it goes."""

    def __init__(self, capsule: object, tensor: _Tensor, dtype: np.dtype[Any]) -> None:
        self._capsule = capsule
        strides = tensor.strides[: tensor.ndim] if tensor.strides else None
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data + tensor.byte_offset, True),
            "shape": tuple(tensor.shape[: tensor.ndim]),
            "strides": tuple(stride * dtype.itemsize for stride in strides) if strides else None,
            "typestr": dtype.str,
        }


def is_on_host(producer: Any) -> bool:
    return not hasattr(producer, "__dlpack_device__") or producer.__dlpack_device__()[0] in _HOST_DEVICES


def to_array(producer: Any) -> tuple[NDArray[Any], str]:
    """Its elements, with bfloat16 as bits, and their type. Only what is on a device is copied."""
    capsule = _export(producer) if is_on_host(producer) else _export_copy(producer)
    tensor = _tensor(capsule)
    if tensor.device_type not in _HOST_DEVICES:
        raise BufferError(_stays_on(tensor.device_type, tensor.device_id))
    element = _ELEMENT_TYPES.get((tensor.code, tensor.bits))
    if element is None or tensor.lanes != 1:
        lanes = "" if tensor.lanes == 1 else f" in {tensor.lanes} lanes"
        raise BufferError(f"DLPack's type {tensor.code} of {tensor.bits} bits{lanes} is no element type")
    dtype = np.dtype("uint16" if element == "bfloat16" else element)
    shape = tensor.shape[: tensor.ndim]
    if 0 in shape:
        return np.empty(shape, dtype), element
    if not tensor.data:
        raise BufferError("it has no memory")
    return np.asarray(_Memory(capsule, tensor, dtype)), element


def _export(producer: Any) -> object:
    try:
        return producer.__dlpack__(max_version=_VERSION)
    except TypeError:
        return producer.__dlpack__()


def _export_copy(producer: Any) -> object:
    """The producer makes the copy, since only it can wait for the device's work."""
    try:
        return producer.__dlpack__(max_version=_VERSION, dl_device=(_CPU, 0), copy=True)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BufferError(f"{_stays_on(*producer.__dlpack_device__())} ({error})") from error


def _tensor(capsule: object) -> _Tensor:
    if _is_capsule(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor"))
    if not _is_capsule(capsule, b"dltensor_versioned"):
        raise BufferError("its __dlpack__ gave no unused DLPack capsule")
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != _VERSION[0]:
        raise BufferError(f"it uses DLPack {managed.major}, and Millpond knows version {_VERSION[0]}")
    tensor: _Tensor = managed.tensor
    return tensor


def _stays_on(kind: int, number: int) -> str:
    device = f"{_DEVICE_NAMES.get(kind, f'type {kind}')} device {number}"
    return f"it is on {device}, and its library gave no copy in host memory; copy it there first"
