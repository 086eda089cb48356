"""Steps' attributes, which are any JSON, in the forms that netCDF can hold."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import Array


def constant(text: str) -> Any:
    """The dataset's attribute, for one that is the same in every step."""
    value = json.loads(text)
    numbers = _numbers(value if isinstance(value, list) else [value])
    if numbers is None:
        return _text(text)
    numbers = numbers.astype(np.int8) if numbers.dtype.kind == "b" else numbers
    return numbers if isinstance(value, list) else numbers[0]


def coordinate(texts: Sequence[str | None]) -> Array | None:
    """A value for each step, where None stands for a step that lacks it.

    Numbers always make one, so that `time` does not come and go with the number of steps.
    """
    values = [None if text is None else json.loads(text) for text in texts]
    numbers = _numbers([np.nan if value is None else value for value in values])
    if numbers is not None and any(value is not None for value in values):
        return numbers
    if len(set(texts)) > 1:
        return np.array(["" if text is None else _text(text) for text in texts], object)
    return None


def _numbers(values: list[Any]) -> Array | None:
    """None unless all are numbers, and one type holds them exactly."""
    if not values or not all(isinstance(value, int | float) for value in values):
        return None
    array = np.array(values)
    pairs = zip(array.tolist(), values, strict=True)
    is_exact = array.dtype.kind != "O" and all(got == given or got != got for got, given in pairs)
    return array if is_exact else None


def _text(text: str) -> str:
    value = json.loads(text)
    return value if isinstance(value, str) and "\0" not in value else text
