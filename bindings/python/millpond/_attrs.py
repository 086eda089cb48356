"""The attributes of a step that is being written."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from . import _native
from ._arguments import text
from ._errors import Invalid, NotFound


class Attrs(MutableMapping[str, Any]):
    """Names with JSON values. A value is checked and copied when it is assigned."""

    def __init__(self, writer: _native.Writer) -> None:
        self._writer = writer
        self._texts: dict[str, str] = {}

    def __setitem__(self, name: str, value: Any) -> None:
        text("an attribute's name", name)
        try:
            encoded = json.dumps(_plain(value), ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise Invalid(f'the attribute "{name}" is no JSON value: {error}') from None
        except RecursionError:
            raise Invalid(f'the attribute "{name}" holds itself, or is nested too deeply') from None
        self._writer.set_attr(name, text(f'the attribute "{name}"', encoded))
        self._texts[name] = encoded

    def __getitem__(self, name: str) -> Any:
        self._require(name)
        return json.loads(self._texts[name])

    def __delitem__(self, name: str) -> None:
        self._require(name)
        self._writer.remove_attr(name)
        del self._texts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _require(self, name: str) -> None:
        if name not in self._texts:
            raise NotFound(f"this rank has set no attribute {name!r}")


def _plain(value: Any) -> Any:
    """`value` in Python's own types, refusing what would not come back equal."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind not in "mM":
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {text("each key in it", key): _plain(item) for key, item in value.items()}
    raise TypeError(
        f"it holds {reprlib.repr(value)}; use numbers, text, booleans, None, lists and dicts, "
        "or put it as a variable"
    )
