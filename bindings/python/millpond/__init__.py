"""Millpond: a transactional burst buffer that starts with the job.

>>> with millpond.open("out") as store:
...     heat = store.stream("heat", keep=3)
...     with heat.write(0) as w:
...         w.put("T", numpy.zeros((4, 4)))
"""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _exit as _exit  # Its exit handler must be registered before the program's, to run after them.
from ._errors import (
    Aborted,
    Conflict,
    Corrupt,
    Denied,
    Error,
    Exists,
    Full,
    Invalid,
    NotFound,
    Timeout,
    Unavailable,
    WriterLost,
)
from ._native import VERSION as __version__

__all__ = [
    "Aborted",
    "Block",
    "Conflict",
    "Corrupt",
    "Denied",
    "Error",
    "Exists",
    "File",
    "FileInfo",
    "Follower",
    "Full",
    "Index",
    "Invalid",
    "Missing",
    "NotFound",
    "Range",
    "Server",
    "Service",
    "Step",
    "Store",
    "Stream",
    "Table",
    "Timeout",
    "Transaction",
    "Unavailable",
    "Unique",
    "Variable",
    "Writer",
    "WriterLost",
    "__version__",
    "open",
]

if TYPE_CHECKING:
    from ._file import File, FileInfo
    from ._service import Server, Service
    from ._step import Block, Missing, Step, Variable
    from ._store import Store, open
    from ._stream import Follower, Stream
    from ._table import Index, Range, Table, Unique
    from ._transaction import Transaction
    from ._writer import Writer
else:
    # These need NumPy, which the command must not wait for, so they are imported at first use.
    _MODULE_OF = {
        "Block": "._step",
        "File": "._file",
        "FileInfo": "._file",
        "Follower": "._stream",
        "Index": "._table",
        "Missing": "._step",
        "Range": "._table",
        "Server": "._service",
        "Service": "._service",
        "Step": "._step",
        "Store": "._store",
        "Stream": "._stream",
        "Table": "._table",
        "Transaction": "._transaction",
        "Unique": "._table",
        "Variable": "._step",
        "Writer": "._writer",
        "open": "._store",
    }

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(_MODULE_OF[name], __name__), name)
        return globals()[name]

    def __dir__():
        return __all__
