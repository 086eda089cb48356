"""Element types, and users' values as arrays of them."""

from __future__ import annotations

import cmath
import functools
import reprlib
import sys
import warnings
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _dlpack, _native
from ._errors import Invalid


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Array: TypeAlias = NDArray[Any]
Value: TypeAlias = ArrayLike | SupportsDLPack

_ELEMENT_TYPES = _native.element_types()

# Asking a dtype for its name takes longer than a small put.
_names: dict[np.dtype[Any], str] = {}


def element_type(dtype: np.dtype[Any], variable: str) -> str:
    """The library's name for `dtype`, which may be in either byte order."""
    name = _names.get(dtype)
    if name is None:
        if dtype.name not in _ELEMENT_TYPES:
            hint = "; text goes in attrs, or encode it to bytes" if dtype.kind in "SUT" else ""
            raise Invalid(
                f'"{variable}" has the type {dtype}, which is none of {", ".join(_ELEMENT_TYPES)}{hint}'
            )
        name = _names[dtype] = dtype.name
    return name


def named_element_type(dtype: Any, variable: str) -> str:
    """The library's name for anything that NumPy takes as a type."""
    if isinstance(dtype, str) and dtype in _ELEMENT_TYPES:
        return dtype
    try:
        dtype = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise Invalid(f'the type of "{variable}": {error}') from None
    return element_type(dtype, variable)


@functools.cache
def numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        warnings.warn(
            "bfloat16 arrays appear as their bits, in uint16, because ml_dtypes is not installed",
            RuntimeWarning,
            stacklevel=3,
        )
        return np.dtype(np.uint16)
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def refuse_mask(value: Any, variable: str) -> None:
    # Importing numpy.ma is slow, and without it there is no masked array.
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        raise Invalid(f'the array for "{variable}" has a mask; give its .filled(), or .data and .mask apart')


def as_array(value: Any, variable: str) -> tuple[Array, str]:
    """`value` as an array, which shares its memory if it has any on the host, and its element type.

    A tensor of bfloat16 gives its bits, so that it needs no ml_dtypes.
    """
    if type(value) is not np.ndarray:
        refuse_mask(value, variable)
        try:
            value, element = _convert(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Invalid(f'the value for "{variable}" makes no array: {error}') from error
        if element:
            return value, element
    return value, element_type(value.dtype, variable)


def _convert(value: Any) -> tuple[Array, str | None]:
    """The array, and its element type where the array's own may not tell."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, getattr(torch, "Tensor", ())):
        return _from_torch(value, torch)
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8), None
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value), None
    if hasattr(value, "__dlpack__"):
        try:
            return _dlpack.to_array(value)
        except (BufferError, RuntimeError, TypeError, ValueError):
            # Arrow's booleans, for one, have no DLPack form.
            if not (hasattr(value, "__array__") and _dlpack.is_on_host(value)):
                raise
    array = np.asarray(value)
    # A buffer of C's char holds bytes, where a list of bytes objects is text.
    is_chars = array.dtype == "S1" and isinstance(array.base, memoryview)
    return array.view(np.uint8) if is_chars else array, None


def _from_torch(tensor: Any, torch: Any) -> tuple[Array, str | None]:
    """Its DLPack export would refuse a tensor with a gradient, and lose a pending negation."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "device_mesh"):
        raise TypeError("it is a DTensor; save it with millpond.torch, or put its to_local() as a block")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy(force=True), "bfloat16"
    return tensor.numpy(force=True), None


def fill_bytes(fill: Any, name: str, variable: str) -> bytes:
    """`fill` as one little-endian element. Floating types may round it, but not to infinity."""
    dtype = numpy_type(name)
    if name == "bfloat16" and dtype.kind == "u":
        raise Invalid(f'a fill value for "{variable}", which is bfloat16, needs ml_dtypes installed')
    number = fill.item() if isinstance(fill, np.generic | np.ndarray) and fill.ndim == 0 else fill
    element = _element(number, dtype) if isinstance(number, int | float | complex) else None
    if element is None:
        raise Invalid(f'fill={reprlib.repr(fill)} is no value of {name}, the type of "{variable}"')
    return (element if sys.byteorder == "little" else element.byteswap()).tobytes()


def _element(number: complex, dtype: np.dtype[Any]) -> Array | None:
    if dtype.kind != "c":
        if number.imag:
            return None
        number = number.real
    try:
        if dtype.kind in "biu":
            element = np.array(int(number.real)).astype(dtype)
            return element if element.item() == number else None
        with np.errstate(over="ignore"):
            element = np.array(number * 1.0 if isinstance(number, int) else number).astype(dtype)
        return element if cmath.isfinite(element.item()) == cmath.isfinite(number) else None
    except (OverflowError, ValueError):
        return None
