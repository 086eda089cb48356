"""Closes the stores that are still open when the interpreter exits."""

from __future__ import annotations

import atexit
import itertools
import sys
import weakref
from typing import TYPE_CHECKING

from ._errors import Error

if TYPE_CHECKING:
    from ._store import Store

_stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()
_serials = itertools.count()


def close_at_exit(store: Store) -> None:
    _stores[next(_serials)] = store


@atexit.register
def _close_all() -> None:
    # Python sets last_value when it prints an uncaught exception. At a prompt, that ends nothing.
    failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for store in reversed(list(_stores.values())):
        try:
            if failed:
                store.abandon()
            else:
                store.close()
        except Error as error:
            print(f"millpond: warning: closing {store.path} at exit: {error}", file=sys.stderr)
