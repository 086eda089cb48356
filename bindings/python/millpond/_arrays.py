"""Element types, and users' values as arrays of them."""

from __future__ import annotations

import cmath
import functools
import reprlib
import sys
import warnings
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import Invalid

Array: TypeAlias = NDArray[Any]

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


def as_array(value: Any, variable: str) -> Array:
    """`value` as an array, which shares its memory if it has any."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    refuse_mask(value, variable)
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise Invalid(f'the value for "{variable}" makes no array: {error}') from error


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
