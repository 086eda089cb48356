"""Closes the stores that are still open when the interpreter exits."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import itertools
import sys
import weakref
from typing import TYPE_CHECKING

from ._errors import Error

if TYPE_CHECKING:
    from ._store import Store

_stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()
_files: weakref.WeakSet[io.IOBase] = weakref.WeakSet()
_serials = itertools.count()


def close_at_exit(store: Store) -> None:
    _stores[next(_serials)] = store


def flush_at_exit(file: io.IOBase) -> None:
    _files.add(file)


def _flush_wrappers(inner: io.IOBase) -> None:
    """Python flushes them only after the store has closed the file, which would then be short."""
    for outer in gc.get_referrers(inner):
        if isinstance(outer, io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            _flush_wrappers(outer)
            with contextlib.suppress(Error, ValueError):
                outer.flush()


@atexit.register
def _close_all() -> None:
    # Python sets last_value when it prints an uncaught exception. At a prompt, that ends nothing.
    failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for file in list(_files):
        if not file.closed:
            _flush_wrappers(file)
    for store in reversed(list(_stores.values())):
        try:
            if failed:
                store.abandon()
            else:
                store.close()
        except Error as error:
            print(f"millpond: warning: closing {store.path} at exit: {error}", file=sys.stderr)
