"""Checks of plain arguments, so that a bad one is `Invalid` and is named."""

from __future__ import annotations

import numbers
import operator
import os
import reprlib
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, SupportsIndex, TypeAlias

from ._errors import Invalid

Lengths: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
Time: TypeAlias = float | str | timedelta
Setting: TypeAlias = float | str | timedelta | os.PathLike[str] | None

INTEGER_MAX = 2**63 - 1
RANK_MAX = 2**32 - 1


def integer(what: str, value: Any, least: int = 0, most: int = INTEGER_MAX) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise Invalid(f"{what} must be an integer, not {reprlib.repr(value)}")
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise Invalid(f"{what} must be {bound}, not {number}")
    return number


def step_or_none(what: str, value: Any) -> int | None:
    """A step number, where -1 stands for none."""
    number = integer(what, value, least=-1)
    return None if number < 0 else number


def lengths(what: str, value: Any) -> list[int]:
    """A number for each axis. One number alone is for one axis."""
    try:
        items = list(value)
    except TypeError:
        items = [value]
    for item in items:
        if type(item) is not int or not 0 <= item <= INTEGER_MAX:
            return [integer(f"each entry of {what}", item) for item in items]
    return items


def text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Invalid(f"{what} must be text, not {reprlib.repr(value)}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise Invalid(f"{what} {reprlib.repr(value)} cannot be written as UTF-8") from None
    return value


def choice(what: str, value: Any, choices: tuple[str, ...]) -> int:
    """The position of `value` among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise Invalid(f"{what} must be one of {', '.join(map(repr, choices))}, not {reprlib.repr(value)}")
    return choices.index(value)


def setting(name: str, value: Any) -> str:
    """A value as it would be typed after a flag. The library reads it."""
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    if isinstance(value, os.PathLike | bytes):
        value = os.fsdecode(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise Invalid(f"{name} must be a number, text, a path or a timedelta, not {reprlib.repr(value)}")
    return text(name, value)


def settings(values: dict[str, Any]) -> list[tuple[str, str]]:
    """Those that are not None, as text."""
    return [(name, setting(name, value)) for name, value in values.items() if value is not None]


def time_limit(timeout: Time | None) -> str | None:
    return None if timeout is None else setting("timeout", timeout)
