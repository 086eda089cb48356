"""Tables' key types, keys and values, in the forms that the native half takes."""

from __future__ import annotations

import contextlib
import operator
import re
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ._arguments import text
from ._arrays import Array, refuse_mask
from ._errors import Invalid

Key: TypeAlias = Any
"""An int, float, str or bytes, or a tuple of them, as the table was declared."""
KeyType: TypeAlias = type | str | np.dtype[Any] | tuple[type | str | np.dtype[Any], ...]
Value: TypeAlias = Any
"""Bytes, or anything with a buffer, such as an array."""

# A list of keys, or NumPy's letter for a kind of number with an array of 8-byte ones.
_Column: TypeAlias = list[Any] | tuple[str, Array]

_QUAD_FRACTION_BITS = 112
_QUAD_BIAS = 16383
_QUAD_INFINITE = 0x7FFF


class Columns(NamedTuple):
    """The keys of a bulk call, field by field."""

    length: int
    are_tuples: bool
    columns: list[_Column]


class _Quad(NamedTuple):
    """An IEEE binary128."""

    bits: int


def type_text(kind: Any) -> str:
    """A key type as the library reads it."""
    if isinstance(kind, np.dtype) and kind.names is not None:
        kind = tuple(kind[name] for name in kind.names)
    if isinstance(kind, tuple | list):
        return f"({', '.join(map(_field_text, kind))})"
    return _field_text(kind)


def _field_text(kind: Any) -> str:
    if isinstance(kind, str) and not re.fullmatch(r"[<>=]?[iuf]\d+", kind):
        return text("a key type", kind)
    if isinstance(kind, type | str | np.dtype):
        with contextlib.suppress(TypeError):
            dtype = np.dtype(kind)
            if dtype.kind != "O":
                return {"U": "str", "T": "str", "S": "bytes"}.get(dtype.kind, dtype.name)
    raise Invalid(
        f"{reprlib.repr(kind)} is no key type; give int, float, str, bytes, a NumPy type or a tuple of them"
    )


def named_type(described: str) -> str | tuple[str, ...]:
    """The reverse of `type_text`."""
    return tuple(described[1:-1].split(", ")) if described.startswith("(") else described


def fields_of(key: Any) -> tuple[Any, ...] | None:
    """The fields of a list or an array's row, which stand for a tuple."""
    if isinstance(key, np.void) and key.dtype.names:
        return tuple(key[name] for name in key.dtype.names)
    return tuple(key) if isinstance(key, list) or (isinstance(key, np.ndarray) and key.ndim == 1) else None


def plain_field(field: Any) -> int | float | str | bytes | _Quad:
    """A built-in value for one field of a key."""
    if isinstance(field, np.ndarray) and field.ndim == 0:
        field = field[()]
    if isinstance(field, str):
        return text("the key", field)
    if isinstance(field, bytes | bytearray | memoryview):
        return bytes(field)
    if isinstance(field, np.floating):
        with np.errstate(over="ignore", under="ignore"):
            return float(field) if np.isnan(field) or np.float64(field) == field else _quad(field)
    if not isinstance(field, bool | np.bool_ | np.timedelta64):
        with contextlib.suppress(TypeError):
            number = int(operator.index(field))
            if number.bit_length() > 127:
                raise Invalid(f"an integer of {number.bit_length()} bits does not fit any key type")
            return number
    raise Invalid(f"a key is made of int, float, str or bytes, not {reprlib.repr(field)}")


def _quad(number: np.floating[Any]) -> _Quad:
    exponent = max(int(np.frexp(number)[1]) - 1, 1 - _QUAD_BIAS)
    significand = int(np.ldexp(np.abs(number), _QUAD_FRACTION_BITS - exponent))
    # The significand's leading bit, which a subnormal number lacks, adds the last 1 to the exponent.
    magnitude = ((exponent + _QUAD_BIAS - 1) << _QUAD_FRACTION_BITS) + significand
    return _Quad(int(number < 0) << 127 | magnitude)


def long_double(bits: int) -> np.longdouble:
    """The nearest to a binary128."""
    exponent, fraction = divmod(bits % (1 << 127), 1 << _QUAD_FRACTION_BITS)
    high, low = divmod(fraction | (exponent > 0) << _QUAD_FRACTION_BITS, 1 << 64)
    significand = np.ldexp(np.longdouble(high), 64) + np.longdouble(low)
    with np.errstate(over="ignore", under="ignore"):
        size = np.ldexp(significand, max(exponent, 1) - _QUAD_BIAS - _QUAD_FRACTION_BITS)
    size = np.inf if exponent == _QUAD_INFINITE else size
    return np.longdouble(-size if bits >> 127 else size)


def key_columns(what: str, keys: Any) -> Columns:
    """A list or an array of keys. A 2-D or structured array has a tuple in each row."""
    keys = _many(what, keys)
    if isinstance(keys, list):
        return Columns(len(keys), False, [keys])
    if keys.ndim == 1 and keys.dtype.names is None:
        return Columns(len(keys), False, [_column(what, keys)])
    if keys.ndim == 1 and keys.dtype.names:
        fields = [keys[name] for name in keys.dtype.names]
    elif keys.ndim == 2 and keys.shape[1]:
        fields = list(keys.T)
    else:
        raise Invalid(f"{what} must have one key in each row, and have the shape {keys.shape}")
    return Columns(len(keys), True, [_column(what, field) for field in fields])


def _column(what: str, field: Array) -> _Column:
    kind = field.dtype.kind
    if field.ndim != 1 or kind not in "iufSUTO":
        raise Invalid(f"{what} must be made of int, float, str or bytes, not {field.dtype}")
    if kind in "iuf" and field.itemsize <= 8:
        return kind, np.ascontiguousarray(field, f"{kind}8")
    listed: list[Any] = field.tolist()
    return listed


def value_rows(values: Any) -> list[Value] | tuple[int, Array]:
    """A list of values, or an array whose rows are the values, with their count."""
    values = _many("values", values)
    if isinstance(values, list):
        return values
    return list(values) if values.dtype.kind == "O" else (len(values), values)


def _many(what: str, items: Any) -> list[Any] | Array:
    refuse_mask(items, what)
    if not isinstance(items, np.generic) and hasattr(items, "__array__"):
        array = np.asarray(items)
        if array.ndim:
            return array
    elif isinstance(items, Iterable) and not isinstance(items, str | bytes | bytearray | memoryview):
        return list(items)
    raise Invalid(f"{what} must be a list or an array, with one for each record, not {reprlib.repr(items)}")


def flat_bytes(value: Any) -> Array:
    """A value's bytes in C order. They are copied only if they lie otherwise."""
    refuse_mask(value, "value")
    if isinstance(value, np.ndarray | np.generic):
        if not value.dtype.hasobject and value.dtype.kind != "U":
            array = np.ascontiguousarray(value).reshape(-1)
            return array.view(np.uint8) if array.nbytes else np.empty(0, np.uint8)
    else:
        with contextlib.suppress(TypeError):
            view = memoryview(value)
            return np.frombuffer(view if view.c_contiguous and view.nbytes else view.tobytes(), np.uint8)
    hint = "; encode text" if isinstance(value, str) else ""
    raise Invalid(f"a value must be bytes, or an array of numbers, not {reprlib.repr(value)}{hint}")
